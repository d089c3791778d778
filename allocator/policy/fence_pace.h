// When to take a fence before any request needs one.
#pragma once

#include "policy/turns.h"

namespace lowtide {

// A fence that is taken at a miss passes only when the card has run dry. One taken earlier passes while the
// card still has work. So fences are taken at a steady pace, for as long as streams take short turns and a
// miss has lately met the watermark. `now` is the bytes allocated so far, and `peak` that of live bytes.
class FencePace {
 public:
  static constexpr size_t kFencesInAPeak = 16;
  static constexpr size_t kLately = 256;  // peaks. A step allocates from a few to a few tens of them

  void on_watermark(uint64_t now, size_t peak, const Turns& turns) {
    missed_at_ = now;
    if (!is_on()) schedule(now, peak, turns);
  }

  bool is_on() const { return next_ != kUnlimited; }
  bool is_due(uint64_t now) const { return now >= next_; }
  void schedule(uint64_t now, size_t peak, const Turns& turns) {
    const bool goes_on = now - missed_at_ < kLately * peak && turns.have_changed_within(kLately * peak) &&
                         turns.are_short(peak);
    next_ = goes_on ? now + std::max(peak / kFencesInAPeak, kLeastStride) : kUnlimited;
  }
  void stop() { next_ = kUnlimited; }

 private:
  static constexpr size_t kLeastStride = 32 * kMiB;

  uint64_t missed_at_ = 0;
  uint64_t next_ = kUnlimited;
};

}  // namespace lowtide
