// One device's allocator. It only puts the other layers together, a file for each of its jobs:
//   device.cpp          allocating and freeing
//   miss.cpp            the steps from a miss to out-of-memory
//   device_release.cpp  giving idle memory back
//   device_pools.cpp    private pools, their checkpoints, and blocks at chosen addresses
//   device_views.cpp    what it shows of itself
#pragma once

#include <mutex>

#include "accounting/ledger.h"
#include "backing/probe.h"
#include "device/pool.h"
#include "device/views.h"
#include "placement/block_table.h"
#include "policy/options.h"
#include "policy/trim_habit.h"
#include "policy/watermark.h"
#include "streams/deferred_frees.h"
#include "streams/fences.h"

namespace lowtide {

struct Request {
  size_t bytes = 0;  // more than zero
  StreamHandle stream = nullptr;
  Label label = {};
};

// Thread-safe. It makes no driver call until the first allocation.
class Device final : private BackingObserver {
 public:
  // With no clock it keeps no ledger.
  Device(driver::Gpu& gpu, const Options& options, const Tuning& tuning = {}, const Clock* clock = nullptr);
  // Gives everything back, live blocks included.
  ~Device();

  driver::Gpu& gpu() const { return gpu_; }

  // Serves the request from pooled memory, or returns null.
  Address allocate_pooled(const Request& request);
  // Returns null when out of memory. A driver failure throws, with every live block and count intact.
  Address allocate(const Request& request);
  // These return false, and change nothing, unless the address is a live block of this device.
  bool free(Address address) noexcept;
  bool record_stream(Address address, driver::Gpu& gpu, StreamHandle stream);

  // Lets kernels on another device reach this one's memory, present and future.
  void open_to(int peer);
  // A second limit beside the option's; the lower one holds.
  void set_fraction(double fraction);
  void set_tracer(Tracer* tracer);

  // Gives idle memory to the driver, waiting for the device if there is any, and resets the watermark. Given
  // a pool, it gives only that pool's. During a capture it does nothing.
  void trim(PoolId only = {});
  // Call it Watermark::kTicks times in each period. It gives back what nothing has needed for a whole one,
  // and never waits.
  void release_unneeded();

  // Each use of a pool, and each scope, is paired with a release. The first use makes the pool.
  void use_pool(PoolId id, std::shared_ptr<SegmentSource> source = nullptr);
  void release_pool(PoolId id);
  void begin_pool_scope(PoolId id, Pools::Filter filter, bool is_capture);
  // `current` is the caller's stream, which may be in a capture that goes on after the scope.
  void end_pool_scope(PoolId id, StreamHandle current = nullptr);
  void mark_capture(bool begins);
  void set_pool_lends(PoolId id, bool lends);
  void forbid_splitting(PoolId id);
  int pool_uses(PoolId id) const;

  Checkpoint checkpoint(PoolId id) const;
  // Frees the pool's live blocks, whose addresses it returns, and makes the checkpoint's live again.
  std::vector<Address> restore(const Checkpoint& checkpoint, Label label);
  // These two rebuild an earlier process's layout. They throw if the addresses are taken.
  Address allocate_at(Address address, const Request& request);
  void restore_region(PoolId id, Scale scale, Span region, const std::vector<Span>& mapped,
                      StreamHandle stream);

  bool has_been_used() const;
  double fraction() const;
  size_t limit() const;
  size_t watermark() const;
  // About the largest request that would succeed now.
  size_t largest_available();
  Division division();
  std::optional<Backing> backing_of(Address address) const;
  // Visits the chunks with the lock held, unless the memory is no longer what `serial` named.
  bool with_chunks(Span memory, uint64_t serial, const std::function<void(Span, driver::Chunk)>& visit);
  // In address order. `also` runs with the lock still held.
  std::vector<SegmentView> segments(const std::function<void()>& also = {}) const;

  DeviceStatistics statistics() const;
  // Brings the costly counters up to date too: those of split segments, and of each pool.
  FullStatistics full_statistics();
  void reset_peaks();
  void reset_totals();

  // Calls `use` with the lock held.
  template <class Use>
  auto with_ledger(const Use& use) {
    const Lock lock(mutex_);
    return use(ledger_, blocks_);
  }

  void check_invariants() const;

 private:
  using Lock = std::unique_lock<std::mutex>;
  class Miss;

  size_t scale_index(size_t size) const { return size <= tuning_.largest_small ? 0 : 1; }
  size_t reserved_bytes() const { return statistics_.all.reserved_bytes.current(); }
  size_t ordinary_reserved_bytes() const {
    return arenas_[0]->reserved_bytes() + arenas_[1]->reserved_bytes();
  }
  bool has_trim_habit() const {
    return trim_habit_.holds_at(watermark_.clock()) && !options_.headroom && arenas_[1]->is_expandable();
  }
  size_t level(size_t request) const {
    return std::max(watermark_.level(request), has_trim_habit() ? trim_habit_.recent_peak() : 0);
  }
  bool moves_chunks() const { return options_.mode == Mode::kMoving && arenas_[0]->is_expandable(); }
  size_t limit_locked() const;
  std::vector<Arena*> all_arenas() const;

  Block* take_pooled(const Request& request);
  Block* take_from(Pool& pool, StreamId stream, size_t size);
  Address admit(Block* block, const Request& request) noexcept;
  void retire(Block* block) noexcept;
  void pool(Block* block, Epoch freed_in) noexcept;
  void defer(Block* block) noexcept;
  void collect_deferred();
  void pool_finished() noexcept;
  void synchronize();

  bool open_arenas();
  void open_arenas(Pool& pool);
  std::unique_ptr<Arena> make_arena(Scale scale, const Pool* pool);
  void release_unused_pools(Lock& lock, PoolId only, bool with_borrowed = true);

  void trace(TraceEvent::Action action, const Block& block) const noexcept;
  void on_backed(const Arena& arena, Span span, StreamId stream) noexcept override;
  void on_unbacked(const Arena& arena, Span span, StreamId stream) noexcept override;

  driver::Gpu& gpu_;
  const Options options_;
  const Tuning tuning_;

  mutable std::mutex mutex_;
  size_t card_size_ = 0;  // known once the arenas are open
  Tracer* tracer_ = nullptr;
  BlockStore store_;
  Arenas arenas_;  // null until the first allocation
  Pools pools_;
  BlockTable blocks_;  // live and deferred
  Watermark watermark_;
  DeviceStatistics statistics_;
  Ledger ledger_;
  Fences fences_;
  DeferredFrees deferred_;

  Probe probe_;
  SlowCounters slow_counters_;
  double fraction_ = 1;
  std::vector<int> peers_;
  TrimHabit trim_habit_{tuning_};
};

}  // namespace lowtide
