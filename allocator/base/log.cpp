#include "base/log.h"

#include <cinttypes>
#include <cstdio>
#include <cstdlib>

namespace lowtide {

void warn(std::string_view message) noexcept {
  std::fprintf(stderr, "lowtide: %.*s\n", static_cast<int>(message.size()), message.data());
}

std::atomic<bool> is_logging{false};
std::atomic<uint64_t> ignored_errors{0};

void note_ignored_error(const char* what) noexcept {
  const uint64_t count = ++ignored_errors;
  if (is_logging) std::fprintf(stderr, "lowtide: went on after an error (#%" PRIu64 "): %s\n", count, what);
}

void broken_invariant(const char* file, int line, const char* condition) noexcept {
  std::fprintf(stderr, "lowtide: internal error at %s:%d: expected %s\n", file, line, condition);
  std::abort();
}

void broken_invariant(const char* file, int line, const char* condition, uint64_t left,
                      uint64_t right) noexcept {
  std::fprintf(stderr, "lowtide: internal error at %s:%d: expected %s, with %" PRIu64 " and %" PRIu64 "\n",
               file, line, condition, left, right);
  std::abort();
}

}  // namespace lowtide
