// Tells whether another library's C++ code is calling PyTorch. It may have addresses that nobody saw it take.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <vector>

#include "adapter/callers.h"
#include "process/paging.h"

namespace lowtide::adapter {

// PyTorch's libraries, Lowtide's, and the runtimes that start threads.
inline std::vector<Span> find_known_code() {
  struct Search {
    std::vector<std::filesystem::path> folders;
    std::vector<const void*> inside;
  } search{{},
           {reinterpret_cast<const void*>(&find_known_code), dlsym(RTLD_DEFAULT, "gnu_get_libc_version"),
            dlsym(RTLD_DEFAULT, "__cxa_throw")}};
  for (const void* code : {reinterpret_cast<const void*>(&c10::cuda::device_count),
                           reinterpret_cast<const void*>(&paging::pager_of)}) {
    if (Dl_info library; dladdr(code, &library) != 0)
      search.folders.push_back(std::filesystem::path(library.dli_fname).parent_path());
  }
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* state) {
    auto& [folders, inside] = *static_cast<Search*>(state);
    std::error_code ignored;
    const std::filesystem::path folder = std::filesystem::path(library->dlpi_name).parent_path();
    if (std::ranges::any_of(folders, [&](const auto& each) { return equivalent(each, folder, ignored); }))
      inside.push_back(pointer_to(Address{library->dlpi_addr}));
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  std::vector<Span> spans(search.inside.size());
  std::ranges::transform(search.inside, spans.begin(), library_around);
  return spans;
}

// Not on first use, which is under a device's lock: a thread that loads a library may be waiting for that.
inline const std::vector<Span>& kKnownCode = *new std::vector<Span>(find_known_code());
inline const Span kInterpreter = library_around(dlsym(RTLD_DEFAULT, "PyEval_EvalCode"));

// Among this thread's frames from `from` on its stack, which may be null, out to the next of Python's.
inline bool has_extension_on_stack(const void* from) {
  struct Search {
    const void* from;
    bool is_found = false;
  } search{from};
  const auto visit = [](_Unwind_Context* frame, void* state) {
    auto& [from, is_found] = *static_cast<Search*>(state);
    const auto holds_it = [&](Span each) { return _Unwind_GetIP(frame) - bits(each.begin) < each.size; };
    if (_Unwind_GetCFA(frame) <= bits(address_of(from)) || std::ranges::any_of(kKnownCode, holds_it))
      return _URC_NO_REASON;
    is_found = _Unwind_GetIP(frame) != 0 && !holds_it(kInterpreter);
    return _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(visit, &search);
  return search.is_found;
}

}  // namespace lowtide::adapter
