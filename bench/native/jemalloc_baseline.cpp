// Lets jemalloc place a trace in addresses that the host cannot touch, and prints what it would hold as JSON.
// It is a program of its own, because linking jemalloc replaces the heap of everything else in a process.
// usage: MALLOC_CONF=... jemalloc_baseline TRACE
#include <jemalloc/jemalloc.h>
#include <sys/mman.h>

#include <cstdio>
#include <span>
#include <utility>

#include "trace.h"

namespace lowtide::bench {
namespace {

constexpr size_t kPage = size_t{2} << 20;  // the least that CUDA maps
constexpr size_t kAddresses = size_t{16} << 40;

// A page is held while any committed extent touches it.
class Card {
 public:
  void* reserve(size_t size, size_t alignment) {
    const uintptr_t begin = (next_ + alignment - 1) / alignment * alignment;
    if (begin + size > base_ + kAddresses) return nullptr;
    next_ = begin + size;
    return reinterpret_cast<void*>(begin);
  }

  void commit(void* extent, size_t offset, size_t length, int sign) {
    const uintptr_t end = reinterpret_cast<uintptr_t>(extent) + offset + length - base_;
    for (uintptr_t at = end - length, stop = 0; at < end; at = stop) {
      stop = std::min(end, (at / kPage + 1) * kPage);
      int32_t& bytes = committed_[at / kPage];
      if (bytes == 0) ++held_, ++pages_mapped;
      bytes += sign * static_cast<int32_t>(stop - at);
      if (bytes == 0) --held_;
    }
    peak = std::max(peak, held_ * kPage);
  }

  size_t peak = 0;
  size_t pages_mapped = 0;

 private:
  const uintptr_t base_ = reinterpret_cast<uintptr_t>(
      mmap(nullptr, kAddresses, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  uintptr_t next_ = base_;
  std::vector<int32_t> committed_ = std::vector<int32_t>(kAddresses / kPage);
  size_t held_ = 0;
};

Card& card() {
  static auto* const instance = new Card;
  return *instance;
}

// To jemalloc, false means success. Addresses are never given back, so it keeps them for reuse.
extent_hooks_t hooks{
    .alloc = [](extent_hooks_t*, void* wanted, size_t size, size_t alignment, bool* /*zero*/, bool* commit,
                unsigned) -> void* {
      void* extent = wanted == nullptr ? card().reserve(size, alignment) : nullptr;
      if (extent != nullptr && *commit) card().commit(extent, 0, size, 1);
      return extent;
    },
    .commit = [](extent_hooks_t*, void* extent, size_t, size_t offset, size_t length,
                 unsigned) { return card().commit(extent, offset, length, 1), false; },
    .decommit = [](extent_hooks_t*, void* extent, size_t, size_t offset, size_t length,
                   unsigned) { return card().commit(extent, offset, length, -1), false; },
    .split = [](extent_hooks_t*, void*, size_t, size_t, size_t, bool, unsigned) { return false; },
    .merge = [](extent_hooks_t*, void*, size_t, void*, size_t, bool, unsigned) { return false; }};

int flags_of_new_arena() {
  struct {
    extent_hooks_t* hooks;
    bool metadata_use_hooks;
  } config{&hooks, false};
  unsigned arena = 0;
  size_t size = sizeof arena;
  if (mallctl("experimental.arenas_create_ext", &arena, &size, &config, sizeof config) != 0)
    throw std::runtime_error("This benchmark needs jemalloc 5.3 or newer.");
  return MALLOCX_ARENA(arena) | MALLOCX_TCACHE_NONE | MALLOCX_ALIGN(512);
}

// Streams are ignored, which is to jemalloc's advantage: it may reuse any block at once.
void play(const Trace& trace) {
  card();
  const int flags = flags_of_new_arena();
  std::vector<std::pair<void*, size_t>> blocks(trace.slots);
  size_t live = 0;
  size_t peak_live = 0;
  size_t steps = 0;
  for (const Event& event : trace.events) {
    auto& [block, bytes] = blocks[event.slot];
    if (event.kind == Event::Kind::kAllocate) {
      block = mallocx(bytes = event.bytes, flags);
      if (block == nullptr) throw std::runtime_error("jemalloc ran out of addresses.");
      peak_live = std::max(peak_live, live += bytes);
    } else if (event.kind == Event::Kind::kFree) {
      dallocx(block, flags);
      live -= bytes;
    } else if (event.kind == Event::Kind::kStep && ++steps == trace.early_steps()) {
      card().pages_mapped = 0;
    }
  }
  std::printf(R"({"live": %zu, "peak": %zu, "late_steps": %zu, "late_pages": %zu})", peak_live, card().peak,
              trace.steps - trace.early_steps(), card().pages_mapped);
}

}  // namespace
}  // namespace lowtide::bench

int main(int count, char** arguments) try {
  if (count != 2) throw std::runtime_error("usage: jemalloc_baseline TRACE");
  lowtide::bench::play(lowtide::bench::Trace(arguments[1]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
