// Ways to run Lowtide's Python that the program does not notice.
//
// A daemon thread may be unwound inside any Python call, with no GIL. So nothing here is undone by a
// destructor, and no Python object is owned across a call.
#pragma once

#include <poll.h>

#include "base/background_thread.h"
#include "bindings/empty_collections.h"
#include "bindings/intercept.h"
#include "bindings/own_frames.h"

namespace lowtide::bindings::unnoticed {

// `untraced(function, *arguments)`: debuggers, profilers and coverage do not see the call.
inline PyObject* untraced(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  if (count == 0) return PyErr_Format(PyExc_TypeError, "there is no function to call");
  PyThreadState* const thread = PyThreadState_Get();
#if PY_VERSION_HEX >= 0x030B0000
  PyThreadState_EnterTracing(thread);
#else
  ++thread->tracing, thread->cframe->use_tracing = 0;
#endif
  PyObject* const result = PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, nullptr);
#if PY_VERSION_HEX >= 0x030B0000
  PyThreadState_LeaveTracing(thread);
#else
  thread->cframe->use_tracing =
      --thread->tracing == 0 && (thread->c_tracefunc != nullptr || thread->c_profilefunc != nullptr);
#endif
  return result;
}

constexpr int kAnyObjects = 1 << 20;

// What `alone` has put off. The GIL guards it.
struct Pause {
  unsigned long thread = 0;  // zero if there is none
  unsigned long usual_interval = 0;
  unsigned long interval = 0;
  int young_objects = 0;

  void begin(unsigned long microseconds) {
    // A thread that has asked for the GIL is served first. Another thread's pause may then be under way, if
    // that has outlasted its interval.
    PyEval_RestoreThread(PyEval_SaveThread());
    if (thread == 0) {
      *this = {PyThread_get_thread_ident(), lowtide_set_switch_interval(microseconds), microseconds,
               lowtide_put_off_collections(kAnyObjects)};
    }
  }
  void end() {
    if (!is_own()) return;
    thread = 0;
    lowtide_resume_collections(young_objects);
    if (usual_interval != 0) lowtide_set_switch_interval(usual_interval);
  }
  bool is_own() const { return thread == PyThread_get_thread_ident(); }
};

inline Pause pause;

// Signals' handlers run only once `call` has returned. What one raises replaces its result or its exception.
inline PyObject* before_handlers(const auto& call) {
  if (lowtide_hold_back_handlers() == 0) return call();
  PyObject* const result = call();
  lowtide_allow_handlers();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  if (PyErr_CheckSignals() == 0) return PyErr_Restore(type, value, traceback), result;
  for (PyObject* each : {type, value, traceback, result}) Py_XDECREF(each);
  return nullptr;
}

inline PyObject* uninterrupted(const Call& call) {
  return before_handlers([&] { return call.call_through(); });
}

// `alone(seconds, function, *arguments)`: untraced, and for that long no other thread gets the GIL and no
// collection runs finalisers. Both are as they were before any other thread can see them, provided that the
// function never releases the GIL itself. A signal's handler is the program's code too, so it runs
// afterwards.
inline PyObject* alone(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  if (count == 0) return untraced(module, arguments, count);
  const double seconds = PyFloat_AsDouble(arguments[0]);
  if (PyErr_Occurred() != nullptr) return nullptr;
  const bool is_outermost = !pause.is_own();
  if (is_outermost) pause.begin(static_cast<unsigned long>(std::clamp(seconds, 0.001, 600.0) * 1e6));
  return before_handlers([&] {
    PyObject* const result = untraced(module, arguments + 1, count - 1);
    if (is_outermost) pause.end();
    return result;
  });
}

// `not_alone(function, *arguments)`: for a call inside `alone` that releases the GIL. Otherwise the thread
// that took the GIL could keep it for the whole interval.
inline PyObject* not_alone(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  const unsigned long interval = pause.is_own() ? pause.interval : 0;
  pause.end();
  PyObject* const result = untraced(module, arguments, count);
  if (interval != 0) pause.begin(interval);
  return result;
}

inline thread_local bool is_own_thread = false;

// For a thread of Lowtide's that the program waits for. A finaliser may work only on the thread that made its
// object.
inline void without_collections(const auto& call) {
  is_own_thread = true;
  const int young_objects = lowtide_put_off_collections(kAnyObjects);
  call();
  lowtide_resume_collections(young_objects);
}

inline void wait_as_asked(PyObject* asked) {
  const auto [descriptors, seconds] =
      py::reinterpret_steal<py::object>(asked).cast<std::pair<std::vector<int>, double>>();
  std::vector<pollfd> entries;
  for (const int each : descriptors) entries.push_back({each, POLLIN, 0});
  PyThreadState* const thread = PyEval_SaveThread();
  poll(entries.data(), entries.size(), static_cast<int>(std::ceil(1000 * seconds)));
  PyEval_RestoreThread(thread);
}

// A real thread, whatever gevent has patched. `threading` does not list it, and it takes no signal. `body`
// yields descriptors and seconds to wait for, so that a dump of all stacks finds no frame of it meanwhile.
inline void start_thread(const py::iterator& generator) {
  empty_collections::prepare();
  start_background_thread([body = generator.inc_ref().ptr()] {
    const PyGILState_STATE state = PyGILState_Ensure();
    empty_collections::on_this_thread = true;
    while (PyObject* asked = PyIter_Next(body)) {
      empty_collections::end_turn();
      wait_as_asked(asked);
    }
    if (PyErr_Occurred() != nullptr) PyErr_WriteUnraisable(body);
    Py_DecRef(body);
    PyGILState_Release(state);
  });
}

}  // namespace lowtide::bindings::unnoticed
