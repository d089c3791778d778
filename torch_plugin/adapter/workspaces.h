// Knows libraries' workspaces by the code that asks for them. PyTorch has no list that all versions share.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <array>
#include <string_view>

#include "adapter/callers.h"
#include "base/units.h"

namespace lowtide::adapter {

// These functions are from one source file, whose unexported helpers lie between them.
inline Span find_cublas_set_up() {
  uintptr_t begin = UINTPTR_MAX;
  uintptr_t end = 0;
  for (const char* name :
       {"_ZN2at4cuda21clearCublasWorkspacesEv", "_ZN2at4cuda22getChosenWorkspaceSizeEv",
        "_ZN2at4cuda22getCUDABlasLtWorkspaceEv", "_ZN2at4cuda22getCUDABlasLtWorkspaceEm",
        "_ZN2at4cuda24getCurrentCUDABlasHandleEv", "_ZN2at4cuda24getCurrentCUDABlasHandleEb",
        "_ZN2at4cuda25allocateCUDABlasWorkspaceEm", "_ZN2at4cuda37getCurrentCUDABlasHandleWithWorkspaceEv"}) {
    void* function = dlsym(RTLD_DEFAULT, name);
    Dl_info library;
    void* symbol = nullptr;
    if (function == nullptr || dladdr1(function, &library, &symbol, RTLD_DL_SYMENT) == 0) continue;
    begin = std::min(begin, bits(address_of(function)));
    end = std::max(end, bits(address_of(function)) + static_cast<const ElfW(Sym)*>(symbol)->st_size);
  }
  constexpr size_t kLargestFile = 64 * kKiB;  // or the linker has scattered them
  return begin < end && end - begin < kLargestFile ? Span{Address{begin}, end - begin} : Span{};
}

inline const Span kCublasSetUp = find_cublas_set_up();

inline bool is_in_cublas_set_up(const void* code) {
  return reinterpret_cast<uintptr_t>(code) - bits(kCublasSetUp.begin) < kCublasSetUp.size;
}

// For an observer, which is not told who asked. It looks only for the sizes that PyTorch has as defaults or
// advises, since asking PyTorch would fix the size before the program has set it.
inline const void* find_cublas_caller(size_t bytes) {
  const auto is_among = [&](auto... sizes) { return ((bytes == sizes) + ...) != 0; };  // with no branch
  return is_among(128 * kKiB, kMiB, 8 * kMiB, 8 * kMiB + 128 * kKiB, 32 * kMiB)
             ? caller_of_original_allocator()
             : nullptr;
}

// A convolution tries algorithms until one's workspace can be had, and keeps that one. Its tensors come
// through PyTorch's own library, and its workspace does not.
inline bool is_convolution_workspace(const void* caller) {
  const auto has = [](const char* text, std::string_view part) {
    return text != nullptr && std::string_view(text).find(part) != std::string_view::npos;
  };
  Dl_info code{};
  dladdr(caller, &code);
  if (has(code.dli_fname, "libtorch_cpu") || has(code.dli_fname, "libc10.") ||
      has(code.dli_sname, "resize") || is_in_cublas_set_up(caller))
    return false;
  std::array<void*, 32> stack{};
  return std::any_of(stack.begin(), stack.begin() + backtrace(stack.data(), stack.size()), [&](void* frame) {
    return dladdr(frame, &code) != 0 && has(code.dli_sname, "convolution");
  });
}

}  // namespace lowtide::adapter
