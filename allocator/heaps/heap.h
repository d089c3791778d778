// An arena for each band of sizes and kind of memory: a device's ordinary memory, or a private pool's.
#pragma once

#include <memory>
#include <vector>

#include "arenas/fixed_arena.h"

namespace lowtide {

// Each band grows in an arena of its own, so that small survivors lie together and not each in a large chunk.
class Heap {
 public:
  static constexpr size_t kLargestSmall = kMiB;  // PyTorch's statistics split here
  static constexpr size_t kLargestMedium = 10 * kMiB;

  // All are null where there is no virtual memory. Without a medium arena, the large one serves both.
  // Only the ordinary heap has an arena for plans.
  struct Mapped {
    std::unique_ptr<Arena> small, medium, large, planned;
  };
  struct Plain {
    std::unique_ptr<FixedArena> small, large;
  };

  Heap(Mapped mapped, Plain plain) : mapped_(std::move(mapped)), plain_(std::move(plain)) {
    if (mapped_.medium != nullptr) largest_medium_ = kLargestMedium;
    arenas_ = {mapped_.large.get(), mapped_.planned.get(), mapped_.medium.get(),
               mapped_.small.get(), plain_.large.get(),    plain_.small.get()};
    std::erase(arenas_, nullptr);
  }

  const std::vector<Arena*>& arenas() const { return arenas_; }  // mapped first, and largest band first
  Arena& arena_for(size_t size, bool is_plain) const { return is_plain ? plain_for(size) : mapped_for(size); }
  Arena& planned() const { return *mapped_.planned; }
  size_t large_chunk() const { return mapped_.large != nullptr ? mapped_.large->grain().chunk : 0; }

  // A hit, or null. Plain memory suits every request, so what is left of it is used too.
  Block* take(StreamId stream, size_t size, bool is_plain, bool splits = true) const {
    if (Block* block = is_plain ? nullptr : take_mapped(stream, size)) return block;
    return plain_for(size).take_hole(stream, size, splits);
  }

  size_t reserved() const {
    size_t bytes = 0;
    for (const Arena* arena : arenas_) bytes += arena->reserved();
    return bytes;
  }
  // In blocks that are live or deferred, and in margins.
  size_t in_use() const {
    size_t bytes = reserved();
    for (const Arena* arena : arenas_) {
      for (const auto& [stream, lane] : arena->lanes()) bytes -= lane.free.bytes();
    }
    return bytes;
  }
  // Visits each arena with its idle memory, up to `wanted` in all, and returns how much that was.
  template <class Visit>
  size_t for_idle(size_t wanted, Search search, const Visit& visit) const {
    search.effort = std::max(search.effort, Effort::kEveryHole);
    size_t found = 0;
    for (Arena* arena : arenas_) {
      const std::vector<Idle> idle = find_idle(*arena, arena->grain(), minus_or_zero(wanted, found), search);
      found += total_size(idle);
      visit(*arena, idle);
    }
    return found;
  }
  // Once the device has caught up.
  size_t idle() const {
    return for_idle(kUnlimited, {Epoch::kEndOfTime}, [](const auto&...) {});
  }

 private:
  FixedArena& plain_for(size_t size) const { return size <= kLargestSmall ? *plain_.small : *plain_.large; }
  Arena& mapped_for(size_t size) const {
    return size <= kLargestSmall     ? *mapped_.small
           : size <= largest_medium_ ? *mapped_.medium
                                     : *mapped_.large;
  }

  Block* take_mapped(StreamId stream, size_t size) const {
    Arena& own = mapped_for(size);
    if (Block* hole = Layout::best_fit(own.lane(stream), size)) return own.take(hole, size);
    if (size <= kLargestSmall || mapped_.medium == nullptr) return nullptr;
    // Sizes that vary cross between medium and large, and chunks would follow them to and fro. So each uses
    // the other's holes. But the chunk that large blocks are growing into is theirs, or the two would mix.
    const bool is_medium = &own == mapped_.medium.get();
    Arena& other = is_medium ? *mapped_.large : *mapped_.medium;
    Block* hole = Layout::best_fit(other.lane(stream), size);
    if (hole == nullptr || (is_medium && hole->size < large_chunk() && Layout::is_tail(*hole)))
      return nullptr;
    return other.take(hole, size);
  }

  Mapped mapped_;
  Plain plain_;
  size_t largest_medium_ = 0;
  std::vector<Arena*> arenas_;
};

}  // namespace lowtide
