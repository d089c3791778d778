#pragma once

#include "arenas/arena.h"

namespace lowtide {

// Plain segments, each a region of its own: for where virtual memory is refused or unwanted, and for memory
// that other libraries take handles of. Nothing moves, and a segment is given up only when all of it is idle.
class FixedArena final : public Arena {
 public:
  // With no source, segments come from the driver.
  FixedArena(Shared& shared, const Category& category, std::shared_ptr<SegmentSource> source)
      : Arena(shared, category, {}), source_(std::move(source)) {}
  ~FixedArena() override;

  // A hit, or null.
  Block* take_hole(StreamId stream, size_t size, bool splits) {
    Block* hole = reserved() != 0 ? best_fit(lane(stream), size) : nullptr;
    if (hole == nullptr) return nullptr;
    if (hole->size < settings().oversize) return take(hole, splits ? size : hole->size);
    const bool fills_it = size >= settings().oversize && hole->size < size + settings().oversize_slack;
    return fills_it ? take(hole, hole->size) : nullptr;
  }

  Site new_site(size_t size, bool is_tight) const override;
  Block* build(Mutex& mutex, const Site& site, StreamHandle handle, bool during_capture) override
      LOWTIDE_REQUIRES(mutex);
  void give_up(const std::vector<Idle>& idle) override;
  uint64_t serial_of(Span backed) const override { return serials_.at(region_of(backed.begin).span.begin); }

 private:
  // A new segment, or null.
  Address obtain(Mutex& mutex, size_t size, StreamHandle stream) LOWTIDE_REQUIRES(mutex);

  const std::shared_ptr<SegmentSource> source_;
  std::map<Address, uint64_t> serials_;  // by segment
};

}  // namespace lowtide
