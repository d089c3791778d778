#include <patchlevel.h>

#define IS_KNOWN (PY_VERSION_HEX < 0x030F0000)
#if IS_KNOWN
#define Py_BUILD_CORE_MODULE
#endif

#include "bindings/own_frames.h"

#ifdef Py_GIL_DISABLED
#error "Lowtide needs the GIL, so it cannot be built for a free-threaded Python. Use an ordinary one."
#endif

#if IS_KNOWN
#include <frameobject.h>
#include <internal/pycore_ceval.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#if PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#endif
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#endif

#if PY_VERSION_HEX < 0x030B0000
typedef PyFrameObject Frame;
#define INNERMOST(thread) (thread)->frame
#define CALLER_OF(frame) (frame)->f_back
#define CODE_OF(frame) (frame)->f_code
#define INSTRUCTION_OF(frame) (frame)->f_lasti
#define DATA_OF(object) (object)
#else
typedef _PyInterpreterFrame Frame;
#define CALLER_OF(frame) (frame)->previous
#define INSTRUCTION_OF(frame) _PyInterpreterFrame_LASTI(frame)
#define DATA_OF(object) (object)->f_frame
#if PY_VERSION_HEX < 0x030D0000
#define INNERMOST(thread) (thread)->cframe->current_frame
#define CODE_OF(frame) (frame)->f_code
#else
#define INNERMOST(thread) (thread)->current_frame
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#endif
#endif

void lowtide_visit_own_frames(int (*visit)(PyCodeObject* code, int offset, void* context), void* context) {
  PyThreadState* thread = PyGILState_GetThisThreadState();
  if (thread == NULL) return;
  for (Frame* frame = INNERMOST(thread); frame != NULL; frame = CALLER_OF(frame)) {
#if PY_VERSION_HEX >= 0x030C0000
    if (frame->owner > FRAME_OWNED_BY_FRAME_OBJECT) continue;  // It only marks a call from C.
#endif
#if PY_VERSION_HEX >= 0x030B0000
    if (_PyFrame_IsIncomplete(frame)) continue;
#endif
    if (!visit(CODE_OF(frame), INSTRUCTION_OF(frame) * (int)sizeof(_Py_CODEUNIT), context)) return;
  }
}

const void* lowtide_innermost_frame(void) { return INNERMOST(PyThreadState_Get()); }

int lowtide_is_on_own_stack(const void* frame) {
  const Frame* each = INNERMOST(PyThreadState_Get());
  while (each != NULL && each != frame) each = CALLER_OF(each);
  return each == frame;
}

// A new reference, or null if the variable has no value. Arguments and locals come first, then cells, and
// then free variables.
static PyObject* value_of(PyFrameObject* frame, PyCodeObject* code, Py_ssize_t index, PyObject* name) {
#if PY_VERSION_HEX >= 0x030C0000
  (void)code, (void)index;
  PyObject* value = PyFrame_GetVar(frame, name);
  if (value == NULL) PyErr_Clear();
  return value;
#else
  (void)name;
#if PY_VERSION_HEX >= 0x030B0000
  const int is_cleared = frame->f_frame->stacktop == 0;
  PyObject* value = is_cleared ? NULL : frame->f_frame->localsplus[index];
  const int is_shared =
      _PyLocals_GetKind(code->co_localspluskinds, (int)index) & (CO_FAST_CELL | CO_FAST_FREE);
#else
  PyObject* value = frame->f_localsplus[index];
  const int is_shared = index >= code->co_nlocals;
#endif
  return Py_XNewRef(value != NULL && is_shared && PyCell_Check(value) ? PyCell_GET(value) : value);
#endif
}

static PyObject* names_in(PyCodeObject* code) {
#if PY_VERSION_HEX >= 0x030B0000
  return Py_NewRef(code->co_localsplusnames);
#else
  PyObject* own = PySequence_Concat(code->co_varnames, code->co_cellvars);
  PyObject* all = own != NULL ? PySequence_Concat(own, code->co_freevars) : NULL;
  Py_XDECREF(own);
  return all;
#endif
}

PyObject* lowtide_variables_of(PyFrameObject* frame) {
  const Frame* data = DATA_OF(frame);
  PyCodeObject* code = CODE_OF(DATA_OF(frame));
  if (!(code->co_flags & CO_OPTIMIZED)) {
    const int is_separate =
        data->f_locals != NULL && PyDict_CheckExact(data->f_locals) && data->f_locals != data->f_globals;
    return is_separate ? PyDict_Items(data->f_locals) : PyList_New(0);
  }
  PyObject* names = names_in(code);
  PyObject* variables = names != NULL ? PyList_New(0) : NULL;
  for (Py_ssize_t index = 0; variables != NULL && index < PyTuple_GET_SIZE(names); ++index) {
    PyObject* name = PyTuple_GET_ITEM(names, index);
    PyObject* value = value_of(frame, code, index, name);
    if (value == NULL) continue;
    PyObject* pair = Py_BuildValue("ON", name, value);
    if (pair == NULL || PyList_Append(variables, pair) != 0) Py_CLEAR(variables);
    Py_XDECREF(pair);
  }
  Py_XDECREF(names);
  return variables;
}

unsigned long lowtide_set_switch_interval(unsigned long microseconds) {
  PyThreadState* thread = PyThreadState_Get();
#if PY_VERSION_HEX >= 0x030C0000
  struct _gil_runtime_state* gil = thread->interp->ceval.gil;
#else
  struct _gil_runtime_state* gil = &_PyRuntime.ceval.gil;
#endif
  // A patch release may have moved the fields since this was compiled.
  if (gil == NULL || memcmp(&gil->last_holder, &thread, sizeof(void*)) != 0) return 0;
  pthread_mutex_lock(&gil->mutex);
  const unsigned long earlier = gil->interval > 0 ? gil->interval : 1;
  gil->interval = microseconds;
  ++gil->switch_number;  // A thread whose wait has just run out then takes it that the GIL changed hands.
#if PY_VERSION_HEX >= 0x030D0000  // One that has asked already will ask again.
  _Py_unset_eval_breaker_bit(thread, _PY_GIL_DROP_REQUEST_BIT);
#else
  _Py_atomic_store_relaxed(&thread->interp->ceval.gil_drop_request, 0);
#endif
  pthread_cond_broadcast(&gil->cond);
  pthread_mutex_unlock(&gil->mutex);
  return earlier;
}

// Python runs handlers only on the thread that it takes for the main one.
int lowtide_hold_back_handlers(void) {
  const int is_main = _PyRuntime.main_thread == PyThread_get_thread_ident();
  if (is_main) _PyRuntime.main_thread = 0;
  return is_main;
}

void lowtide_allow_handlers(void) { _PyRuntime.main_thread = PyThread_get_thread_ident(); }

// Each generation is a ring, and their heads are neighbours.
static struct gc_generation* generations;

static void resume_in_a_child(void) { lowtide_resume_collections(0); }

int lowtide_find_collector(void) {
  PyObject* newest = PyList_New(0);  // It comes just before the first head.
  if (newest == NULL) return -1;
  generations = (struct gc_generation*)_PyGCHead_NEXT((PyGC_Head*)newest - 1);
  Py_DECREF(newest);
  pthread_atfork(NULL, NULL, resume_in_a_child);
  return 0;
}

int lowtide_put_off_collections(int objects) {
  const int count = generations[0].count;
  generations[0].count = -objects;
  return count;
}

void lowtide_resume_collections(int count) {
  if (generations[0].count < 0) {
    generations[0].count = count;
  } else if (count > 0) {
    generations[0].count += count;
  }
}

void lowtide_restore_counts(int young, int middle) {
  if (young < 0) generations[0].count = young;
  if (young > 0) lowtide_resume_collections(young);
  generations[1].count = middle;
}

static PyGC_Head aside;

static PyGC_Head* ring(PyGC_Head* head) {
  if (head->_gc_next == 0) head->_gc_next = head->_gc_prev = (uintptr_t)head;
  return head;
}

// Puts the ring's objects before those of `to`, as the older.
static void move_ring(PyGC_Head* from, PyGC_Head* to) {
  PyGC_Head *first = _PyGCHead_NEXT(from), *last = _PyGCHead_PREV(from), *next = _PyGCHead_NEXT(to);
  if (first == from) return;
    // Links keep flags in their lowest two bits.
#define LINK(link, target) ((link) = ((link)&3) | (uintptr_t)(target))
  LINK(to->_gc_next, first), LINK(first->_gc_prev, to);
  LINK(last->_gc_next, next), LINK(next->_gc_prev, last);
  from->_gc_next = from->_gc_prev = (uintptr_t)from;
}

void lowtide_set_young_objects_aside(void) { move_ring(&generations[0].head, ring(&aside)); }

void lowtide_bring_young_objects_back(void) { move_ring(ring(&aside), &generations[0].head); }

static struct gc_generation hidden[NUM_GENERATIONS];

void lowtide_hide_heap(void) {
  for (int age = 0; age < NUM_GENERATIONS; ++age) {
    move_ring(&generations[age].head, ring(&hidden[age].head));
    hidden[age].count = generations[age].count;
  }
}

void lowtide_show_heap(int objects) {
  for (int age = 0; age < NUM_GENERATIONS; ++age) {
    move_ring(ring(&hidden[age].head), &generations[age].head);
    generations[age].count = hidden[age].count;
  }
  generations[0].count -= objects;
}

size_t lowtide_count_young_objects(size_t most) {
  PyGC_Head* head = &generations[0].head;
  size_t count = 0;
  for (PyGC_Head* each = _PyGCHead_PREV(head); each != head && count < most; each = _PyGCHead_PREV(each))
    ++count;
  return count;
}

void lowtide_visit_newest_objects(int (*visit)(PyObject* object, void* context), void* context) {
  for (int age = 0; age < NUM_GENERATIONS; ++age) {
    PyGC_Head* head = &generations[age].head;
    for (PyGC_Head* each = _PyGCHead_PREV(head); each != head; each = _PyGCHead_PREV(each)) {
      if (!visit((PyObject*)(each + 1), context)) return;
    }
  }
}

#else
#pragma GCC diagnostic ignored "-Wunused-parameter"
void lowtide_visit_own_frames(int (*visit)(PyCodeObject* code, int offset, void* context), void* context) {}
const void* lowtide_innermost_frame(void) { return NULL; }
int lowtide_is_on_own_stack(const void* frame) { return 1; }
PyObject* lowtide_variables_of(PyFrameObject* frame) { return PyList_New(0); }
unsigned long lowtide_set_switch_interval(unsigned long microseconds) { return 0; }
int lowtide_hold_back_handlers(void) { return 0; }
void lowtide_allow_handlers(void) {}
int lowtide_find_collector(void) { return 0; }
int lowtide_put_off_collections(int objects) { return 0; }
void lowtide_resume_collections(int count) {}
void lowtide_restore_counts(int young, int middle) {}
void lowtide_set_young_objects_aside(void) {}
void lowtide_bring_young_objects_back(void) {}
void lowtide_hide_heap(void) {}
void lowtide_show_heap(int objects) {}
size_t lowtide_count_young_objects(size_t most) { return most; }
void lowtide_visit_newest_objects(int (*visit)(PyObject* object, void* context), void* context) {}
#endif
