// The little of CPython's stable ABI that hooks and callbacks need. It is declared here because many machines
// that train have no Python.h, and one compiled adapter then serves every Python version.
#pragma once

#include <c10/util/python_stub.h>
#include <sys/types.h>

#pragma GCC visibility push(default)
extern "C" {

struct PyMethodDef {
  const char* name;
  PyObject* (*call)(PyObject* module, PyObject* const* arguments, ssize_t count);
  int flags;
  const char* documentation;
};

int PyModule_AddFunctions(PyObject* module, PyMethodDef* functions);
long PyLong_AsLong(PyObject* number);
PyObject* PyLong_FromLong(long number);
PyObject* PyBool_FromLong(long truth);
PyObject* PyErr_Occurred();
int PyErr_BadArgument();

int PyGILState_Ensure();
void PyGILState_Release(int state);
PyObject* PyObject_CallFunction(PyObject* callable, const char* format, ...);
void Py_DecRef(PyObject* object);
int PyErr_CheckSignals();
extern PyObject* PyExc_Exception;
int PyErr_ExceptionMatches(PyObject* type);
void PyErr_Clear();
void PyErr_Fetch(PyObject** type, PyObject** value, PyObject** traceback);
void PyErr_Restore(PyObject* type, PyObject* value, PyObject* traceback);
int Py_AddPendingCall(int (*call)(void*), void* argument);

}  // extern "C"
#pragma GCC visibility pop

namespace lowtide::adapter {

inline constexpr int kFastCall = 0x80;  // METH_FASTCALL

}  // namespace lowtide::adapter
