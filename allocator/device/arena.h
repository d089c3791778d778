// A layout together with the memory behind it.
#pragma once

#include <optional>
#include <vector>

#include "accounting/statistics.h"
#include "accounting/trace.h"
#include "placement/search.h"

namespace lowtide {

class Arena;

// Told of every change to the memory that an arena holds.
class BackingObserver {
 public:
  virtual void on_backed(const Arena& arena, Span span, StreamId stream) noexcept = 0;
  virtual void on_unbacked(const Arena& arena, Span span, StreamId stream) noexcept = 0;

 protected:
  ~BackingObserver() = default;
};

// What a miss may use.
struct Means {
  Epoch safe = Epoch::kNeverUsed;
  size_t allowance = 0;    // bytes that it may create before it turns to moving
  size_t least_donor = 0;  // smaller holes keep their chunks
  bool thorough = false;   // look at every hole, however small
};

// How a miss would be served. It holds only until the arena next changes.
struct Plan {
  std::optional<Place> site;  // unset: at the start of a new region
  std::vector<Place> donors;  // idle chunks to move there
  size_t moved_bytes = 0;
  size_t moved_chunks = 0;
  size_t created_bytes = 0;
  size_t long_chunk = 0;  // if set, the donors are released, and all is new chunks of up to this length
  bool during_capture = false;
};

// Hits go straight to the Layout; only misses are virtual. Those that reach the driver need a ContextScope.
class Arena : public Layout {
 public:
  struct Role {
    BlockStore& store;
    BackingObserver& observer;
    Scale scale;
    PoolId pool = {};
  };

  explicit Arena(const Role& role)
      : Layout(role.store),
        scale_(role.scale),
        is_private_(role.pool != PoolId{}),
        pool_(role.pool),
        observer_(role.observer) {}
  virtual ~Arena() = default;

  Scale scale() const { return scale_; }
  PoolId pool() const { return pool_; }
  // A private pool's streams do not share regions, so that one graph's growth leaves another's layout alone.
  bool is_private() const { return is_private_; }

  // Zero where the memory is plain segments.
  virtual size_t chunk_size() const = 0;
  bool is_expandable() const { return chunk_size() != 0; }

  virtual Plan plan(const Lane& lane, size_t size, const Means& means) const = 0;
  // Returns the live block, or null if the driver has no memory for it. Whether it returns or throws, no live
  // block is touched and the layout matches what is mapped.
  virtual Block* carry_out(const Plan& plan, Lane& lane, size_t size) = 0;

  // Memory that could go back to the driver, of what was freed by `safe`: enough to cover `wanted`, or all.
  virtual std::vector<Place> releasable(Epoch safe, size_t wanted = kUnlimited) const = 0;
  virtual void release(const std::vector<Place>& places) = 0;

  virtual void open_to(int peer) = 0;
  virtual size_t reserved_bytes() const = 0;
  // Not even memory that the driver refused to take back, which a later release() will offer again.
  virtual bool holds_nothing() const = 0;

  // Rises with each chunk mapped and each segment made, so it differs once the span has other memory behind
  // it.
  virtual uint64_t serial_of(Span backed) const = 0;

 protected:
  BackingObserver& observer() const { return observer_; }

 private:
  const Scale scale_;
  const bool is_private_;
  const PoolId pool_;
  BackingObserver& observer_;
};

inline Arena& arena_of(const Block& block) { return static_cast<Arena&>(block.lane->layout); }

}  // namespace lowtide
