// Calls into Python from inside an allocation, to learn the user's line. No lock is held then.
//
// An exception cannot cross the allocator. One from the callback only costs the line. But a signal that came
// during the allocation has its handler run here too, and what that raises, Ctrl-C above all, must reach the
// program: it is raised again at the interpreter's next instruction.
#include <utility>

#include "adapter/python_abi.h"
#include "process/accounts.h"

namespace lowtide::adapter {
namespace {

// All are guarded by the GIL. The Python package keeps the callbacks alive.
PyObject* python_site_finder = nullptr;
PyObject* python_growth_observer = nullptr;
struct Postponed {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
} postponed;

void postpone_exception() {
  PyErr_Fetch(&postponed.type, &postponed.value, &postponed.traceback);
  const auto raise_again = [](void* /*unused*/) {
    const Postponed raised = std::exchange(postponed, {});
    PyErr_Restore(raised.type, raised.value, raised.traceback);
    return -1;
  };
  if (Py_AddPendingCall(raise_again, nullptr) != 0) postponed = {};
}

// Returns what the callback does, which is an integer, or zero if it was not called or failed.
template <class... Arguments>
long call_python(PyObject* const& callback, const char* format, Arguments... arguments) {
  const int state = PyGILState_Ensure();
  long answer = 0;
  // While an exception waits, running Python would raise it here again.
  if (callback != nullptr && postponed.type == nullptr && PyErr_Occurred() == nullptr) {
    if (PyErr_CheckSignals() != 0) {
      postpone_exception();
    } else if (PyObject* result = PyObject_CallFunction(callback, format, arguments...)) {
      answer = PyLong_AsLong(result);
      Py_DecRef(result);
    } else {
      PyErr_ExceptionMatches(PyExc_Exception) != 0 ? PyErr_Clear() : postpone_exception();
    }
  }
  PyGILState_Release(state);
  return answer;
}

SiteId find_site() { return SiteId{static_cast<uint16_t>(call_python(python_site_finder, nullptr))}; }

void observe_growth(int device, size_t bytes) {
  call_python(python_growth_observer, "iK", device, static_cast<unsigned long long>(bytes));
}

}  // namespace

// Both are called with the GIL held, and take null for no callback.
extern "C" [[gnu::visibility("default")]] void lowtide_adapter_set_site_finder(PyObject* callback) {
  python_site_finder = callback;
  accounts::site_finder = callback != nullptr ? find_site : nullptr;
}

extern "C" [[gnu::visibility("default")]] void lowtide_adapter_observe_growth(PyObject* callback,
                                                                              uint64_t ignored_devices) {
  python_growth_observer = callback;
  accounts::observe_growth(callback != nullptr ? observe_growth : nullptr, ignored_devices);
}

}  // namespace lowtide::adapter
