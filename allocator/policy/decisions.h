// What misses decided, and why.
#pragma once

#include <lowtide/lowtide.h>

#include <map>

namespace lowtide {

enum class Action : uint8_t { kMove, kRecreate, kWait, kBuy, kGrow, kPlan, kSpill, kRefuse };

enum class Reason : uint8_t {
  kWatermark,     // growing would pass it
  kCardFull,      // the driver refused
  kLimit,         // the user's
  kSubAllocator,  // a pool's own allocator refused
  kDebt,          // rent has added up to the price
  kRepeats,       // the step does
  kStayAhead,     // the host would have to wait until the card is nearly idle
  kOverlap,       // streams would run side by side
  kNothingIdle,
  kNoFence,  // idle memory may still be in use, and the fence that would tell is late or cannot be taken
};

class Decisions {
 public:
  explicit Decisions(int device) : device_(device) {}

  // Counts the decision, and logs it under the option `log`.
  void note(Action action, Reason reason, size_t bytes, size_t request) noexcept;
  std::vector<Decision> all() const;

 private:
  const int device_;
  std::map<std::pair<Action, Reason>, Decision> counts_;
};

}  // namespace lowtide
