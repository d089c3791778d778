// What the calls of modules and the steps of optimizers share. The GIL guards it.
#pragma once

#include "bindings/weak_map.h"
#include "process/tagging.h"

namespace lowtide::bindings {

// NOLINTNEXTLINE(bugprone-exception-escape): only a debug build of pybind11 throws as it lets an object go
struct Named {
  accounts::Owner owner;
  bool is_region = false;  // compiled, and so part of whatever runs it
  py::object name;
  py::weakref root;
  std::shared_ptr<Pace::Module> paced;
};

struct KnownOptimizer {
  std::shared_ptr<Pace::Optimizer> paced;
  // Its state, when that was last assigned.
  const PyObject* state = nullptr;
  Py_ssize_t size = 0;
};

// Never destroyed, since Python has gone by then.
inline Tagging& tagging = Tagging::instance();
inline auto& modules = *new WeakMap<Named>;
inline auto& optimizers = *new WeakMap<KnownOptimizer>;
inline py::handle helpers;

// Zero unless the answer is a number. What a helper raises is for the program: it has dealt with its own
// faults.
template <Literal kHelper, class... Objects>
uint64_t ask(Objects... arguments) {
  PyObject* answer = PyObject_CallMethodObjArgs(helpers.ptr(), interned<kHelper>(), arguments..., nullptr);
  if (answer == nullptr) throw py::error_already_set();
  const auto kept = py::reinterpret_steal<py::object>(answer);
  return PyLong_Check(answer) ? PyLong_AsUnsignedLongLongMask(answer) : 0;
}

// False with a Python exception set. If the host is out of memory, the step is merely left out.
template <class Step>
bool runs(const Step& step) {
  try {
    step();
  } catch (py::error_already_set& error) {
    error.restore();
    return false;
  } catch (const std::exception& error) {
    note_ignored_error(error.what());
  }
  return true;
}

}  // namespace lowtide::bindings
