#include "policy/trim_habit.h"

#include <algorithm>
#include <utility>

namespace lowtide {

void TrimHabit::on_trim(const Trim& trim) {
  const bool has_regrown = trim.reserved_before > std::exchange(left_by_last_trim_, trim.reserved_after);
  if (minus_or_zero(trim.reserved_after, trim.live) > share_of(trim.limit, tuning_.tolerated_pinned_share))
    return back_off(trim.clock);
  // A model that is loaded or quantised a layer at a time also trims, and would settle in the long chunks.
  const bool is_growing = trim.live > streak_.first_live + tuning_.small_chunk;
  // Nor does a habit outlast a pause, or the model that had it.
  if (is_growing || !is_recent(trim.clock) || trim.live < streak_.first_live / 4) forget();
  if (!has_regrown || trim.reserved_after == trim.reserved_before) return;
  if (streak_.trims == 0) streak_.first_live = trim.live;
  ++streak_.trims;
  streak_.clock = trim.clock;
  streak_.fading_peak = std::max(trim.peak, share_of(streak_.fading_peak, tuning_.peak_kept_by_trim));
}

void TrimHabit::back_off(uint64_t clock) {
  if (holds_at(clock)) trims_needed_ *= tuning_.back_off;
  forget();
}

size_t TrimHabit::longest_chunk(size_t in_long_chunks, size_t peak, size_t usable) const {
  // Were every long chunk held by a survivor, the peak must still fit, with as much again to spare.
  const bool is_roomy = std::max(recent_peak(), peak) + 2 * in_long_chunks <= usable;
  return is_roomy ? share_of(usable, tuning_.longest_chunk_share) : 0;
}

}  // namespace lowtide
