// Notices a program that empties the cache on every step, only to take the memory back.
#pragma once

#include <algorithm>
#include <cstdint>

#include "policy/tuning.h"

namespace lowtide {

// Such a program pays for each chunk again and again, so it is given long chunks: one for a whole request.
// They cannot move, and any survivor holds all of one, so the habit must be plain and the card roomy.
class TrimHabit {
 public:
  // Of ordinary memory.
  struct Usage {
    uint64_t clock = 0;  // allocations so far
    size_t live = 0;
    size_t peak = 0;
    size_t reserved = 0;
  };

  explicit TrimHabit(const Tuning& tuning) : tuning_(tuning) {}

  void on_trim(const Usage& before, size_t reserved_after);
  void forget() { streak_ = {}; }

  bool holds_at(uint64_t clock) const { return streak_.trims >= tuning_.trims_in_habit && is_recent(clock); }
  // Were every long chunk held by a survivor, the peak must still fit, with as much again to spare.
  bool can_afford(size_t in_long_chunks, size_t peak, size_t usable) const {
    return std::max(streak_.peak, peak) + 2 * in_long_chunks <= usable;
  }

 private:
  struct Streak {
    size_t trims = 0;
    uint64_t clock = 0;  // of the last
    size_t most_survivors = 0;
    size_t peak = 0;
  };

  bool is_recent(uint64_t clock) const {
    return clock - streak_.clock <= tuning_.spans_between_trims * tuning_.span;
  }

  const Tuning tuning_;
  Streak streak_;
  size_t left_by_last_trim_ = 0;
};

}  // namespace lowtide
