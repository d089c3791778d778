// Where blocks lie: splitting and merging within regions of addresses. It knows offsets only.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>

#include "base/address_map.h"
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

struct Region {
  Span span;
  Block* first;
  StreamId first_user;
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

  // A hit: the best fit among the lane's free blocks, or null. A hole that ends at a vacancy counts as if it
  // took that in, since it can grow in place. So the tail of a region is used last.
  static Block* best_fit(const Lane& lane, size_t size) {
    Block* block = lane.free.best_fit(size);
    while (block != nullptr && is_vacant(block->next)) {
      Block* other = lane.free.after(block);
      if (other == nullptr || reach(*other) >= reach(*block)) break;
      block = other;
    }
    return block;
  }

  // The lane's hole that holds the whole span, or null.
  static Block* hole_over(const Lane& lane, Span span) {
    Block* hole = lane.free.best_fit(span.size);
    while (hole != nullptr && common(hole->span(), span) != span) hole = lane.free.after(hole);
    return hole;
  }

  static bool is_tail(const Block& hole) { return is_vacant(hole.next) && hole.next->next == nullptr; }

  // Makes the start of a hole a live block.
  Block* take(Block* hole, size_t size) {
    store_.reserve(1);
    Lane& lane = *hole->lane;
    lane.free.erase(hole);
    if (hole->size > size) lane.free.insert(split(hole, size));
    hand_out(hole, lane);
    return hole;
  }

  // Pools a live or deferred block, merged with the free neighbours of its lane.
  void give_back(Block* block, Epoch freed_in) noexcept {
    --block->lane->blocks_out;
    block->state = BlockState::kFree;
    mark_freed(block, freed_in);
    block->lane->free.insert(merged(block));
  }

  void mark_freed(Block* hole, Epoch freed_in) noexcept {
    hole->freed_in = freed_in;
    if (free_times_) [[unlikely]] {
      note_free_time(*hole);
    }
  }
  // A hole knows only the newest free that went into it, so a busy stream's holes are always new, though most
  // of their memory may have been idle for long. After this call the time of each part is kept too.
  void keep_free_times(Epoch now) {
    if (!free_times_) free_times_.emplace(now);
  }
  void drop_free_times() { free_times_.reset(); }
  // Visits part of a hole piece by piece, each with the epoch in which it was freed.
  template <class Visit>
  void for_each_free_time(const Block& hole, Span part, const Visit& visit) const {
    if (!free_times_) return visit(part, hole.freed_in);
    free_times_->for_each(
        part, [&](Span piece, Epoch freed_in) { visit(piece, std::min(freed_in, hole.freed_in)); });
  }

  // Adds vacant addresses, and returns them as one block. Blocks of different regions never merge.
  Block* add_region(Span span, StreamId first_user = StreamId::kDefault);
  const Region& region_of(Address address) const { return std::prev(regions_.upper_bound(address))->second; }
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

  void drop_unused_lanes();
  const std::unordered_map<StreamId, Lane>& lanes() const { return lanes_; }
  const SizeTree& vacancies() const { return vacancies_; }

  template <class Visit>
  void for_each_block(const Visit& visit) const {
    for (const auto& [begin, region] : regions_) {
      for (Block* block = region.first; block != nullptr; block = block->next) visit(block);
    }
  }

  // The start of a region of this size or more that has no block in use.
  std::optional<Address> unused_region(size_t size) const;
  size_t region_count() const { return regions_.size(); }

  // Both walk the address's region, so they are for rare requests.
  Block* block_at(Address address) const;
  bool backs(Span span) const;

  void check_invariants() const;

 private:
  static size_t reach(const Block& hole) { return hole.size + (is_vacant(hole.next) ? hole.next->size : 0); }
  static bool can_merge(const Block& block, const Block* neighbour) {
    return neighbour != nullptr && neighbour->state == block.state && neighbour->lane == block.lane;
  }
  static void hand_out(Block* block, Lane& lane) noexcept {
    block->state = BlockState::kLive;
    block->lane = &lane;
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
    rest->requested = 0;
    rest->region_order = block->region_order;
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
  void note_free_time(const Block& hole) noexcept;
  Lane& find_or_add_lane(StreamId stream);

  BlockStore& store_;
  Lane* recent_lane_ = nullptr;
  std::unordered_map<StreamId, Lane> lanes_;
  SizeTree vacancies_;
  std::map<Address, Region> regions_;
  std::optional<AddressMap<Epoch>> free_times_;
  uint32_t regions_added_ = 0;
};

}  // namespace lowtide
