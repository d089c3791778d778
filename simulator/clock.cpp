#include "clock.h"

#include <algorithm>

namespace lowtide::sim {

void Clock::keep_pace(double speed) {
  follow_wall_clock();
  pace_ = speed;
  followed_to_ = WallClock::now();
}

void Clock::follow_wall_clock() {
  if (!keeps_pace()) return;
  auto wall = WallClock::now();
  spend(pace_ * std::chrono::duration<double>(wall - followed_to_).count());
  followed_to_ = wall;
}

void Clock::wait_until(double time) {
  follow_wall_clock();
  host_ = std::max(host_, time);
}

double Clock::schedule(int device, double ready, const Load& load) {
  if (!started()) return 0;
  follow_wall_clock();
  double end = std::max(host_, ready) + load.seconds;
  if (load.bus_bytes > 0) {
    double& free_at = bus_free_at_[device][load.bus];
    end = free_at = std::max(end, free_at) + static_cast<double>(load.bus_bytes) / bus_speed_;
  }
  last_end_ = std::max(last_end_, end);

  // A full queue holds the host back until its oldest operation ends.
  queue_.push_back(end);
  for (; !queue_.empty() && (queue_.size() > queue_depth_ || queue_.front() <= host_); queue_.pop_front()) {
    host_ = std::max(host_, queue_.front());
  }
  return end;
}

}  // namespace lowtide::sim
