#include "policy/decisions.h"

#include <array>

#include "base/failures.h"
#include "base/text.h"

namespace lowtide {

void Decisions::note(Action action, Reason reason, size_t bytes, size_t request) noexcept {
  static constexpr std::array kActions = {"move", "recreate", "wait",  "buy",
                                          "grow", "plan",     "spill", "refuse"};
  static constexpr std::array kReasons = {"watermark",    "card full",    "limit",      "sub-allocator",
                                          "debt",         "step repeats", "stay ahead", "overlap",
                                          "nothing idle", "no fence"};
  succeeds([&] {
    Decision& total = counts_[{action, reason}];
    total = {kActions.at(static_cast<size_t>(action)), kReasons.at(static_cast<size_t>(reason)),
             total.count + 1, total.bytes + bytes};
    if (!is_logging) return;
    warn("cuda:" + std::to_string(device_) + " " + std::string(total.action) + " " + format_bytes(bytes) +
         " (" + std::string(total.reason) + ", #" + std::to_string(total.count) + ") for a request of " +
         format_bytes(request));
  });
}

std::vector<Decision> Decisions::all() const {
  std::vector<Decision> decisions;
  decisions.reserve(counts_.size());
  for (const auto& entry : counts_) decisions.push_back(entry.second);
  return decisions;
}

}  // namespace lowtide
