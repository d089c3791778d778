// A trace has no operators, so for modelled time each allocation stands for one kernel on its stream. That
// kernel makes three passes over the bytes: a write, a read in the forward pass and one in the backward pass.
// The card and the host are those of suite/clock.py. No stream waits for another, and the host never waits
// unless the allocator does or the launch queue is full.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lowtide::bench {

inline constexpr double kBusBytesASecond = 50e9;
inline constexpr double kHostSeconds = 10e-6;

inline double card_seconds(uint64_t bytes) {
  constexpr double kPasses = 3;
  constexpr double kMemoryBytesASecond = 2.8e12;
  constexpr double kLeastSeconds = 2e-6;
  return std::max(kLeastSeconds, kPasses * static_cast<double>(bytes) / kMemoryBytesASecond);
}

}  // namespace lowtide::bench
