#include "policy/watermark.h"

#include <utility>

namespace lowtide {

size_t Watermark::free_headroom(size_t peak) const {
  return fixed_ ? fixed_->of(peak) : std::max(least_headroom_, share_of(peak, tuning_.headroom));
}

// A jump to a new peak uses up headroom, and debt too: the memory that it adds would have spared that rent. A
// peak that creeps up as results are kept, by a few chunks and a small part of the work, spares none.
void Watermark::settle(size_t request) {
  const size_t peak = std::max(account_.highest_peak, peak_with(request));
  const size_t work = allocated_ - account_.allocated;
  const size_t creep = std::min(work / 16, 3 * least_headroom_);
  const size_t jump = minus_or_zero(peak - account_.highest_peak, creep);
  const double drained = tuning_.drain_per_gib * static_cast<double>(work) / kGiB;
  account_ = {.debt = std::max(0.0, account_.debt - drained - price(jump)),
              .headroom = minus_or_zero(account_.headroom, jump),
              .highest_peak = peak,
              .allocated = allocated_};
}

void Watermark::buy(size_t bytes, size_t reserved, size_t request) {
  account_.debt = std::max(0.0, account_.debt - price(bytes));
  raise(minus_or_zero(reserved, peak_with(request)));
}

void Watermark::forget_peak() {
  peak_ = live_;
  earlier_peak_ = 0;
  for (Tick& tick : ticks_) tick.peak = 0;
}

bool Watermark::tick() {
  const bool is_idle = ticks_.back().allocated == allocated_;
  std::shift_right(ticks_.begin(), ticks_.end(), 1);
  ticks_.front() = {std::exchange(peak_, live_), allocated_};
  earlier_peak_ = 0;
  for (const Tick& tick : ticks_) earlier_peak_ = std::max(earlier_peak_, tick.peak);
  // What was bought was for work that has ended.
  if (is_idle || earlier_peak_ < account_.highest_peak / 2) account_ = {.allocated = allocated_};
  return is_idle && earlier_peak_ <= live_;
}

}  // namespace lowtide
