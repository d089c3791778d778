#include "policy/watermark.h"

#include <utility>

namespace lowtide {

// A new peak uses up headroom, and debt too: the memory that it adds would have spared that rent.
Watermark::Account Watermark::account(size_t request) const {
  const size_t rise = minus_or_zero(peak_with(request), account_.highest_peak);
  const double drained = tuning_.drain_per_gib * static_cast<double>(allocated_ - account_.allocated) / kGiB;
  return {.debt = std::max(0.0, account_.debt - drained - price(rise)),
          .headroom = minus_or_zero(account_.headroom, rise),
          .highest_peak = account_.highest_peak + rise,
          .allocated = allocated_};
}

size_t Watermark::base_level(size_t request) const {
  const size_t peak = peak_with(request);
  return peak + (fixed_ ? fixed_->of(peak) : std::max(least_headroom_, share_of(peak, tuning_.headroom)));
}

size_t Watermark::level(size_t request) const {
  return std::max(base_level(request), peak_with(request) + account(request).headroom);
}

void Watermark::pay_rent(double microseconds) {
  account_ = account();
  account_.debt += microseconds;
}

void Watermark::buy(size_t bytes, size_t reserved, size_t request) {
  account_ = account(request);
  account_.debt = std::max(0.0, account_.debt - price(bytes));
  account_.headroom = std::max(account_.headroom, minus_or_zero(reserved, peak_with(request)));
}

void Watermark::forget_peak() {
  account_ = account();
  peak_ = live_;
  earlier_peak_ = 0;
  for (Tick& tick : ticks_) tick.peak = 0;
}

bool Watermark::tick() {
  const bool is_idle = ticks_.back().allocated == allocated_;
  account_ = account();
  std::shift_right(ticks_.begin(), ticks_.end(), 1);
  ticks_.front() = {std::exchange(peak_, live_), allocated_};
  earlier_peak_ = 0;
  for (const Tick& tick : ticks_) earlier_peak_ = std::max(earlier_peak_, tick.peak);
  // What was bought was for work that has ended.
  if (is_idle || earlier_peak_ < account_.highest_peak / 2) account_ = {.allocated = allocated_};
  return is_idle && earlier_peak_ <= live_;
}

}  // namespace lowtide
