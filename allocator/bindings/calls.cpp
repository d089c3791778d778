// What happens around the calls of modules. The usual call runs no Python here.
#include "bindings/alarm.h"
#include "bindings/own_frames.h"
#include "bindings/sites.h"
#include "bindings/tagging.h"
#include "bindings/tensors.h"

namespace lowtide::bindings {
namespace {

std::string owner_name(const py::str& name) {
  constexpr size_t kLongest = 16'384;
  const auto bytes =
      py::reinterpret_steal<py::bytes>(PyUnicode_AsEncodedString(name.ptr(), "utf-8", "backslashreplace"));
  if (!bytes) throw py::error_already_set();
  return std::string(std::string_view(bytes).substr(0, kLongest));
}

struct Details final : CallDetails {
  explicit Details(const Call& of) : call(of) {}

  Facts facts() const override {
    const auto attributes = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(call.self(), nullptr));
    if (!attributes) throw py::error_already_set();
    const auto [main, any_requires_gradient] = inputs_of(call);
    return {main, any_requires_gradient, PyDict_GetItem(attributes.ptr(), interned<"training">()) == Py_True,
            hash_of_own_stack()};
  }

  bool step_was_skipped() const override {
    const auto leads = [](const KnownOptimizer& known) { return tagging.pace().leads(*known.paced); };
    return ask<"step_was_skipped">(call.self(), optimizers.objects(leads).ptr()) != 0;
  }

  const Call& call;
};

// Names a module that is new. One that the program calls is a model as soon as it has parameters.
void meet(PyObject* module, PyObject* caller, bool is_the_programs) {
  if (modules.find(module) == nullptr)
    ask<"name_new">(module, modules.find(caller) != nullptr ? caller : Py_None);
  const Named* named = modules.find(module);
  if (!is_the_programs || named == nullptr || tagging.pace().leads(*named->paced)) return;
  const std::shared_ptr<Pace::Module> paced = named->paced;
  paced->structure = ask<"structure_of">(module);
}

PyObject* around_module(const Call& call) {
  PyObject* const module = call.self();
  auto* const caller = static_cast<PyObject*>(tagging.running_module(lowtide_is_on_own_stack));
  if (!tagging.is_on() || module == caller) return call.call_through();
  const bool is_the_programs = caller == nullptr && !tagging.adapter().is_in_backward();
  const Named* named = modules.find(module);
  if (named == nullptr || (is_the_programs && named->paced->structure == 0)) [[unlikely]] {
    if (!runs([&] { meet(module, caller, is_the_programs); })) return nullptr;
    named = modules.find(module);
  }
  if (named == nullptr || (named->is_region && !is_the_programs)) return call.call_through();

  const OpenCall open{module, lowtide_innermost_frame(), named->owner.id(),
                      is_the_programs && named->paced->structure != 0};
  tagging.open(open);
  const bool goes_on = !is_the_programs || runs([&] {
    const std::shared_ptr<Pace::Module> paced = named->paced;  // Python may rename the module meanwhile.
    if (tagging.on_call_by_the_program(open, paced, Details(call)) && alarm.rings()) ask<"on_iteration">();
  });
  PyObject* const result = goes_on ? call.call_through() : nullptr;
  tagging.close(open);
  return result;
}

}  // namespace

void bind_calls(py::module_& module) {
  module.def("start_tagging", [](Adapter& adapter, const py::object& given, const py::type& tensor) {
    know_tensors(tensor);
    helpers = given.inc_ref();
    tagging.start(adapter);
  });
  module.def("stop_tagging", [] { tagging.stop(), modules.clear(); });
  module.def("forget_the_lead", [] { tagging.pace().forget_leads(); });
  module.def("is_tagging", [] { return tagging.is_on(); });
  module.def("tag_module_calls", intercept<around_module>);

  module.def("name_module", [](py::handle named, const py::str& name, py::handle root, bool is_region) {
    const Named* known = modules.find(named);
    auto paced = known != nullptr ? known->paced : std::make_shared<Pace::Module>();
    modules.put(named, {accounts::Owner(owner_name(name)), is_region, name, py::weakref(root), paced});
  });
  module.def("place_of", [](py::handle named) -> py::object {
    const Named* found = modules.find(named);
    const py::object root = found != nullptr ? found->root() : py::none();
    return root.is_none() ? root : py::make_tuple(py::str(found->name), root);
  });
  module.def("are_named_parts", [](const py::list& parts) {
    return std::all_of(parts.begin(), parts.end(), [](py::handle each) {
      const Named* found = modules.find(each);
      return found != nullptr && !found->root().is(each);
    });
  });
  module.def("named_modules", [] { return modules.objects([](const Named&) { return true; }); });
  module.def("models_in_use", [] {
    return modules.objects([](const Named& named) { return tagging.pace().is_in_use(*named.paced); });
  });
  module.def("oldest_running_call", [] { return tagging.oldest_running_call(); });
  module.def("enter_scope",
             [](const py::str& name, bool grows) { tagging.enter_scope(owner_name(name), grows); });
  module.def("leave_scope",
             [](const py::str& name, bool grows) { tagging.leave_scope(owner_name(name), grows); });
}

}  // namespace lowtide::bindings
