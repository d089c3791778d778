#pragma once

#include <algorithm>
#include <chrono>

namespace lowtide {

// How long the host waits for a card that makes no progress. Such a card may only be waiting for a slow rank.
// But it may hold a posted receive that ends only after this host's next send, and then all of the wait is
// lost.
class Deadline {
 public:
  using Seconds = std::chrono::duration<double>;
  using Time = std::chrono::steady_clock::time_point;

  explicit Deadline(Seconds longest) : longest_(longest), length_(longest) {}

  Seconds longest() const { return longest_; }
  Seconds at(Time now) const { return std::min<Seconds>(longest_, length_ + kRecovery * (now - changed_)); }

  void on_timeout(Time now) { length_ = at(now) / 2, changed_ = now; }
  // A card that needed this long may need somewhat longer.
  void on_success(Seconds waited, Time now) { length_ = std::max(at(now), 2 * waited), changed_ = now; }

 private:
  static constexpr double kRecovery =
      0.002;  // of the time that passes, so timeouts take at most twice this share

  Seconds longest_;
  Seconds length_;
  Time changed_;
};

}  // namespace lowtide
