// Lays out a step whose sizes and lifetimes are known.
#pragma once

#include <optional>

#include "planning/step.h"

namespace lowtide {

struct Packing {
  struct Entry {
    size_t offset = 0;
    bool takes_fence = false;  // first, since memory that was freed just before it will have to be safe
  };

  std::vector<Entry> entries;  // one for each slot. A kept block has no offset
  size_t size = 0;
  size_t live_peak = 0;  // of the blocks that have an offset. No packing is smaller
};

// Two blocks share addresses only if one is freed before the other is requested. Where that needs a fence, it
// must be freed earlier by the other's lead. Nothing if the step is so large that packing would take seconds.
std::optional<Packing> pack(const Step& step, const std::vector<size_t>& leads);

}  // namespace lowtide
