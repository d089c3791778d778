// Tells whether an extension's code is under way. It may have addresses that nobody saw it take.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <string_view>
#include <vector>

#include "adapter/callers.h"

namespace lowtide::adapter {

inline const auto& kTorchLibraries = *new std::filesystem::path([] {
  Dl_info library{};
  dladdr(reinterpret_cast<const void*>(&c10::cuda::device_count), &library);
  return std::filesystem::path(library.dli_fname).parent_path();
}());

inline bool links_torch(const dl_phdr_info& library) {
  const std::span parts(library.dlpi_phdr, library.dlpi_phnum);
  const auto dynamic = std::ranges::find(parts, PT_DYNAMIC, &ElfW(Phdr)::p_type);
  if (dynamic == parts.end()) return false;
  const std::span entries(
      static_cast<const ElfW(Dyn)*>(pointer_to(Address{library.dlpi_addr + dynamic->p_vaddr})),
      dynamic->p_memsz / sizeof(ElfW(Dyn)));
  const auto table = std::ranges::find(entries, DT_STRTAB, &ElfW(Dyn)::d_tag);
  if (table == entries.end()) return false;
  // The loader has made this an address, unless the section is read-only.
  const uintptr_t names = table->d_un.d_ptr + (table->d_un.d_ptr < library.dlpi_addr ? library.dlpi_addr : 0);
  return std::ranges::any_of(entries, [&](const ElfW(Dyn) & each) {
    if (each.d_tag != DT_NEEDED) return false;
    const std::string_view name = static_cast<const char*>(pointer_to(Address{names + each.d_un.d_val}));
    return name.starts_with("libc10") || name.starts_with("libtorch");
  });
}

// The libraries that link PyTorch, other than its own and this one. Nothing here has a destructor to
// register, which would take the loader's lock under a device's.
inline std::vector<Span> extensions() {
  static auto& mutex = *new std::mutex;
  static auto& spans = *new std::vector<Span>;
  static uint64_t changes = 0;  // libraries loaded and unloaded
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* is_first) {
    if (std::exchange(*static_cast<bool*>(is_first), false)) {
      const uint64_t now = library->dlpi_adds + library->dlpi_subs;
      if (std::exchange(changes, now) == now) return 1;
      spans.clear();
    }
    std::error_code ignored;
    if (span_of(*library).begin != kAdapterAndAllocator[0].begin && links_torch(*library) &&
        !equivalent(std::filesystem::path(library->dlpi_name).parent_path(), kTorchLibraries, ignored)) {
      spans.push_back(span_of(*library));
    }
    return 0;
  };
  const std::lock_guard lock(mutex);
  bool is_first = true;
  dl_iterate_phdr(visit, &is_first);
  return spans;
}

// Anywhere on this thread's stack, since an operator that an extension calls may run Python.
inline bool has_extension_on_stack() {
  struct Search {
    std::vector<Span> spans;
    bool is_found = false;
  } search{extensions()};
  const auto visit = [](_Unwind_Context* frame, void* state) {
    auto& [spans, is_found] = *static_cast<Search*>(state);
    is_found = std::ranges::any_of(
        spans, [&](Span each) { return _Unwind_GetIP(frame) - bits(each.begin) < each.size; });
    return is_found ? _URC_END_OF_STACK : _URC_NO_REASON;
  };
  if (!search.spans.empty()) _Unwind_Backtrace(visit, &search);
  return search.is_found;
}

}  // namespace lowtide::adapter
