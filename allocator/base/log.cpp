#include "base/log.h"

#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

namespace lowtide {

void warn(std::string_view message) noexcept {
  std::fprintf(stderr, "lowtide: %.*s\n", static_cast<int>(message.size()), message.data());
}

std::atomic<bool> is_logging{false};
std::atomic<uint64_t> ignored_errors{0};

namespace {

// Written once and with no lock, since an error may be noted under any lock, or as the process forks.
std::array<char, 256> first_error{};
std::atomic<bool> has_first_error{false};

}  // namespace

void note_ignored_error(const char* what) noexcept {
  const uint64_t count = ++ignored_errors;
  if (count == 1) {
    std::snprintf(first_error.data(), first_error.size(), "%s", what);
    has_first_error = true;
  }
  if (is_logging) std::fprintf(stderr, "lowtide: went on after an error (#%" PRIu64 "): %s\n", count, what);
}

std::string_view first_ignored_error() noexcept { return has_first_error ? first_error.data() : ""; }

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
