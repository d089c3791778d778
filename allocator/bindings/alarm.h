// Which iterations Python hears of. A call of it costs a small step a hundredth of its time.
#pragma once

#include <map>

#include "process/accounts.h"

namespace lowtide::bindings {

// The GIL guards it.
struct Alarm {
  uint64_t tick = 0;                               // the clock's steps and calls together
  std::map<int, std::pair<size_t, size_t>> bands;  // of live bytes, by device

  bool is_in_band(int device) const {
    const auto band = bands.find(device);
    const size_t live = accounts::source(device).live();
    return band != bands.end() && band->second.first <= live && live <= band->second.second;
  }

  bool rings() const {
    const Moment now = accounts::clock().now();
    return now.step + now.call >= tick ||
           !std::ranges::all_of(bands, [&](const auto& each) { return is_in_band(each.first); });
  }
};

inline Alarm& alarm = *new Alarm;

}  // namespace lowtide::bindings
