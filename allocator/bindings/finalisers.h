// The program's code that would run if some dead objects were collected.
#pragma once

#include "base/flat_map.h"
#include "bindings/heap_walk.h"

namespace lowtide::bindings {

// An object, with its weak reference's callback, or with None for a finaliser.
using Finalisers = std::vector<std::pair<py::handle, py::handle>>;

inline PyWeakReference* first_weak_reference(PyObject* object) {
  const Py_ssize_t offset = Py_TYPE(object)->tp_weaklistoffset;
  return offset != 0 ? *reinterpret_cast<PyWeakReference**>(reinterpret_cast<char*>(object) + offset)
                     : nullptr;
}

// What only the dead refer to ends with them, however old it is and whether or not the collector tracks it.
// An object with too many references to follow is taken to have a finaliser.
template <class IsDead>
Finalisers finalisers_of(std::vector<PyObject*> ending, const IsDead& is_dead) {
  size_t most_work = 6'000'000;  // references followed
  Finalisers found;
  FlatMap<PyObject*, Py_ssize_t> references;  // from what ends
  while (!ending.empty()) {
    PyObject* const object = ending.back();
    ending.pop_back();
    const bool is_followed = for_first_referents(object, most_work, [&](PyObject* referent) {
      --most_work;
      PyTypeObject* const type = Py_TYPE(referent);
      const bool may_matter =
          PyType_IS_GC(type) || type->tp_weaklistoffset != 0 || type->tp_finalize != nullptr;
      if (may_matter && !is_dead(referent) &&
          (Py_REFCNT(referent) == 1 || ++references.find_or_add(referent).first == Py_REFCNT(referent))) {
        ending.push_back(referent);
      }
    });
    if (!is_followed || Py_TYPE(object)->tp_finalize != nullptr) found.emplace_back(object, Py_None);
    for (PyWeakReference* each = first_weak_reference(object); each != nullptr; each = each->wr_next) {
      if (each->wr_callback != nullptr && !is_dead(reinterpret_cast<PyObject*>(each)))
        found.emplace_back(object, each->wr_callback);
    }
  }
  return found;
}

}  // namespace lowtide::bindings
