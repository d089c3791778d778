// What happens around the steps of optimizers.
#include "bindings/alarm.h"
#include "bindings/tagging.h"
#include "bindings/tensors.h"

namespace lowtide::bindings {
namespace {

using label_stack::Inside;

// Valid until Python next runs.
KnownOptimizer& note_optimizer(py::handle optimizer) {
  if (optimizers.find(optimizer) == nullptr) optimizers.put(optimizer, {tagging.pace().add_optimizer()});
  return *optimizers.find(optimizer);
}

// Backward allocates both gradients and temporaries. A block is a gradient if it becomes a parameter's
// `.grad`. The thread that has just stepped the optimizer has read them all itself.
void claim_gradients(PyObject* groups) {
  for (Py_ssize_t group = 0; groups != nullptr && PyList_Check(groups) && group < PyList_GET_SIZE(groups);
       ++group) {
    PyObject* const settings = PyList_GET_ITEM(groups, group);
    PyObject* const list = PyDict_Check(settings) ? PyDict_GetItem(settings, interned<"params">()) : nullptr;
    if (list != nullptr && PyList_Check(list))
      claim_parameters(py::reinterpret_borrow<py::list>(list), {.is_held = true});
  }
}

// State that an optimizer gains after its first step is bounded by its parameters. That of the first is
// judged like any memory, since optimizers that are made again and again may be a leak.
void claim_tensors(PyObject* optimizer) {
  const py::object attributes = py::getattr(optimizer, interned<"__dict__">());
  claim_gradients(PyDict_GetItem(attributes.ptr(), interned<"param_groups">()));
  PyObject* const state = PyDict_GetItem(attributes.ptr(), interned<"state">());
  if (state == nullptr || !PyDict_Check(state)) return;
  KnownOptimizer& known = note_optimizer(optimizer);
  const Py_ssize_t before = std::exchange(known.size, PyDict_Size(state));
  const bool has_grown = std::exchange(known.state, state) == state && before <= known.size;
  if (const Py_ssize_t count = known.size - (has_grown ? before : 0); count > 0)
    ask<"assign_state">(optimizer, state, py::int_(count).ptr(),
                        known.paced->has_stepped ? Py_True : Py_False);
}

template <class After>
PyObject* then(PyObject* result, const After& after) {
  if (result == nullptr || !tagging.is_on() || runs(after)) return result;
  Py_DECREF(result);
  return nullptr;
}

// A first step makes the state. Another library's may run a model, or start a profiler.
bool is_routine(const Call& step) {
  const KnownOptimizer* const known = optimizers.find(step.self());
  PyObject* const module = PyFunction_GetModule(step.function);
  return known != nullptr && known->paced->has_stepped && module != nullptr && PyUnicode_Check(module) &&
         PyUnicode_Tailmatch(module, interned<"torch.optim.">(), 0, PY_SSIZE_T_MAX, -1) == 1;
}

PyObject* around_step(const Call& call) {
  if (!tagging.is_on()) return call.call_through();
  trainers::note_this_thread();
  // Lightning and L-BFGS run the whole of forward and backward inside the step.
  const bool has_closure = std::any_of(call.arguments + 1, call.arguments + call.size(), PyCallable_Check);
  const Inside what = has_closure ? Inside::kOptimizerWithClosure : Inside::kOptimizer;
  tagging.enter(what);
  PyObject* result = nullptr;
  const auto step = [&] { result = call.call_through(); };
  !has_closure&& is_routine(call) ? tagging.adapter().run_as_a_stretch(step) : step();
  tagging.leave(what);
  return then(result, [&] {
    claim_tensors(call.self());
    if (tagging.on_step(note_optimizer(call.self()).paced) && alarm.rings()) ask<"on_iteration">();
  });
}

// Of a function that is given an optimizer second, and may skip its step.
PyObject* around_possible_step(const Call& call) {
  const uint64_t before = tagging.steps();
  return then(call.call_through(), [&] {
    if (tagging.steps() == before && call.positional() > 1)
      tagging.on_step(note_optimizer(call.arguments[1]).paced, /*was_skipped=*/true);
  });
}

}  // namespace

void bind_steps(py::module_& module) {
  module.def("tag_steps", intercept<around_step>);
  module.def("count_skipped_steps", intercept<around_possible_step>);
  module.def("note_optimizer", [](py::handle optimizer) { note_optimizer(optimizer); });
  module.def("has_optimizer", [] { return tagging.pace().has_optimizer(); });
  module.def("optimizers_in_use", [] {
    return optimizers.objects([](const KnownOptimizer& it) { return tagging.pace().is_in_use(*it.paced); });
  });
}

}  // namespace lowtide::bindings
