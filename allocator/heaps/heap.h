// An arena for each band of sizes: a device's ordinary memory, or a private pool's.
#pragma once

#include <memory>
#include <vector>

#include "arenas/arena.h"

namespace lowtide {

// Each band grows in an arena of its own, so that small survivors lie together and not each in a large chunk.
class Heap {
 public:
  static constexpr size_t kLargestSmall = kMiB;  // PyTorch's statistics split here

  // Without a medium arena, the large one serves both.
  Heap(std::unique_ptr<Arena> small, std::unique_ptr<Arena> medium, std::unique_ptr<Arena> large)
      : small_(std::move(small)), medium_(std::move(medium)), large_(std::move(large)) {
    if (medium_ != nullptr) largest_medium_ = large_->grain().chunk / 2;
    arenas_ = {large_.get(), medium_.get(), small_.get()};
    std::erase(arenas_, nullptr);
  }

  const std::vector<Arena*>& arenas() const { return arenas_; }  // largest band first
  Arena& arena_for(size_t size) const {
    return size <= kLargestSmall ? *small_ : size <= largest_medium_ ? *medium_ : *large_;
  }
  size_t large_chunk() const { return large_->grain().chunk; }

  // A hit, or null.
  Block* take(StreamId stream, size_t size) const {
    Arena& own = arena_for(size);
    if (Block* hole = Layout::best_fit(own.lane(stream), size)) return own.take(hole, size);
    if (size <= kLargestSmall || medium_ == nullptr) return nullptr;
    // Sizes that vary cross between medium and large, and chunks would follow them to and fro. So each uses
    // the other's holes. But the chunk that large blocks are growing into is theirs, or the two would mix.
    const bool is_medium = &own == medium_.get();
    Arena& other = is_medium ? *large_ : *medium_;
    Block* hole = Layout::best_fit(other.lane(stream), size);
    if (hole == nullptr || (is_medium && hole->size < large_chunk() && Layout::is_tail(*hole)))
      return nullptr;
    return other.take(hole, size);
  }

  size_t reserved() const {
    size_t bytes = 0;
    for (const Arena* arena : arenas_) bytes += arena->reserved();
    return bytes;
  }
  // Visits each arena with its idle memory, up to `wanted` in all, and returns how much that was.
  template <class Visit>
  size_t for_idle(size_t wanted, Search search, const Visit& visit) const {
    search.effort = Effort::kEveryHole;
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
  std::unique_ptr<Arena> small_;
  std::unique_ptr<Arena> medium_;
  std::unique_ptr<Arena> large_;
  size_t largest_medium_ = 0;
  std::vector<Arena*> arenas_;
};

}  // namespace lowtide
