// Which iterations Python hears of. Calling it at each would slow a small step by 1 or 2%.
#pragma once

#include <chrono>
#include <map>

#include "process/accounts.h"

namespace lowtide::bindings {

// The GIL guards it.
class Alarm {
 public:
  // A tick is a step or a call of the clock's. While nothing grows, the alarm puts itself off by `snooze`
  // ticks at a time, for so many seconds.
  void set(uint64_t tick, uint64_t snooze, double seconds) {
    tick_ = tick;
    snooze_ = snooze;
    snoozes_until_ = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  }

  // It also rings once the device's live bytes have fallen or risen by more than this.
  void set_band(int device, size_t fall, size_t rise) {
    const size_t live = accounts::source(device).live();
    bands_[device] = {minus_or_zero(live, fall), live + rise};
  }

  bool is_in_band(int device) const {
    const auto band = bands_.find(device);
    const size_t live = accounts::source(device).live();
    return band != bands_.end() && band->second.first <= live && live <= band->second.second;
  }

  bool rings() {
    if (!std::ranges::all_of(bands_, [&](const auto& each) { return is_in_band(each.first); })) return true;
    const Moment now = accounts::clock().now();
    if (now.step + now.call < tick_) return false;
    if (std::chrono::steady_clock::now() >= snoozes_until_ || !accounts::is_steady()) return true;
    tick_ = now.step + now.call + snooze_;
    return false;
  }

 private:
  uint64_t tick_ = 0;
  uint64_t snooze_ = 0;
  std::chrono::time_point<std::chrono::steady_clock, std::chrono::duration<double>> snoozes_until_;
  std::map<int, std::pair<size_t, size_t>> bands_;
};

inline Alarm& alarm = *new Alarm;

}  // namespace lowtide::bindings
