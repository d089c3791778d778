// Modelled time, in seconds: where the host is, and when each operation ends. It stands at zero until
// started.
#pragma once

#include <array>
#include <chrono>
#include <deque>

#include "common.h"

namespace lowtide::sim {

// What an operation asks of the card: a kernel's time, or bytes over one direction of the bus.
struct Load {
  enum Bus { kToCard, kToHost };

  double seconds = 0;
  size_t bus_bytes = 0;
  Bus bus = kToCard;
};

class Clock {
 public:
  // The launch queue holds `queue_depth` operations.
  explicit Clock(uint64_t queue_depth) : queue_depth_(queue_depth) {}

  void start(double bus_bytes_a_second) { bus_speed_ = bus_bytes_a_second; }
  bool started() const { return bus_speed_ > 0; }

  // Above zero, the host's time also follows the wall clock, at `speed` times its rate.
  void keep_pace(double speed);
  bool keeps_pace() const { return pace_ > 0; }
  void follow_wall_clock();

  double host() const { return host_; }
  void spend(double seconds) { host_ += started() ? seconds : 0; }
  void wait_until(double time);
  void wait_for_everything() { wait_until(last_end_); }

  // Returns when the operation ends. `ready` is when the work that it follows ends.
  double schedule(int device, double ready, const Load& load);

 private:
  using WallClock = std::chrono::steady_clock;

  uint64_t queue_depth_;
  double bus_speed_ = 0;
  double pace_ = 0;
  WallClock::time_point followed_to_;
  double host_ = 0;
  double last_end_ = 0;
  std::deque<double> queue_;  // the ends of the newest operations, oldest first
  std::array<std::array<double, 2>, kMaxDevices> bus_free_at_{};
};

}  // namespace lowtide::sim
