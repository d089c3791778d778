// Tells the pager when Python hands out a tensor's address. It replaces the C function behind a built-in, so
// names that were imported earlier are covered too.
#include "bindings/bindings.h"
#include "process/paging.h"

namespace lowtide::bindings {
namespace {

constexpr const char* kUnknownWay = "The option `spill` does not know how this PyTorch hands out addresses.";

Adapter* paging_adapter = nullptr;
// Of the base classes, which no subclass can override.
PyObject* tensor_impl_getter = nullptr;
PyObject* storage_impl_getter = nullptr;

// What the Python code of a package or module does with an address. See _torch/address_takers.py.
enum class Use : uint8_t {
  kLocates,
  kCompares,
  kLaunches,
  kTakesAStream,
  kGivesCurrentStream,
  kForwards,
  kKeeps
};
auto& known_uses = *new std::map<std::string, Use, std::less<>>;

// An address is a plain number, so unknown code may do anything with it. Generated code has no name.
Use use_by(PyObject* globals, Use if_nameless) {
  PyObject* const module = globals != nullptr ? PyDict_GetItem(globals, interned<"__name__">()) : nullptr;
  const char* const text = module != nullptr ? PyUnicode_AsUTF8(module) : nullptr;
  if (text == nullptr) return PyErr_Clear(), if_nameless;
  for (std::string_view name = text;; name = name.substr(0, name.rfind('.'))) {
    if (const auto known = known_uses.find(name); known != known_uses.end()) return known->second;
    if (name.find('.') == std::string_view::npos) return Use::kKeeps;
  }
}

bool is_given_current_stream() {
  Use use = Use::kTakesAStream;
  succeeds([&] {
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (use == Use::kTakesAStream && !(frame = frame.attr(interned<"f_back">())).is_none())
      use = use_by(frame.attr(interned<"f_globals">()).ptr(), use);
  });
  return use == Use::kGivesCurrentStream;
}

// Of the data_ptr() that is under way, which `__torch_function__` may call again.
constinit thread_local Adapter::Taker outer_taker = Adapter::Taker::kKeeps;

Adapter::Taker taker_for(Use use) {
  using Taker = Adapter::Taker;
  if (use == Use::kForwards) return outer_taker;
  if (use == Use::kTakesAStream)
    return is_given_current_stream() ? Taker::kLaunchesOnCurrentDevice : Taker::kKeeps;
  return use == Use::kKeeps ? Taker::kKeeps : Taker::kLaunches;
}

// Null if the object is of another type, as the built-in will say.
void* impl_of(PyObject* object, PyObject* getter) {
  PyObject* number = nullptr;
  paging_adapter->without_torch_function(
      [&] { number = Py_TYPE(getter)->tp_descr_get(getter, object, nullptr); });
  if (number == nullptr) return PyErr_Clear(), nullptr;
  void* const impl = PyLong_AsVoidPtr(number);
  Py_DECREF(number);
  return impl;
}

// The pager may wait for the card, and the card for another Python thread.
void tell(void* storage, const void* tensor, Adapter::Taker taker) {
  std::shared_ptr<void> pin = paging_adapter->pin_if_watched(storage);
  PyThreadState* const thread = pin != nullptr ? PyEval_SaveThread() : nullptr;
  paging_adapter->on_address_taken(storage, tensor, taker);
  pin.reset();  // A daemon thread may end in the next call.
  if (thread != nullptr) PyEval_RestoreThread(thread);
}

void tell(PyObject* tensor, Adapter::Taker taker) {
  if (const void* impl = impl_of(tensor, tensor_impl_getter))
    tell(paging_adapter->storage_of(impl), impl, taker);
}

PyCFunction& entry_of(py::handle builtin, int flags) {
  PyObject* const it = builtin.ptr();
  PyMethodDef* const method = PyCFunction_Check(it) ? reinterpret_cast<PyCFunctionObject*>(it)->m_ml
                              : Py_IS_TYPE(it, &PyMethodDescr_Type)
                                  ? reinterpret_cast<PyMethodDescrObject*>(it)->d_method
                                  : nullptr;
  if (method == nullptr || method->ml_flags != flags) throw Error(kUnknownWay);
  return method->ml_meth;
}

template <int kWhich>
void intercept_export(py::handle function) {
  static PyCFunctionWithKeywords plainly = nullptr;
  constexpr PyCFunctionWithKeywords kEntry = [](PyObject* module, PyObject* arguments, PyObject* keywords) {
    PyObject* const tensor = PyTuple_GET_SIZE(arguments) > 0 ? PyTuple_GET_ITEM(arguments, 0)
                             : keywords != nullptr           ? PyDict_GetItemString(keywords, "data")
                                                             : nullptr;
    if (tensor != nullptr) tell(tensor, Adapter::Taker::kKeeps);
    return plainly(module, arguments, keywords);
  };
  if (plainly != nullptr) return;
  plainly = std::bit_cast<PyCFunctionWithKeywords>(
      std::exchange(entry_of(function, METH_VARARGS | METH_KEYWORDS), std::bit_cast<PyCFunction>(kEntry)));
}

// DLPack's table of C functions, as in version 1 of its header.
struct ExchangeTable {
  using Export = int (*)(void* object, void* result);

  uint32_t major, minor;  // NOLINT(readability-isolate-declaration)
  void* older;
  void* allocate;
  Export export_owned;
  void* import_owned;
  Export export_borrowed;
  void* current_stream;
};

// A copy, which consumers may keep for the life of the process.
template <int kWhich>
py::capsule intercept_exchange(const py::capsule& table) {
  static const ExchangeTable plainly = *table.get_pointer<ExchangeTable>();
  if (plainly.major != 1) throw Error(kUnknownWay);
  static ExchangeTable ours = plainly;
  ours.export_owned = [](void* tensor, void* result) {
    return tell(static_cast<PyObject*>(tensor), Adapter::Taker::kKeeps), plainly.export_owned(tensor, result);
  };
  ours.export_borrowed = [](void* tensor, void* result) {
    return tell(static_cast<PyObject*>(tensor), Adapter::Taker::kKeeps),
           plainly.export_borrowed(tensor, result);
  };
  return py::capsule(&ours, "dlpack_exchange_api");
}

// The tensor may be null. A write hook would not do: it misses a const address, and a second thread's.
PyObject* take_address(void* storage, const void* tensor, const auto& plainly) {
  const Use use = use_by(PyEval_GetGlobals(), Use::kKeeps);
  if ((use == Use::kLocates || use == Use::kCompares) && storage != nullptr) {
    const Address address = paging_adapter->peek_at_address(storage, tensor, use == Use::kCompares);
    if (address != Address::kNull) return PyLong_FromVoidPtr(pointer_to(address));
  }
  const Finally afterwards([before = std::exchange(outer_taker, taker_for(use))] { outer_taker = before; });
  tell(storage, tensor, outer_taker);
  return plainly();
}

template <int kWhich>
void intercept_tensor_address(py::handle method) {
  static PyCFunction plainly = nullptr;
  if (plainly != nullptr || method.is_none()) return;
  plainly = std::exchange(entry_of(method, METH_NOARGS), [](PyObject* tensor, PyObject* nothing) {
    const void* const impl = impl_of(tensor, tensor_impl_getter);
    return take_address(impl != nullptr ? paging_adapter->storage_of(impl) : nullptr, impl,
                        [&] { return plainly(tensor, nothing); });
  });
}

void intercept_storage_address(py::handle method) {
  static PyCFunction plainly = nullptr;
  if (plainly != nullptr) return;
  plainly = std::exchange(entry_of(method, METH_NOARGS), [](PyObject* storage, PyObject* nothing) {
    return take_address(impl_of(storage, storage_impl_getter), nullptr,
                        [&] { return plainly(storage, nothing); });
  });
}

// PyTorch replaces the block with no operator, and copies from its bare address.
void intercept_resize(py::handle method) {
  static PyCFunction plainly = nullptr;
  if (plainly != nullptr) return;
  plainly = std::exchange(entry_of(method, METH_O), [](PyObject* storage, PyObject* size) {
    const bool frees = PyLong_Check(size) && PyObject_IsTrue(size) == 0;
    tell(impl_of(storage, storage_impl_getter), nullptr,
         frees ? Adapter::Taker::kFrees : Adapter::Taker::kKeeps);
    return plainly(storage, size);
  });
}

}  // namespace

void bind_addresses(py::module_& module) {
  module.def("know_address_takers", [](const std::vector<std::vector<std::string>>& by_use) {
    for (size_t use = 0; use < by_use.size(); ++use) {
      for (const std::string& name : by_use[use]) known_uses[name] = static_cast<Use>(use);
    }
  });
  module.def("noticing_exchange_table", [](const py::capsule& table, bool is_read_only) {
    return is_read_only ? intercept_exchange<0>(table) : intercept_exchange<1>(table);
  });
  module.def("notice_taken_addresses", [](Adapter& adapter, const py::type& tensor, const py::type& storage,
                                          py::handle to_dlpack, py::handle to_versioned_dlpack) {
    paging_adapter = &adapter;
    tensor_impl_getter = py::object(tensor.attr("_cdata")).release().ptr();
    storage_impl_getter = py::object(storage.attr("_cdata")).release().ptr();
    intercept_export<0>(to_dlpack);
    intercept_export<1>(to_versioned_dlpack);
    intercept_tensor_address<0>(tensor.attr("data_ptr"));
    intercept_tensor_address<1>(py::getattr(tensor, "const_data_ptr", py::none()));
    intercept_storage_address(storage.attr("data_ptr"));
    intercept_resize(storage.attr("resize_"));
  });
  module.def("keep_address", [](py::handle tensor_or_storage) {
    if (paging_adapter == nullptr) return;
    void* const storage = impl_of(tensor_or_storage.ptr(), storage_impl_getter);
    storage != nullptr ? tell(storage, nullptr, Adapter::Taker::kKeeps)
                       : tell(tensor_or_storage.ptr(), Adapter::Taker::kKeeps);
  });
  module.def("prepare_to_swap", [](py::handle tensor) { tell(tensor.ptr(), Adapter::Taker::kSwaps); });
  module.def("paging_summary", [](int device) {
    const Pager* const pager = paging::pager_of(device);
    const PagingSummary it = pager != nullptr ? pager->summary() : PagingSummary{};
    const auto of = [&](Role role) { return it.on_host.at(static_cast<size_t>(role)); };
    return make("Paging", "activations"_a = of(Role::kActivation), "parameters"_a = of(Role::kWeight),
                "gradients"_a = of(Role::kGradient), "optimizer"_a = of(Role::kState),
                "last_resort"_a = of(Role::kUnknown), "left_alone"_a = it.left_alone,
                "traffic"_a = it.traffic, "waited"_a = it.waits.waited, "elapsed"_a = it.waits.elapsed);
  });
}

}  // namespace lowtide::bindings
