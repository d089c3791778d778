#include "planning/step_log.h"

#include <span>

namespace lowtide {
namespace {

constexpr size_t kRepeats = 3;

// What was freed in between counts too, since that is all that tells the batches of an accumulation apart.
bool are_alike(std::span<const Slot> slots, size_t later, size_t earlier) {
  const auto change_before = [&](size_t index) { return slots[index].live - slots[index - 1].live; };
  return slots[later].size == slots[earlier].size && slots[later].stream == slots[earlier].stream &&
         (earlier == 0 || change_before(later) == change_before(earlier));
}

// For each shift, how many requests at the end are like those so much earlier. It is the Z-algorithm,
// backwards.
std::vector<uint32_t> matches_by_shift(std::span<const Slot> slots) {
  const size_t count = slots.size();
  std::vector<uint32_t> matches(count);
  for (size_t shift = 1, begin = 0, end = 0; shift < count; ++shift) {
    size_t length = shift < end ? std::min<size_t>(end - shift, matches[shift - begin]) : 0;
    while (shift + length < count && are_alike(slots, count - 1 - length, count - 1 - length - shift))
      ++length;
    matches[shift] = static_cast<uint32_t>(length);
    if (shift + length > end) begin = shift, end = shift + length;
  }
  return matches;
}

// A model's layers repeat too, but each leaves something behind. A step leaves at most a small result.
bool ends_as_it_began(std::span<const Slot> step, const Slot& next) {
  size_t allocated = 0;
  for (const Slot& slot : step) allocated += slot.size;
  return std::max(next.live, step[0].live) - std::min(next.live, step[0].live) <= allocated / 1024;
}

}  // namespace

void StepLog::restart() {
  slots_.resize(kCapacity);  // all at once, so that the host's memory does not seem to leak
  size_ = 0;
  first_ = count_;
}

StepLog::Repetition StepLog::find_repetition() const {
  const auto slots = std::span(slots_).first(size_);
  const std::vector<uint32_t> matches = matches_by_shift(slots);
  size_t period = 0;
  size_t length = 0;
  for (size_t shift = 1; kRepeats * shift <= size_; ++shift) {
    if (shift + matches[shift] >= std::max(kRepeats * shift, length + 1))
      period = shift, length = shift + matches[shift];
  }
  const auto end = slots.last(kRepeats * period);
  if (period == 0 || !ends_as_it_began(end.first(period), end[period])) return {};

  // The earliest of the three has had time to show its lifetimes.
  Step step(end.begin(), end.begin() + static_cast<ptrdiff_t>(period));
  bool any_overlaps_itself = false;
  for (size_t index = 0; index < period; ++index) {
    step[index].live = end[2 * period + index].live;
    if (step[index].lifetime > 2 * period) step[index].lifetime = Slot::kKept;
    any_overlaps_itself |=
        !step[index].is_kept() && (step[index].lifetime > period || step[index].is_deferred);
  }
  // A batch that is fetched ahead needs two places, which it has in turn.
  for (size_t index = 0; any_overlaps_itself && index < period; ++index) step.push_back(Slot(step[index]));
  return {std::move(step), length};
}

}  // namespace lowtide
