// Finds out whether virtual memory really works here. Some vGPU profiles refuse it, and WSL2 advertises
// RDMA-capable memory and then will not grant access to it.
#pragma once

#include <string>

#include "driver/memory.h"

namespace lowtide {

struct Probe {
  enum class Verdict { kWorks, kRefused, kCardFull };

  Verdict verdict = Verdict::kRefused;
  driver::ChunkKind kind;  // the most capable that works
  size_t granularity = 0;
  std::string refusal;
};

// Reserves, creates, maps and opens one chunk, then undoes it all. Needs a ContextScope.
Probe probe_virtual_memory(driver::Gpu& gpu);

}  // namespace lowtide
