// One device's allocator: the lock, the table of live blocks, and the way to the heaps.
#pragma once

#include "accounting/listener.h"
#include "heaps/restore.h"
#include "heaps/spill.h"
#include "paging/pager.h"

namespace lowtide {

// Why an allocation failed, with the figures of that moment.
struct Refusal {
  Reason reason = Reason::kCardFull;
  size_t requested = 0;
  CardUsage card;
  Obstacle to_spilling = Obstacle::kOff;
};

struct Allocation {
  Address address = Address::kNull;
  std::optional<Refusal> refusal;  // if there is no address
};

// Thread-safe. It makes no driver call until the first allocation, and never waits for the card with its lock
// held.
class Device {
 public:
  Device(driver::Gpu& gpu, const Options& options, const Tuning& tuning = {},
         const Surroundings& surroundings = {})
      : gpu_(gpu), memory_(gpu, options, tuning) {
    memory_.surroundings = surroundings;
  }
  // Gives everything back, live blocks included.
  ~Device();

  driver::Gpu& gpu() const { return gpu_; }

  // Serves the request from pooled memory, or returns null.
  Address allocate_pooled(const Request& request);
  // What the caller knows when the card cannot serve a request. But for `step_has_spilled`, they are called
  // with no lock held.
  struct Resorts {
    std::function<bool(const Refusal&)> free_garbage;  // whether it freed anything
    std::function<bool()> step_has_spilled;
    std::function<bool()> is_a_search;
    std::function<void()> on_spill;
  };
  // A driver failure throws, with every live block and count intact.
  Allocation allocate(const Request& request, const Resorts& resorts = {});
  // These return false, and change nothing, unless the address is a live block of this device.
  bool free(Address address) noexcept;
  bool record_stream(Address address, driver::Gpu& gpu, StreamHandle stream);

  // Gives idle memory to the driver, and forgets the live peak. Given a pool, it gives only that pool's.
  void trim(PoolId only = {});
  // Call it Watermark::kTicks times in each period of release_after.
  void release_unneeded();
  void release_spilled_if_idle();

  // Whether the work that had been queued by then has ended. It is never true during a capture.
  enum class Patience : uint8_t { kNone, kDeadline, kEndless };
  Epoch now() const { return locked()->fences.now(); }
  bool has_finished(Epoch then, Patience patience);

  // Each use of a pool, and each scope, is paired with a release. The first use makes the pool.
  void use_pool(PoolId id, const std::shared_ptr<SegmentSource>& source = {}) {
    locked()->pools.use_mem_pool(id, source);
  }
  void release_pool(PoolId id) { locked()->release_pool(id); }
  // `capturing` is the stream that is about to capture, if the scope is a graph's.
  void begin_pool_scope(PoolId id, Pools::Filter filter, std::optional<StreamHandle> capturing = {});
  // `current` is the caller's stream, which may be in a capture that goes on after the scope.
  void end_pool_scope(PoolId id, StreamHandle current = nullptr) { locked()->end_scope(id, current); }
  void mark_capture(bool begins) { locked()->captures.mark(begins); }
  bool has_open_capture() const { return locked()->captures.any_open(); }
  void set_pool_lends(PoolId id, bool lends) { locked()->pools.set_lends(id, lends); }
  void forbid_splitting(PoolId id) { locked()->pools.at(id)->splits = false; }
  bool has_graphs() const { return !locked()->pools.anchored().empty(); }
  int pool_uses(PoolId id) const { return locked()->pools.at(id)->uses; }

  Checkpoint checkpoint(PoolId id) { return checkpoint_of(*locked()->pools.at(id)); }
  // Frees the pool's live blocks, whose addresses it returns, and makes the checkpoint's live again.
  std::vector<Address> restore(const Checkpoint& checkpoint, const void* context = nullptr);
  // These two rebuild an earlier process's layout. They throw if the addresses are taken.
  Allocation allocate_at(Address address, const Request& request);
  void restore_region(PoolId id, Scale scale, Span region, const std::vector<Span>& mapped,
                      StreamHandle stream);

  // Lets kernels on another device reach this one's memory, present and future.
  void open_to(int peer) { locked()->open_to(peer); }
  // A second limit beside the option's; the lower one holds.
  void set_fraction(double fraction) { locked()->fraction = fraction; }
  void adapt_to(const Surroundings& surroundings) { locked()->surroundings = surroundings; }
  void set_tracer(Tracer* tracer) { locked()->meter.tracer = tracer; }
  void reset_peaks();
  void reset_totals() { locked()->meter.reset_totals(); }

  bool has_been_used() const { return locked()->ordinary.has_value(); }
  size_t card_size() const { return locked()->card_size; }
  size_t mapped_bytes() const { return lowtide::mapped_bytes(*locked()); }
  double fraction() const { return locked()->fraction; }
  size_t watermark() const { return locked()->watermark.level(); }
  DeviceStatistics statistics() const { return locked()->meter.statistics; }
  std::vector<Decision> decisions() const { return locked()->decisions.all(); }
  Meter full_statistics() { return count_in_full(*locked()); }
  CardUsage usage() const { return usage_of(*locked()); }
  size_t largest_available() const { return lowtide::largest_available(*locked()); }
  std::optional<Backing> backing_of(Address address) const;
  // `also` runs with the lock still held.
  std::vector<SegmentView> segments(const std::function<void()>& also = {}) const;
  // Calls `use` with the lock held, unless the memory is no longer what `serial` named.
  bool with_chunks(Span span, uint64_t serial,
                   const std::function<void(const std::vector<ChunkView>&)>& use) const;
  // For other processes to take: one for each chunk of a live block of mapped memory.
  std::vector<int> descriptors_behind(Address block);

  // Set it before the first allocation. Its calls come under mutex(), which ticket_of() needs too.
  void set_listener(Listener& listener) { listener_ = &listener; }
  Mutex& mutex() const { return mutex_; }
  std::optional<uint32_t> ticket_of(Address address) const LOWTIDE_UNCHECKED {
    const Block* block = blocks_.find(address);
    return block != nullptr ? std::optional(block->ticket) : std::nullopt;
  }

  // With the option `spill`, call it before the first allocation. Without a pager, requests can only spill.
  void page_for(Program& program) LOWTIDE_UNCHECKED {
    pager_ = std::make_unique<Pager>(mutex_, memory_, blocks_, listener_, program);
  }
  Pager* pager() const { return pager_.get(); }

  void check_invariants() const;

 private:
  // Holds the lock until the end of the expression.
  template <class T>
  struct Locked {
    Lock lock;
    T* memory;

    T* operator->() const { return memory; }
    T& operator*() const { return *memory; }
  };
  Locked<Memory> locked() LOWTIDE_UNCHECKED { return {Lock(mutex_), &memory_}; }
  Locked<const Memory> locked() const LOWTIDE_UNCHECKED { return {Lock(mutex_), &memory_}; }

  Address admit(Block* block, const Request& request) noexcept LOWTIDE_REQUIRES(mutex_);
  void retire(Block* block) noexcept LOWTIDE_REQUIRES(mutex_);
  Address try_spilling(const Request& request, bool is_a_search, Refusal& refusal) LOWTIDE_REQUIRES(mutex_);
  Refusal refusal_of(Reason reason, const Request& request) const LOWTIDE_REQUIRES(mutex_);
  Allocation refuse(const Refusal& refusal) LOWTIDE_REQUIRES(mutex_);

  driver::Gpu& gpu_;
  mutable Mutex mutex_;
  Memory memory_ LOWTIDE_GUARDED_BY(mutex_);
  BlockTable blocks_ LOWTIDE_GUARDED_BY(mutex_);
  Listener* listener_ = nullptr;
  std::unique_ptr<Pager> pager_;
};

}  // namespace lowtide
