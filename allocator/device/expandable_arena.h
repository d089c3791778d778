#pragma once

#include "backing/chunk_map.h"
#include "device/arena.h"

namespace lowtide {

// A large range of addresses, shared by all streams and backed on demand. A tensor can never change address,
// so holes cannot be compacted; but a hole's idle chunks can be mapped where a request needs them, which is
// defragmentation with no copy.
class ExpandableArena final : public Arena {
 public:
  struct Shape {
    driver::ChunkKind kind;
    size_t chunk_size = 0;
    size_t region_size = 0;  // addresses to reserve at a time
    bool moves = true;
  };

  ExpandableArena(const Role& role, const Shape& shape)
      : Arena(role), shape_(shape), chunks_(shape.kind, shape.chunk_size) {}

  size_t chunk_size() const override { return shape_.chunk_size; }
  Plan plan(const Lane& lane, size_t size, const Means& means) const override;
  Block* carry_out(const Plan& plan, Lane& lane, size_t size) override;
  std::vector<Place> releasable(Epoch safe, size_t wanted) const override;
  void release(const std::vector<Place>& places) override;
  void open_to(int peer) override { chunks_.open_to(peer); }
  size_t reserved_bytes() const override { return chunks_.mapped_bytes(); }
  bool holds_nothing() const override { return chunks_.empty(); }
  uint64_t serial_of(Span backed) const override { return chunks_.serial_of(backed); }

  const ChunkMap& chunks() const { return chunks_; }
  // Reserves exactly this region, and maps the spans as free memory. False if that cannot be done.
  bool restore_region(Span region, const std::vector<Span>& mapped, Lane& lane);

 private:
  std::vector<Place> highest_idle(size_t wanted, size_t least_hole, const Search& search, Span except) const;
  std::optional<Place> start_region(size_t size, StreamId stream);
  void unmap(const std::vector<Place>& places);
  bool map_vacancies(const Place& site, Lane& lane, size_t long_chunk = 0);

  const Shape shape_;
  ChunkMap chunks_;
};

// Of an arena that is expandable.
inline const ChunkMap& chunks_of(const Arena& arena) {
  return static_cast<const ExpandableArena&>(arena).chunks();
}

}  // namespace lowtide
