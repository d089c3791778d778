#include "policy/trim_habit.h"

#include <utility>

namespace lowtide {

void TrimHabit::on_trim(const Usage& before, size_t reserved_after) {
  const bool has_regrown = before.reserved > std::exchange(left_by_last_trim_, reserved_after);
  if (!has_regrown || reserved_after == before.reserved) return;
  if (!is_recent(before.clock)) forget();
  // A model that is loaded or quantised a layer at a time also trims, and would settle in the long chunks.
  if (before.live > streak_.most_survivors + tuning_.small_chunk) {
    streak_.most_survivors = before.live;
    streak_.trims = 0;
  }
  ++streak_.trims;
  streak_.clock = before.clock;
  streak_.peak = std::max(streak_.peak, before.peak);
}

}  // namespace lowtide
