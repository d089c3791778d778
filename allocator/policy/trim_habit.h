// Notices a program that empties the cache on every step, only to take the memory back.
#pragma once

#include <cstdint>

#include "policy/tuning.h"

namespace lowtide {

// Such a program pays for each chunk again and again, so it is given long ones. They cannot move, and any
// survivor holds all of one. So the habit must be plain and the card roomy, and it ends if they do harm.
class TrimHabit {
 public:
  // Sizes are of ordinary memory.
  struct Trim {
    uint64_t clock = 0;  // allocations so far
    size_t live = 0;
    size_t peak = 0;  // since the last trim
    size_t reserved_before = 0;
    size_t reserved_after = 0;
    size_t limit = 0;
  };

  explicit TrimHabit(const Tuning& tuning) : tuning_(tuning), trims_needed_(tuning.trims_in_habit) {}

  void on_trim(const Trim& trim);
  void forget() { streak_ = {}; }
  // Memory is short. If there is a habit it ends, and the next takes longer to form.
  void back_off(uint64_t clock);

  bool holds_at(uint64_t clock) const { return streak_.trims >= trims_needed_ && is_recent(clock); }
  // What the next step may need, now that each trim has the watermark forget it.
  size_t recent_peak() const { return streak_.fading_peak; }
  // The longest that new chunks may be, if that would put this much in long ones. Zero for the usual size.
  size_t longest_chunk(size_t in_long_chunks, size_t peak, size_t usable) const;

 private:
  struct Streak {
    size_t trims = 0;
    uint64_t clock = 0;  // of the last
    size_t first_live = 0;
    size_t fading_peak = 0;
  };

  bool is_recent(uint64_t clock) const {
    return clock - streak_.clock <= tuning_.spans_between_trims * tuning_.span;
  }

  const Tuning tuning_;
  size_t trims_needed_;
  Streak streak_;
  size_t left_by_last_trim_ = 0;
};

}  // namespace lowtide
