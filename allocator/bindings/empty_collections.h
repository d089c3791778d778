// Python collects on whichever thread makes one object too many, and runs the program's finalisers and
// `gc.callbacks` there. On a thread that goes on beside the program's, a collection is shown neither.
#pragma once

#include "bindings/bindings.h"
#include "bindings/own_frames.h"

namespace lowtide::bindings::empty_collections {

inline thread_local bool on_this_thread = false;
inline thread_local int put_off = 0;   // objects
inline PyObject* callbacks = nullptr;  // the list
inline PyObject* own_callback = nullptr;

// It takes every place in the list, from its first call as a collection starts to its last as that stops.
inline PyObject* on_collection(PyObject* /*self*/, PyObject* /*arguments*/) {
  static PyObject* usual = nullptr;
  static Py_ssize_t calls_left = 0;
  if (!on_this_thread) Py_RETURN_NONE;
  const Py_ssize_t size = PyList_GET_SIZE(callbacks);
  if (calls_left == 0) {
    if ((usual = PyList_GetSlice(callbacks, 0, size)) == nullptr) return nullptr;
    PyObject** const items = PySequence_Fast_ITEMS(callbacks);
    calls_left = 2 * size - (std::find(items, items + size, own_callback) - items);
    for (Py_ssize_t at = 0; at < size; ++at) PyList_SetItem(callbacks, at, Py_NewRef(own_callback));
    lowtide_hide_heap();
  }
  if (--calls_left == 0) {
    constexpr int kObjects = 64;  // or this thread's next object would start another
    lowtide_show_heap(kObjects);
    put_off += kObjects;
    PyList_SetSlice(callbacks, 0, size, usual);
    Py_DECREF(usual);
  }
  Py_RETURN_NONE;
}

// Before the thread waits, so that the program's collection comes when it would have.
inline void end_turn() {
  if (put_off != 0) lowtide_resume_collections(std::exchange(put_off, 0));
}

inline void prepare() {
  static PyMethodDef method{"lowtide_on_collection", on_collection, METH_VARARGS, nullptr};
  if (callbacks != nullptr) return;
  py::object list = py::module_::import("gc").attr("callbacks");
  own_callback = PyCFunction_New(&method, nullptr);
  if (own_callback == nullptr || PyList_Insert(list.ptr(), 0, own_callback) != 0)
    throw py::error_already_set();
  callbacks = list.release().ptr();
}

}  // namespace lowtide::bindings::empty_collections
