// What the Python package's hooks call, with the GIL held. None of them blocks. They are built-in functions
// because two run for every module call, and through ctypes each costs more than an allocation saves.
#include <array>

#include "adapter/python_abi.h"
#include "adapter/tagging.h"
#include "bridge/books.h"

namespace lowtide::adapter {
namespace {

using label_stack::Kind;
using Numbers = std::array<long, 2>;

Kind kind_of(long number) { return Kind{static_cast<uint8_t>(number)}; }
OwnerId owner_of(long number) { return OwnerId{static_cast<uint32_t>(number)}; }

// Makes a function of up to two integers callable from Python, where it returns an integer.
template <size_t kCount, class Function>
PyMethodDef built_in(const char* name, Function /*stateless*/) {
  const auto call = [](PyObject* /*module*/, PyObject* const* arguments, ssize_t count) -> PyObject* {
    if (count != kCount) return PyErr_BadArgument(), nullptr;
    Numbers numbers{};
    for (ssize_t index = 0; index < count; ++index) {
      numbers[index] = PyLong_AsLong(arguments[index]);
      if (numbers[index] == -1 && PyErr_Occurred() != nullptr) return nullptr;
    }
    if constexpr (std::is_void_v<std::invoke_result_t<Function, Numbers>>) {
      return Function{}(numbers), PyLong_FromLong(0);
    } else {
      return PyLong_FromLong(static_cast<long>(Function{}(numbers)));
    }
  };
  return {name, call, kFastCall, nullptr};
}

}  // namespace

// Negative if it failed, with a Python exception set.
extern "C" [[gnu::visibility("default")]] int lowtide_adapter_add_hook_calls(PyObject* module) {
  static std::array functions{
      built_in<1>("set_tagging", [](Numbers given) { set_tagging(given[0] != 0); }),
      built_in<1>("enter_module", [](Numbers given) { return enter_module(owner_of(given[0])); }),
      built_in<1>("leave_module", [](Numbers given) { leave(Kind::kModule, owner_of(given[0])); }),
      built_in<2>("enter", [](Numbers given) { enter(kind_of(given[0]), owner_of(given[1])); }),
      built_in<2>("leave", [](Numbers given) { leave(kind_of(given[0]), owner_of(given[1])); }),
      built_in<1>("leave_all", [](Numbers given) { label_stack::remove_all(kind_of(given[0])); }),
      built_in<1>("is_inside", [](Numbers given) { return label_stack::is_inside(kind_of(given[0])); }),
      built_in<0>("current_owner", [](Numbers) { return label_stack::current().owner; }),
      built_in<0>("backward_has_run", [](Numbers) { return backward_has_run_since_asked(); }),
      built_in<0>("count_call", [](Numbers) { books::clock().on_call(); }),
      built_in<0>("count_optimizer_step", [](Numbers) { books::clock().on_optimizer_step(); }),
      PyMethodDef{}};
  return PyModule_AddFunctions(module, functions.data());
}

}  // namespace lowtide::adapter
