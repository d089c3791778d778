// Binds what looks at the program's Python objects.
#include "bindings/heap_census.h"
#include "bindings/heap_map.h"
#include "bindings/unnoticed.h"

namespace lowtide::bindings {
namespace {

template <class Function>
PyMethodDef fast_call(const char* name, Function* function) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL, nullptr};
}

py::list variables_of(py::handle frame) {
  if (!PyFrame_Check(frame.ptr())) throw py::type_error("expected a frame");
  PyObject* const variables = lowtide_variables_of(reinterpret_cast<PyFrameObject*>(frame.ptr()));
  if (variables == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::list>(variables);
}

std::vector<py::object> instances_of(const py::type& base, size_t among_newest) {
  constexpr size_t kMost = 1 << 17;  // more than any model has parameters
  std::vector<py::object> found;
  for_newest_objects([&](PyObject* object) {
    if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(base.ptr())))
      found.push_back(py::reinterpret_borrow<py::object>(object));
    return --among_newest > 0 && found.size() < kMost;
  });
  return found;
}

}  // namespace

void bind_heap(py::module_& module) {
  if (lowtide_find_collector() < 0) throw py::error_already_set();
  record<HeapMap>(module, "HeapMap")
      .def("leads_nowhere", &HeapMap::leads_nowhere)
      .def_property_readonly("has_sampled", &HeapMap::has_sampled)
      .def("dead", &HeapMap::dead)
      .def("renew_dead", &HeapMap::renew_dead);
  record<Census>(module, "Census")
      .def_readonly("classes", &Census::classes)
      .def_readonly("containers", &Census::containers)
      .def_readonly("instances", &Census::instances);
  module.def("take_census", [](const std::vector<py::list>& roots, const py::tuple& wanted) {
    return Census(roots, wanted);
  });
  module.def("map_heap", [](const py::tuple& classes, const std::unordered_set<uintptr_t>& ids,
                            bool is_thorough) { return HeapMap(classes, ids, is_thorough); });
  // The default takes about 50 ms.
  module.def("instances_of", instances_of, "base"_a, "among_newest"_a = 2'000'000);
  module.def("finalisers_of", [](const py::list& objects) {
    PyObject** const items = PySequence_Fast_ITEMS(objects.ptr());
    return finalisers_of({items, items + objects.size()}, [](PyObject*) { return false; });
  });
  module.def("restore_collection_counts", [](int young, int middle) {
    // Below zero, a thread has put collections off. Another one may have resumed them since.
    lowtide_restore_counts(unnoticed::is_own_thread ? young : std::max(young, 0), middle);
  });
  module.def("bring_young_objects_back", lowtide_bring_young_objects_back);
  module.def("variables_of", variables_of);
  module.def("start_thread", unnoticed::start_thread);
  module.def("make_uninterrupted", intercept<unnoticed::uninterrupted>);
  static std::array calls{fast_call("untraced", unnoticed::untraced), fast_call("alone", unnoticed::alone),
                          fast_call("not_alone", unnoticed::not_alone), PyMethodDef{}};
  if (PyModule_AddFunctions(module.ptr(), calls.data()) != 0) throw py::error_already_set();
}

}  // namespace lowtide::bindings
