#include "policy/watermark.h"

#include <utility>

namespace lowtide {

void Watermark::on_miss(size_t request) {
  const uint64_t now = clock_ / tuning_.span;
  span_number_ = std::max(span_number_, minus_or_zero(now, governor_.recent.size()));
  while (span_number_ < now) {
    ++span_number_;
    current_span() = {};
  }
  // While the peak climbs, moves and waits are the price of finding a layout, not a sign of thrashing.
  const size_t peak = peak_with(request);
  if (peak > governor_.regime_peak + share_of(governor_.regime_peak, tuning_.new_regime)) {
    governor_ = {.regime_peak = peak, .added_for_waits = governor_.added_for_waits};
  }
}

size_t Watermark::base_level(size_t request) const {
  const size_t peak = peak_with(request);
  if (fixed_headroom_) return peak + fixed_headroom_->of(peak);
  return peak + std::max(share_of(peak, tuning_.headroom), tuning_.least_headroom);
}

size_t Watermark::level(size_t request) const {
  return base_level(request) + governor_.added_for_moves + governor_.added_for_waits;
}

size_t Watermark::most_added_for_moves(size_t request) const {
  const size_t peak = peak_with(request);
  const double share =
      std::min(static_cast<double>(1 + governor_.lifts) * tuning_.raised_headroom, tuning_.last_headroom);
  return minus_or_zero(peak + std::max(share_of(peak, share), tuning_.least_raised_headroom),
                       base_level(request));
}

size_t Watermark::least_donor(size_t request) const {
  return std::min(share_of(peak_with(request), tuning_.crumb_share), tuning_.largest_crumb);
}

size_t Watermark::ceiling(size_t request) const {
  if (fixed_headroom_) return level(request);
  const size_t peak = peak_with(request);
  return std::max(level(request), peak + share_of(peak, tuning_.crumb_ceiling) + governor_.added_for_waits);
}

bool Watermark::on_shortfall(size_t request, size_t shortfall) {
  current_span().had_shortfall = true;
  if (fixed_headroom_ || !shortfalls_recur()) {
    governor_.shortfalls_at_cap = 0;
    return false;
  }
  const bool is_at_cap = governor_.added_for_moves >= most_added_for_moves(request);
  if (is_at_cap && ++governor_.shortfalls_at_cap > tuning_.tolerated_shortfalls_at_cap) {
    governor_.shortfalls_at_cap = 0;
    ++governor_.lifts;
  }
  const size_t before = governor_.added_for_moves;
  governor_.added_for_moves = std::min(before + shortfall, most_added_for_moves(request));
  return governor_.added_for_moves > before;
}

bool Watermark::shortfalls_recur() const {
  const auto spans = std::count_if(governor_.recent.begin(), governor_.recent.end(),
                                   [](const SpanOfTime& span) { return span.had_shortfall; });
  return spans > tuning_.tolerated_spans_with_moves;
}

bool Watermark::should_wait() const {
  size_t waits = 0;
  for (const SpanOfTime& span : governor_.recent) waits += span.waits;
  return fixed_headroom_ || waits < tuning_.tolerated_waits;
}

void Watermark::on_wait() { ++current_span().waits; }

void Watermark::reset() {
  tick_peak_ = live_;
  earlier_peak_ = 0;
  for (Tick& tick : ticks_) tick.peak = 0;
  governor_ = {};
}

Watermark::Need Watermark::tick() {
  const bool is_idle = ticks_.back().clock == clock_;
  std::shift_right(ticks_.begin(), ticks_.end(), 1);
  ticks_.front() = {std::exchange(tick_peak_, live_), clock_};
  earlier_peak_ =
      std::max_element(ticks_.begin(), ticks_.end(), [](Tick a, Tick b) { return a.peak < b.peak; })->peak;
  const bool is_all_spare = is_idle && earlier_peak_ <= live_;
  if (is_all_spare || earlier_peak_ < governor_.regime_peak / 2) governor_ = {};
  // Crumbs lie above the level in steady training, and releasing them would only have them made again.
  return {is_all_spare ? live_ : ceiling(0), is_all_spare};
}

}  // namespace lowtide
