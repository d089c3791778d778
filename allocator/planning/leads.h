// How long ago another stream must have freed memory, for a slot to have it at no cost to the card.
//
// The host waits for the fence that followed the free, and queues nothing meanwhile. That costs nothing if
// the slot's stream could not have started sooner, and the others have work in hand. But a stream that
// fetches ahead must not wait for the work that it is meant to run beside.
#pragma once

#include <optional>

#include "planning/step.h"

namespace lowtide {

// A turn is a run of one stream's requests. Until it is timed, a turn is taken to be ready as soon as the
// stream's previous turn ended.
class Leads {
 public:
  explicit Leads(const Step& step);

  // In requests, for each slot.
  const std::vector<size_t>& all() const { return leads_; }
  // The same, but the one turn that this frees most for may wait until the card is dry, if it cannot start
  // sooner anyway. Nothing unless the step is so long that this costs next to nothing.
  std::optional<std::vector<size_t>> with_one_full_wait(const Step& step) const;
  bool begins_turn(size_t index) const { return begins_turn_[index]; }
  // Whether it begins a turn that is kept from much memory. Timing a turn disturbs the next, so few are
  // timed.
  bool is_worth_timing(size_t index) const { return is_worth_timing_[index]; }
  // The fence from `age` requests before the turn had passed by the time its stream was ready.
  void shorten(size_t index, size_t age, bool host_waited);

 private:
  std::vector<size_t> leads_;
  std::vector<size_t> least_;  // that leaves the card work to do while the host wakes
  std::vector<size_t> timed_;  // as leads_, with no regard to that
  std::vector<bool> begins_turn_;
  std::vector<bool> is_worth_timing_;
};

}  // namespace lowtide
