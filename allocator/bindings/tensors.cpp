#include "bindings/tensors.h"

#include "bindings/sites.h"
#include "bindings/tagging.h"
#include "process/claims.h"
#include "process/paging.h"

namespace lowtide::bindings {
namespace {

// The base class's own descriptors, which no subclass can override. They are never released.
PyTypeObject* tensor_base = nullptr;
PyObject* impl_field = nullptr;
PyObject* gradient_field = nullptr;

bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, tensor_base); }

// Overrides of `__torch_function__` must be off.
py::object read_field(PyObject* field, py::handle tensor) {
  PyObject* const value = Py_TYPE(field)->tp_descr_get(field, tensor.ptr(), nullptr);
  if (value == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(value);
}

const void* impl_of(py::handle tensor) { return PyLong_AsVoidPtr(read_field(impl_field, tensor).ptr()); }

// Or it may be a subclass that wraps the real tensor.
bool is_plain(const TensorFacts& facts) { return facts.shape.rank > 0 || facts.device >= 0; }

// As PyTorch drops a gradient it lets the GIL go, with the field still pointing at the tensor that it has
// destroyed. Any thread may do that, so no gradient is read during an assignment.
size_t gradients_being_set = 0;

void count_gradient_assignments(py::handle field) {
  static PyGetSetDef counting{};
  static setter set = nullptr;
  if (set != nullptr || !Py_IS_TYPE(field.ptr(), &PyGetSetDescr_Type)) return;
  auto* descriptor = reinterpret_cast<PyGetSetDescrObject*>(field.ptr());
  counting = *descriptor->d_getset;
  set = std::exchange(counting.set, [](PyObject* tensor, PyObject* value, void* closure) {
    ++gradients_being_set;
    const int result = set(tensor, value, closure);
    --gradients_being_set;
    return result;
  });
  descriptor->d_getset = &counting;
}

// Backward replaces gradients without the GIL, so whoever starts it trains. `method` is the engine's own,
// through which all of Python's ways to start it lead.
void notice_backward_passes(py::handle method, const Adapter& given) {
  static PyMethodDef noticing{};
  static PyCFunctionWithKeywords run = nullptr;
  static const Adapter& adapter = given;
  if (run != nullptr || !Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)) return;
  auto* descriptor = reinterpret_cast<PyMethodDescrObject*>(method.ptr());
  if (descriptor->d_method->ml_flags != (METH_VARARGS | METH_KEYWORDS)) return;
  const PyCFunctionWithKeywords notice_and_run = [](PyObject* engine, PyObject* arguments,
                                                    PyObject* keywords) {
    if (!adapter.is_in_backward()) succeeds([] { trainers::note_this_thread(), note_backward_caller(); });
    PyObject* result = nullptr;
    adapter.run_as_a_stretch([&] { result = run(engine, arguments, keywords); });
    return result;
  };
  noticing = *descriptor->d_method;
  run = std::bit_cast<PyCFunctionWithKeywords>(
      std::exchange(noticing.ml_meth, std::bit_cast<PyCFunction>(notice_and_run)));
  descriptor->d_method = &noticing;
}

// A look at a graph makes a Python object for each node. Newer PyTorch keeps that with the node, and then
// frees a chain by recursion, which overflows the stack. Python's own containers avoid that in this way.
void free_nodes_without_recursion(const py::type& any_node, const py::list& types) {
  static const destructor plainly = reinterpret_cast<PyTypeObject*>(any_node.ptr())->tp_dealloc;
  static constexpr destructor kInTurn = [](PyObject* node) {
    PyObject_GC_UnTrack(node);
    Py_TRASHCAN_BEGIN(node, Py_TYPE(node)->tp_dealloc);
    plainly(node);
    Py_TRASHCAN_END;
  };
  for (const py::handle each : types) {
    auto* const type = reinterpret_cast<PyTypeObject*>(each.ptr());
    if (type->tp_dealloc == plainly && PyType_IS_GC(type)) type->tp_dealloc = kInTurn;
  }
}

TensorFacts facts_of(py::handle tensor) {
  const void* impl = nullptr;
  tagging.adapter().without_torch_function([&] { impl = impl_of(tensor); });
  const TensorFacts facts = tagging.adapter().read_tensor(impl);
  if (is_plain(facts)) return facts;
  // A DTensor has this.
  const auto local =
      py::reinterpret_steal<py::object>(PyObject_GenericGetAttr(tensor.ptr(), interned<"_local_tensor">()));
  if (!local) PyErr_Clear();
  if (!local || !is_tensor(local.ptr()) || local.is(tensor)) return facts;
  TensorFacts inner = facts_of(local);
  inner.requires_gradient = facts.requires_gradient;
  inner.is_leaf = facts.is_leaf;
  return inner;
}

class InputSearch {
 public:
  void look_at(PyObject* object, PyObject* name, int depth) {
    constexpr Py_ssize_t kMostItems = 16;
    if (is_tensor(object)) return add(facts_of(object), name);
    if (depth == 0) return;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    if (PyDict_Check(object)) {
      for (Py_ssize_t at = 0; at < kMostItems && PyDict_Next(object, &at, &key, &value) != 0;)
        look_at(value, key, depth - 1);
    } else if (PyList_Check(object) || PyTuple_Check(object)) {
      for (Py_ssize_t at = 0; at < std::min(kMostItems, PySequence_Fast_GET_SIZE(object)); ++at)
        look_at(PySequence_Fast_GET_ITEM(object, at), name, depth - 1);
    }
  }

  const Inputs& found() const { return inputs_; }

 private:
  void add(const TensorFacts& facts, PyObject* name) {
    inputs_.any_requires_gradient |= facts.requires_gradient;
    if (is_settled_ || facts.shape.rank == 0) return;
    is_settled_ = name == nullptr;
    if (!is_settled_ && PyUnicode_Check(name) && PyUnicode_Contains(name, interned<"mask">()) == 1) return;
    if (is_settled_ || facts.shape.elements() > inputs_.main.shape.elements()) inputs_.main = facts;
  }

  Inputs inputs_;
  bool is_settled_ = false;
};

void add_claims(Backlog<claims::Claim>& found, py::handle parameter, const trainers::Right& right) {
  const Adapter& adapter = tagging.adapter();
  const void* const impl = impl_of(parameter);
  TensorFacts facts = adapter.read_tensor(impl);
  if (!is_plain(facts)) facts = facts_of(parameter);
  if (found.add(facts.device, Kind::kParameters, facts.block)) claims::kinds(found);
  if (!facts.is_leaf || gradients_being_set > 0 || !right.covers(facts.device)) return;
  const void* const gradient = adapter.gradient_of(impl);
  if (gradient == nullptr) return;
  facts = adapter.read_tensor(gradient);
  if (!is_plain(facts)) facts = facts_of(read_field(gradient_field, parameter));
  if (found.add(facts.device, Kind::kGradients, facts.block)) claims::kinds(found);
}

std::optional<OwnerId> owner_of(py::handle module) {
  const Named* named = modules.find(module);
  return named != nullptr ? std::optional(named->owner.id()) : std::nullopt;
}

}  // namespace

void know_tensors(const py::type& base) {
  tensor_base = reinterpret_cast<PyTypeObject*>(base.inc_ref().ptr());
  impl_field = py::object(base.attr("_cdata")).release().ptr();
  gradient_field = py::object(base.attr("grad")).release().ptr();
}

Inputs inputs_of(const Call& call) {
  InputSearch search;
  for (size_t index = 1; index < call.size(); ++index) {
    const bool has_name = index >= call.positional();
    search.look_at(call.arguments[index],
                   has_name ? PyTuple_GET_ITEM(call.keywords, index - call.positional()) : nullptr, 2);
  }
  return search.found();
}

void claim_parameters(const py::list& tensors, const trainers::Right& right) {
  Backlog<claims::Claim> found;
  tagging.adapter().without_torch_function([&] {
    // A subclass's `_local_tensor` may run Python, which may change the list.
    for (size_t index = 0; index < tensors.size() && tagging.is_on(); ++index) {
      const py::object each = tensors[index];
      if (is_tensor(each.ptr())) add_claims(found, each, right);
    }
  });
  claims::kinds(found);
}

void bind_tensors(py::module_& module) {
  module.def("claim_parameter", [](py::handle tensor, py::handle module) {
    if (!tagging.is_on() || !is_tensor(tensor.ptr())) return;
    if (const auto owner = owner_of(module)) claims::owner_of_parameter(facts_of(tensor), *owner);
    claim_parameters(py::make_tuple(tensor), trainers::of_this_thread());
    paging::claim(facts_of(tensor), Role::kWeight);
  });
  module.def("claim_state", [](py::handle tensor, py::handle owner, bool may_grow, bool may_be_paged) {
    if (!tagging.is_on() || !is_tensor(tensor.ptr())) return;
    const TensorFacts facts = facts_of(tensor);
    claims::optimizer_state(facts, owner_of(owner).value_or(OwnerId::kNone), may_grow);
    paging::claim(facts, may_be_paged ? Role::kState : Role::kUnknown);
  });
  module.def("count_gradient_assignments", count_gradient_assignments);
  module.def("free_nodes_without_recursion", free_nodes_without_recursion);
  module.def("notice_backward_passes", notice_backward_passes);
  module.def("blocks_of_sparse", [](py::handle tensor, const py::type& base) {
    if (tensor_base == nullptr) know_tensors(base);
    std::vector<uintptr_t> blocks;
    for (const Address each : tagging.adapter().blocks_of_sparse(impl_of(tensor)))
      blocks.push_back(bits(each));
    return blocks;
  });
  module.def("gradient_of", [](py::handle tensor, const py::type& base, int device) {
    if (tensor_base == nullptr) know_tensors(base);
    if (gradients_being_set > 0 || !trainers::of_this_thread().covers(device)) return py::object(py::none());
    return read_field(gradient_field, tensor);
  });
}

}  // namespace lowtide::bindings
