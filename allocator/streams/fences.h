// When freed memory is safe for another stream, or to unmap.
//
// The allocator cannot know who still reads a freed block. A correct program may read it on a second stream
// with no record_stream, and join the streams only before the first one next allocates. So no event on the
// block's own stream proves anything: only a fence over the whole context, taken after the free, does.
#pragma once

#include <deque>
#include <future>
#include <optional>
#include <set>

#include "base/units.h"
#include "streams/captures.h"
#include "streams/event_pool.h"

namespace lowtide {

// Every call that reaches the driver needs a ContextScope.
class Fences {
 public:
  using Seconds = std::chrono::duration<double>;

  Fences(driver::Gpu& gpu, Captures& captures, Seconds first_deadline)
      : gpu_(gpu), captures_(captures), first_deadline_(first_deadline) {}
  ~Fences();

  // The epoch of a block freed now.
  Epoch now() const { return now_; }
  // Memory freed in this epoch or before is no longer used by any work.
  Epoch safe() const { return safe_; }

  bool in_flight() const { return !in_flight_.empty(); }
  // Then another library captures streams that cannot be seen, and may do so again.
  bool has_broken_a_capture() const { return has_broken_a_capture_; }

  // Ends the epoch with a fence, and returns it. Nothing during a capture, while an earlier fence is overdue,
  // or if the driver refuses: a fence only ever saves memory, so the caller does without.
  std::optional<Epoch> take() noexcept;
  // Advances safe() past the fences that have passed. It never blocks.
  void poll();
  bool has_passed(Epoch fence);
  // Waits for a fence, unlocked. Returns the time lost if that ran past the deadline, or else zero.
  Seconds wait(Mutex& mutex, Epoch fence) LOWTIDE_REQUIRES(mutex);
  // Blocks, unlocked, until this device and the others are idle. Returns the epoch that this made safe.
  Epoch synchronize(Mutex& mutex, std::set<driver::Gpu*> others) LOWTIDE_REQUIRES(mutex);

  // For a capture that is about to begin, which a fence that is a thread must not be about to break.
  void let_threads_end(Mutex& mutex) LOWTIDE_REQUIRES(mutex);

  void destroy_spare_events() noexcept { events_.destroy_spare(); }

 private:
  // A driver before CUDA 12.5 has no such event. There a thread waits for the device, so that the program's
  // need not.
  struct Fence {
    Epoch epoch;
    driver::Event event;
    std::shared_future<void> thread;
  };

  template <class Step>
  bool attempt(const Step& step) noexcept;
  std::deque<Fence>::iterator find(Epoch fence);

  void pass(Epoch epoch);

  driver::Gpu& gpu_;
  Captures& captures_;
  const Seconds first_deadline_;
  int timeouts_ = 0;
  bool has_broken_a_capture_ = false;
  bool has_failed_ = false;
  Epoch now_ = Epoch::kFirst;
  Epoch safe_ = Epoch::kNeverUsed;
  Epoch overdue_ = Epoch::kNeverUsed;
  std::deque<Fence> in_flight_;
  EventPool events_;
};

}  // namespace lowtide
