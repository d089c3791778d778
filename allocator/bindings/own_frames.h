// All that knows CPython's insides: its frames, GIL, main thread and collector. It is C, since it needs
// the internal headers. On a Python newer than this file, each function finds nothing and changes nothing.
#pragma once

#include <Python.h>

#ifdef __cplusplus
extern "C" {
#endif

// The calling thread's stack, innermost first, until `visit` returns zero. It needs no GIL, because the
// thread is here and so its frames stand still. `visit` may read the code's name and file, and must change no
// count of references.
void lowtide_visit_own_frames(int (*visit)(PyCodeObject* code, int offset, void* context), void* context);

// The rest need the GIL.

// Identifies the innermost frame for as long as that runs. Each greenlet has a stack of its own.
const void* lowtide_innermost_frame(void);
int lowtide_is_on_own_stack(const void* frame);

// A new list of (name, value), without globals. Unlike `f_locals`, it leaves no copy in the frame, which
// would keep the values alive, and which a tracer would write back to the variables.
PyObject* lowtide_variables_of(PyFrameObject* frame);

// Sets how long other threads wait before they ask for the GIL, and restarts their waits, which
// sys.setswitchinterval does not. Returns the earlier interval, or zero if it could not.
unsigned long lowtide_set_switch_interval(unsigned long microseconds);

// Signals still arrive, but their handlers wait. True on the main thread, which must then allow them again,
// and call PyErr_CheckSignals.
int lowtide_hold_back_handlers(void);
void lowtide_allow_handlers(void);

// The rest need this to have been called. Negative with an exception set.
int lowtide_find_collector(void);

// No collection starts by itself, and so no finaliser runs, until the result is handed back or so many more
// objects have been made. The collector's switch is the program's, and stays as it is.
int lowtide_put_off_collections(int objects);
void lowtide_resume_collections(int count);
// After a collection of Lowtide's, from `gc.get_count()` before it, so that Python's own come as they would
// have.
void lowtide_restore_counts(int young, int middle);

// Between the two, `gc.collect(0)` goes through only what has been tracked since. With the collector off, the
// whole heap is young.
void lowtide_set_young_objects_aside(void);
void lowtide_bring_young_objects_back(void);

// A collection between the two finds nothing, and the one that was due is put off by so many objects,
// until lowtide_resume_collections is given them.
void lowtide_hide_heap(void);
void lowtide_show_heap(int objects);

// Those that `gc.collect(0)` would go through.
size_t lowtide_count_young_objects(size_t most);

// The objects that the collector tracks, roughly newest first, until `visit` returns zero. `visit` must make
// and free no Python object.
void lowtide_visit_newest_objects(int (*visit)(PyObject* object, void* context), void* context);

#ifdef __cplusplus
}
#endif
