// Where blocks lie: splitting and merging within regions of addresses. It knows offsets only.
#pragma once

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "placement/block_store.h"
#include "placement/size_classes.h"

namespace lowtide {

class Layout;

// One stream's share of a layout. A freed block returns at once to the lane it was allocated in, because
// whatever that stream does next is ordered after the block's last use.
struct Lane {
  Lane(Layout& layout, StreamId stream) : layout(layout), stream(stream) {}

  Layout& layout;
  const StreamId stream;
  size_t blocks_out = 0;  // live or deferred
  SizeClasses free;
};

class Layout {
 public:
  explicit Layout(BlockStore& store) : store_(store) {}
  ~Layout();
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;

  // Valid until drop_unused_lanes().
  Lane& lane(StreamId stream) {
    if (recent_lane_ == nullptr || recent_lane_->stream != stream) [[unlikely]] {
      recent_lane_ = &find_or_add_lane(stream);
    }
    return *recent_lane_;
  }

  // A hit: the best fit among the lane's free blocks, or null. The free tail of a region is used last, since
  // it alone can grow in place: a small block put there strands it, and the next large one must move chunks.
  Block* take(Lane& lane, size_t size) {
    Block* block = lane.free.best_fit(size);
    if (block == nullptr) return nullptr;
    if (is_tail(*block)) {
      if (Block* other = lane.free.after(block)) block = other;
    }
    store_.reserve(1);
    lane.free.erase(block);
    if (block->size > size) {
      if (size >= kTwoEndedFrom && serial_of(block->next) < serial_of(block->previous)) {
        Block* rest = std::exchange(block, split(block, block->size - size));
        lane.free.insert(rest);
      } else {
        lane.free.insert(split(block, size));
      }
    }
    hand_out(block, lane);
    return block;
  }

  // Pools a live or deferred block, merged with the free neighbours of its lane.
  void give_back(Block* block, Epoch freed_in) noexcept {
    --block->lane->blocks_out;
    block->state = BlockState::kFree;
    block->freed_in = freed_in;
    block->lane->free.insert(merged(block));
  }

  // Adds vacant addresses, and returns them as one block. Blocks of different regions never merge.
  Block* add_region(Span span, StreamId first_user = StreamId::kDefault);
  // Of the region that an address is in.
  Span region_of(Address address) const { return std::prev(extents_.upper_bound(address))->second.span; }
  StreamId first_user_of(Address address) const {
    return std::prev(extents_.upper_bound(address))->second.first_user;
  }
  // The region must be one vacant block.
  void remove_region(Address begin);

  // The changes of a miss. `near` is any block at or before the span in its region, from which they
  // walk to it. Each returns the block that then holds the span's start.
  Block* fill(Block* near, Span vacant, Lane& lane);  // to free, and safe for anyone
  Block* vacate(Block* near, Span free);              // to vacant
  Block* carve(Block* near, Span free, Lane& lane);   // to one live block, whichever lanes had it

  Block* hand_over(Block* near, Span free, Lane& lane);  // to another lane, no safer than it was

  // After this, one such change cannot fail. Call it before a driver call that the change must mirror.
  void prepare_change() { store_.reserve(2); }

  // Gives the lane all other lanes' holes of at least this size that were freed by `safe`.
  void adopt(Lane& lane, Epoch safe, size_t at_least) noexcept;
  // The same for holes under this size, of lanes with no block out. Such a stream may have been destroyed,
  // and its slivers, which no search starts from, would pile up for good.
  void adopt_slivers(Lane& lane, Epoch safe, size_t under) noexcept;

  void drop_unused_lanes();

  template <class Visit>
  void for_each_vacancy(const Visit& visit) const {
    for (Block* block = vacancies_.at_least(0); block != nullptr; block = SizeTree::after(block))
      visit(block);
  }

  template <class Visit>
  void for_each_free(size_t at_least, const Visit& visit) const {
    for (const auto& [stream, lane] : lanes_) {
      for (Block* block = lane.free.best_fit(at_least); block != nullptr; block = lane.free.after(block)) {
        visit(block);
      }
    }
  }

  template <class Visit>
  void for_each_block(const Visit& visit) const {
    for (const auto& [begin, first] : regions_) {
      for (Block* block = first; block != nullptr; block = block->next) visit(block);
    }
  }

  // Both walk the address's region, so they are for rare requests.
  Block* block_at(Address address) const;
  bool backs(Span span) const;

  // Each region's first block, in address order.
  const std::map<Address, Block*>& regions() const { return regions_; }

  void check_invariants() const;

 private:
  struct Extent {
    Span span;
    StreamId first_user;
  };

  // A block of this size goes at the end of its hole that has the older neighbour. The younger one is often
  // the input that it replaces, and when that is freed it joins the rest of the hole instead of being walled
  // in. For smaller blocks this was measured to lose: they pack best from one end.
  static constexpr size_t kTwoEndedFrom = 64 * kMiB;

  static bool is_tail(const Block& block) {
    return block.next != nullptr && block.next->next == nullptr && block.next->state == BlockState::kVacant;
  }
  static bool can_merge(const Block& block, const Block* neighbour) {
    return neighbour != nullptr && neighbour->state == block.state && neighbour->lane == block.lane;
  }
  static uint64_t serial_of(const Block* block) {
    return block != nullptr && block->state == BlockState::kLive ? block->serial : 0;
  }
  void hand_out(Block* block, Lane& lane) noexcept {
    block->state = BlockState::kLive;
    block->lane = &lane;
    block->serial = ++last_serial_;
    ++lane.blocks_out;
  }

  // Cuts an unpooled block after `size` bytes, and returns the rest. The lower part keeps the record, here
  // and in absorb_next(), so a region's first block never changes.
  Block* split(Block* block, size_t size) noexcept {
    Block* rest = store_.make();
    rest->address = block->address + size;
    rest->size = block->size - size;
    rest->previous = block;
    rest->next = block->next;
    rest->lane = block->lane;
    rest->freed_in = block->freed_in;
    rest->state = block->state;
    if (rest->next != nullptr) rest->next->previous = rest;
    block->next = rest;
    block->size = size;
    return rest;
  }

  void absorb_next(Block* block) noexcept {
    Block* absorbed = block->next;
    block->size += absorbed->size;
    block->freed_in = std::max(block->freed_in, absorbed->freed_in);
    block->next = absorbed->next;
    if (block->next != nullptr) block->next->previous = block;
    store_.recycle(absorbed);
  }

  // Joins an unpooled block with its like neighbours. The result is unpooled.
  Block* merged(Block* block) noexcept {
    if (can_merge(*block, block->next)) {
      unpool(block->next);
      absorb_next(block);
    }
    if (can_merge(*block, block->previous)) {
      block = block->previous;
      unpool(block);
      absorb_next(block);
    }
    return block;
  }

  void pool(Block* block) noexcept {
    block->lane != nullptr ? block->lane->free.insert(block) : vacancies_.insert(block);
  }
  void unpool(Block* block) noexcept {
    block->lane != nullptr ? block->lane->free.erase(block) : vacancies_.erase(block);
  }

  Block* isolate(Block* near, Span span, BlockState expected);
  Block* relabel(Block* block, BlockState state, Lane* lane) noexcept;
  void transfer(Lane& from, Lane& to, Epoch safe, size_t at_least, size_t under) noexcept;
  Lane& find_or_add_lane(StreamId stream);

  BlockStore& store_;
  Lane* recent_lane_ = nullptr;
  uint64_t last_serial_ = 0;
  std::unordered_map<StreamId, Lane> lanes_;
  SizeTree vacancies_;
  std::map<Address, Block*> regions_;
  std::map<Address, Extent> extents_;
};

}  // namespace lowtide
