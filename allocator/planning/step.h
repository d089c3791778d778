#pragma once

#include <vector>

#include "base/units.h"

namespace lowtide {

// One of the large requests that a program repeats. Time is counted in such requests.
struct Slot {
  static constexpr uint32_t kKept = UINT32_MAX;

  size_t size = 0;
  StreamId stream = StreamId::kDefault;
  size_t live = 0;            // bytes of large blocks, just before it
  uint32_t lifetime = kKept;  // its block is freed before the request that comes so much later
  bool is_deferred = false;   // and then waits for other streams

  bool is_kept() const { return lifetime == kKept; }
  // Whether this slot's memory may go to that slot only once the card has caught up.
  bool needs_fence_before(const Slot& later) const { return stream != later.stream || is_deferred; }
};

// What repeats, from any point of it. A lifetime may reach into the next repetition, up to its own slot
// there.
using Step = std::vector<Slot>;

}  // namespace lowtide
