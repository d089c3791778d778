// The Python module lowtide._native.core. Its types are in core.pyi, which `make lint` holds against it.
//
// A function keeps the GIL unless it may wait for long: a daemon thread that takes the GIL back while Python
// shuts down would abort the process.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "process/accounts.h"

namespace lowtide::bindings {

namespace py = pybind11;
using py::literals::operator""_a;

void bind_process(py::module_& module);
void bind_accounts(py::module_& module);
void bind_calls(py::module_& module);
void bind_steps(py::module_& module);
void bind_tensors(py::module_& module);
void bind_addresses(py::module_& module);
void bind_passes(py::module_& module);
void bind_failures(py::module_& module);
void bind_heap(py::module_& module);
void bind_host(py::module_& module);
void bind_sites(py::module_& module);
void bind_replay(py::module_& module);

template <size_t kSize>
struct Literal {
  constexpr Literal(const char (&given)[kSize]) { std::copy_n(given, kSize, text.begin()); }  // NOLINT
  std::array<char, kSize> text{};
};

// A Python string, made once.
template <Literal kText>
PyObject* interned() {
  static PyObject* const made = PyUnicode_InternFromString(kText.text.data());
  return made;
}

// Names and messages may hold any bytes.
inline py::str text_of(const std::string& bytes) {
  return py::bytes(bytes).attr("decode")("utf-8", "replace");
}

inline py::str text_of(OwnerId owner) { return text_of(accounts::owners().name_of(owner)); }

inline py::handle snapshot_types;  // the module lowtide._types.snapshot

// One of its dataclasses, from keyword arguments. No Python code runs, so no other thread does either.
template <class... Fields>
py::object make(const char* name, Fields&&... fields) {
  const py::object type = snapshot_types.attr(name);
  auto made = py::reinterpret_steal<py::object>(
      PyBaseObject_Type.tp_new(reinterpret_cast<PyTypeObject*>(type.ptr()), py::tuple().ptr(), nullptr));
  if (!made || PyObject_GenericSetDict(made.ptr(), py::dict(std::forward<Fields>(fields)...).ptr(), nullptr))
    throw py::error_already_set();
  return made;
}

py::object to_python(const Tally& tally);
py::object to_python(const Pass& pass);

// PyTorch has a pybind11 of its own in the process, which must not learn of these classes.
template <class Value>
py::class_<Value> record(py::module_& module, const char* name) {
  return {module, name, py::module_local(), py::is_final()};
}

}  // namespace lowtide::bindings
