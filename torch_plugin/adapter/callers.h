// Finds the code that has called PyTorch's own allocator, from inside that allocator's trace.
#pragma once

#include <c10/cuda/CUDAFunctions.h>
#include <link.h>
#include <unwind.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/units.h"

namespace lowtide::adapter {

struct Caller {
  const void* code = nullptr;
  size_t depth = 0;  // of that return address on the stack, in words
};

inline Span span_of(const dl_phdr_info& library) {
  Span whole{Address{library.dlpi_addr}, 0};
  for (const ElfW(Phdr) & part : std::span(library.dlpi_phdr, library.dlpi_phnum))
    whole.size = std::max<size_t>(whole.size, part.p_vaddr + part.p_memsz);
  return whole;
}

// The addresses of the library that holds this one.
inline Span library_around(const void* inside) {
  Span found{address_of(inside), 0};
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* state) {
    const Span whole = span_of(*library);
    Span& wanted = *static_cast<Span*>(state);
    if (bits(wanted.begin) - bits(whole.begin) >= whole.size) return 0;
    return wanted = whole, 1;
  };
  dl_iterate_phdr(visit, &found);
  return found;
}

inline const std::array kAdapterAndAllocator{
    library_around(reinterpret_cast<const void*>(&library_around)),
    library_around(reinterpret_cast<const void*>(&c10::cuda::device_count))};

// The first caller outside those two. Unwinding takes microseconds.
inline Caller unwind_to_caller(const void* const* top) {
  struct Search {
    const void* const* top;
    Caller found;
  } search{top, {}};
  const auto visit = [](_Unwind_Context* frame, void* state) {
    auto& [top, found] = *static_cast<Search*>(state);
    // NOLINTBEGIN(performance-no-int-to-ptr)
    const auto* code = reinterpret_cast<const void*>(_Unwind_GetIP(frame));
    const auto* slot = reinterpret_cast<const void* const*>(_Unwind_GetCFA(frame));
    // NOLINTEND(performance-no-int-to-ptr)
    const auto holds_it = [&](Span each) { return _Unwind_GetIP(frame) - bits(each.begin) < each.size; };
    if (std::ranges::any_of(kAdapterAndAllocator, holds_it)) return _URC_NO_REASON;
    while (--slot > top && *slot != code) {
    }
    found = {code, static_cast<size_t>(slot - top)};
    return _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(visit, &search);
  return search.found;
}

// Nearly all requests come from a few callers. Each is known again by its return address, in the place on the
// stack where unwinding once found it.
[[gnu::noinline]] inline const void* caller_of_original_allocator() {
  constinit thread_local std::array<Caller, 8> recent{};
  const auto* top = static_cast<const void* const*>(__builtin_frame_address(0));
  for (const Caller& each : recent) {
    if (each.depth != 0 && top[each.depth] == each.code) return each.code;
  }
  std::shift_right(recent.begin(), recent.end(), 1);
  return (recent.front() = unwind_to_caller(top)).code;
}

}  // namespace lowtide::adapter
