// The LOWTIDE_SIM_* variables.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "faults.h"

namespace lowtide::sim {

struct Settings {
  size_t bytes_per_device = size_t{81559} << 20;
  std::vector<int> cards = {0};  // the physical card behind each visible device
  uint64_t lag = 1000;
  std::chrono::milliseconds lag_time{200};  // zero: time finishes nothing
  bool peers = false;
  bool copy_all = false;
  std::vector<FaultRule> faults;
  std::string problem;  // the first bad value, in words for the user

  static Settings from_environment();
};

// The card's UUID as nvidia-smi would print it is GPU-4c6f7774-6964-6500-0000-00000000000N.
CUuuid uuid_of(int card);

}  // namespace lowtide::sim
