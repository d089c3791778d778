// What the allocator says on standard error.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>

namespace lowtide {

void warn(std::string_view message) noexcept;

extern std::atomic<bool> is_logging;  // the option `log`
extern std::atomic<uint64_t> ignored_errors;
void note_ignored_error(const char* what) noexcept;
// Later ones mostly follow from it. Empty if there was none.
std::string_view first_ignored_error() noexcept;

[[noreturn]] void broken_invariant(const char* file, int line, const char* condition) noexcept;
[[noreturn]] void broken_invariant(const char* file, int line, const char* condition, uint64_t left,
                                   uint64_t right) noexcept;

}  // namespace lowtide

// Carrying on past a broken invariant would corrupt someone's model, so these abort, in release builds too.
#define LOWTIDE_CHECK(condition) \
  ((condition) ? void() : ::lowtide::broken_invariant(__FILE__, __LINE__, #condition))
#define LOWTIDE_CHECK_OP(left, op, right)                                                                   \
  [](auto first, auto second) {                                                                             \
    if (static_cast<uint64_t>(first) op static_cast<uint64_t>(second)) return;                              \
    ::lowtide::broken_invariant(__FILE__, __LINE__, #left " " #op " " #right, static_cast<uint64_t>(first), \
                                static_cast<uint64_t>(second));                                             \
  }(left, right)
