#include "heaps/spill.h"

#include "heaps/release.h"
#include "policy/host.h"

namespace lowtide {
namespace {

Heap make_host_heap(Memory& memory) {
  const auto arena = [&](Scale scale) {
    return std::make_unique<FixedArena>(memory, Category{scale, kSpillPool, /*is_plain=*/true}, nullptr);
  };
  return {{}, {arena(Scale::kSmall), arena(Scale::kLarge)}};
}

Block* pin(Mutex& mutex, Memory& memory, Arena& arena, size_t size, StreamHandle stream, Obstacle& obstacle)
    LOWTIDE_REQUIRES(mutex) {
  const size_t held = memory.spilled->reserved() + memory.being_pinned;
  const size_t room = minus_or_zero(memory.options.spill, held);
  const Site site = arena.new_site(size, /*is_tight=*/room < 32 * kMiB);
  obstacle = site.needed > room ? Obstacle::kSize : Obstacle::kHost;
  // What the driver would not take back is still pinned.
  const bool has_more = std::ranges::any_of(memory.supply.returned, &Supply::Returned::is_on_host);
  if (has_more || site.needed > room || (memory.tuning.asks_the_host && site.needed > host_can_spare(held)))
    return nullptr;
  return arena.build(mutex, site, stream, /*during_capture=*/false);
}

}  // namespace

std::optional<Obstacle> obstacle_to_spilling(Memory& memory, const Request& request) {
  if (memory.captures.any_open() || driver::is_capturing(request.stream) || driver::is_capturing(nullptr))
    return Obstacle::kCapture;
  if (memory.pools.route(request.stream) != nullptr) return Obstacle::kPool;
  if (memory.surroundings.takes_handles || !memory.surroundings.maps_ordinary_memory())
    return Obstacle::kHandles;
  return std::nullopt;
}

// A job that has been at this peak before has loaded its kernels. If it then fits, nothing need spill.
bool needs_kernel_reserve(Memory& memory, const Request& request) {
  if (obstacle_to_spilling(memory, request)) return false;
  const Counter& live = memory.meter.statistics.all.live_bytes;
  return live.current() + request.bytes > live.highest() ||
         live.highest() > memory.meter.reserved() + memory.gpu.memory().free;
}

Block* spill(Mutex& mutex, Memory& memory, const Request& request, Obstacle& obstacle) {
  obstacle = Obstacle::kSize;
  if (request.bytes > memory.options.spill) return nullptr;
  if (!memory.spilled) memory.spilled = make_host_heap(memory);
  const size_t size = memory.size_for(request.bytes);
  const StreamId stream = identify(request.stream);
  Arena& arena = memory.spilled->arena_for(size, /*is_plain=*/true);
  const auto attempt = [&]() LOWTIDE_REQUIRES(mutex) {
    memory.collect();
    adopt(arena.lane(stream), memory.search(memory.fences.safe()));
    // Small blocks are the likeliest to outlive their step, and one would keep all of a large segment pinned.
    constexpr size_t kSmall = 10 * kMiB;
    const Block* hole = Layout::best_fit(arena.lane(stream), size);
    const bool suits =
        hole != nullptr && (size >= kSmall || arena.region_of(hole->address).span.size <= 4 * kSmall);
    Block* pinned = suits ? nullptr : pin(mutex, memory, arena, size, request.stream, obstacle);
    return pinned != nullptr ? pinned : memory.spilled->take(stream, size, /*is_plain=*/true);
  };
  memory.ticks_since_a_spill = 0;
  Block* block = attempt();
  if (block == nullptr) {
    release_spilled(mutex, memory);
    if (memory.captures.any_open()) return obstacle = Obstacle::kCapture, nullptr;
    block = attempt();
  }
  memory.meter.statistics.spills += block != nullptr ? 1 : 0;
  return block;
}

}  // namespace lowtide
