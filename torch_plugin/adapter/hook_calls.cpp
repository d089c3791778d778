// What the Python package's hooks call, with the GIL held. None of them blocks. They are built-in functions
// because two run for every module call, and through ctypes each costs more than an allocation saves.
#include <array>

#include "adapter/module_table.h"
#include "adapter/python_abi.h"
#include "adapter/tagging.h"
#include "base/failures.h"
#include "process/accounts.h"

namespace lowtide::adapter {
namespace {

using label_stack::Kind;
using Numbers = std::array<long, 3>;

Kind kind_of(long number) { return Kind{static_cast<uint8_t>(number)}; }
OwnerId owner_of(long number) { return OwnerId{static_cast<uint32_t>(number)}; }

// Makes a function of up to three integers callable from Python, where it returns an integer.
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

// The same for a function of one nn.Module, which it knows by the address that `id` gives.
template <bool kFunction(uintptr_t)>
PyMethodDef of_module(const char* name) {
  const auto call = [](PyObject* /*module*/, PyObject* const* arguments, ssize_t count) -> PyObject* {
    if (count != 1) return PyErr_BadArgument(), nullptr;
    return PyBool_FromLong(kFunction(reinterpret_cast<uintptr_t>(arguments[0])));
  };
  return {name, call, kFastCall, nullptr};
}

ModuleTable& modules() {
  static auto* const table = new ModuleTable;
  return *table;
}

bool add_module(Numbers given) {
  return succeeds([&] { modules().add(given[0], {owner_of(given[1]), given[2] != 0}); });
}

// Nearly every call is of a model's part from inside a module, and needs no more than this.
bool enter_if_part(uintptr_t module) {
  const auto named = modules().find(module);
  if (!named || named->is_root || !label_stack::is_inside(Kind::kModule)) return false;
  enter(Kind::kModule, named->owner);
  return true;
}

bool leave_if_named(uintptr_t module) {
  const auto named = modules().find(module);
  if (named) leave(Kind::kModule, named->owner);
  return named.has_value();
}

}  // namespace

// Negative if it failed, with a Python exception set.
extern "C" [[gnu::visibility("default")]] int lowtide_adapter_add_hook_calls(PyObject* module) {
  static std::array functions{
      built_in<1>("set_tagging", [](Numbers given) { set_tagging(given[0] != 0); }),
      built_in<1>("enter_module", [](Numbers given) { return enter_module(owner_of(given[0])); }),
      of_module<enter_if_part>("enter_if_part"),
      of_module<leave_if_named>("leave_if_named"),
      built_in<3>("add_module", [](Numbers given) { return add_module(given); }),
      built_in<1>("remove_module", [](Numbers given) { modules().remove(given[0]); }),
      built_in<0>("remove_all_modules", [](Numbers) { modules().clear(); }),
      built_in<2>("enter", [](Numbers given) { enter(kind_of(given[0]), owner_of(given[1])); }),
      built_in<2>("leave", [](Numbers given) { leave(kind_of(given[0]), owner_of(given[1])); }),
      built_in<1>("leave_all", [](Numbers given) { label_stack::remove_all(kind_of(given[0])); }),
      built_in<1>("is_inside", [](Numbers given) { return label_stack::is_inside(kind_of(given[0])); }),
      built_in<0>("current_owner", [](Numbers) { return label_stack::current().owner; }),
      built_in<0>("backward_has_run", [](Numbers) { return backward_has_run_since_asked(); }),
      built_in<0>("count_call", [](Numbers) { accounts::clock().on_call(); }),
      built_in<0>("count_optimizer_step", [](Numbers) { accounts::clock().on_optimizer_step(); }),
      PyMethodDef{}};
  return PyModule_AddFunctions(module, functions.data());
}

}  // namespace lowtide::adapter
