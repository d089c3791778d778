#pragma once

#include "heaps/memory.h"

namespace lowtide {

// One allocation that pooled memory could not serve. Each step is dearer than the last:
//  1. Take what has become safe: deferred blocks, and other streams' holes.
//  2. Choose a site, and create chunks up to the watermark. For the rest, buy headroom if the debt allows it.
//     Otherwise reclaim idle chunks, after waiting for a fence if only recently freed memory would do.
//  3. If the driver or the limit refuses, do the same again and reclaim all that the request needs.
//  4. Block until the device is idle, release everything idle, and try once more. Margins go last.
//  5. If the card has no more chunks, ask for a plain segment, as PyTorch would have.
// A capture allows only creating, and a private pool is outside the watermark. Needs a ContextScope.
class Miss {
 public:
  // With `leaves_reserve`, the card counts as full while it still has room to load kernels.
  Miss(Memory& memory, const Request& request, bool leaves_reserve);

  // Null when out of memory, and reason() then says why.
  Block* serve(Mutex& mutex) LOWTIDE_REQUIRES(mutex);
  Reason reason() const { return pressure_; }

 private:
  // It holds only while the lock does.
  struct Plan {
    Site site;
    size_t excess = 0;  // of what the site needs, the part that may not simply be created
    std::vector<std::pair<Arena*, std::vector<Idle>>> reclaims;
    size_t reclaimed = 0;

    size_t unmet() const { return minus_or_zero(excess, reclaimed); }
  };

  // Another thread may begin a capture whenever the lock is released, so this is asked again each time.
  bool is_capturing() const { return stream_is_capturing_ || memory_.captures.any_open(); }
  bool was_refused() const { return pressure_ != Reason::kWatermark; }
  Heap& heap() const { return memory_.heap_of(pool_.get()); }
  Arena& arena() const { return heap().arena_for(size_, is_plain_); }
  void note(Action action, Reason reason, size_t bytes) {
    memory_.decisions.note(action, reason, bytes, size_);
  }

  void weigh_pool();
  Block* escalate(Mutex& mutex) LOWTIDE_REQUIRES(mutex);
  Block* attempt(Mutex& mutex, Effort effort) LOWTIDE_REQUIRES(mutex);
  Block* take_what_is_safe();
  Block* take_from_lenders();
  Plan make_plan(Epoch safe) const;
  size_t allowance(size_t needed) const;
  size_t room_for_headroom() const;
  size_t gain_from_waiting(const Plan& plan) const;
  size_t deferred_that_may_serve() const;
  bool is_hopeless();
  bool may_be_created(size_t bytes) const;
  void wait(Mutex& mutex, Epoch fence, size_t gain) LOWTIDE_REQUIRES(mutex);
  Block* buy(Mutex& mutex, const Plan& plan, size_t bytes) LOWTIDE_REQUIRES(mutex);
  Block* carry_out(Mutex& mutex, const Plan& plan) LOWTIDE_REQUIRES(mutex);

  Memory& memory_;
  const size_t size_;
  const StreamHandle handle_;
  const StreamId stream_;
  const bool stream_is_capturing_;
  const std::shared_ptr<Pool> pool_;  // null for ordinary memory
  const bool leaves_reserve_;
  bool is_plain_ = false;
  Effort effort_ = Effort::kUsual;
  Reason pressure_ = Reason::kWatermark;  // or who last refused
};

}  // namespace lowtide
