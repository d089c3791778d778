// Graph captures on one device. While one is open nothing may be fenced, waited for, unmapped or freed.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/mutex.h"

namespace lowtide {

inline constexpr std::chrono::microseconds kNap{50};  // between polls

class Captures {
 public:
  bool any_open() const { return scopes_ + marks_ > 0; }
  // Changes whenever a capture begins or ends.
  uint32_t serial() const { return serial_; }

  // Returns once no thread is in a call that would break the capture.
  void begin(Mutex& mutex) LOWTIDE_REQUIRES(mutex) {
    while (blocking_calls_ > 0) unlocked(mutex, [] { std::this_thread::sleep_for(kNap); });
    ++scopes_, ++serial_;
  }
  void end() { --scopes_, ++serial_; }
  // Newer PyTorch also marks the capture itself. An abandoned one never marks its end.
  void mark(bool begins) { marks_ = std::max(0, marks_ + (begins ? 1 : -1)); }
  void forget_marks() { marks_ = 0; }

  // Makes a call that waits for the card: unlocked, with new captures held back. None may be open.
  template <class Call>
  void block_in(Mutex& mutex, const Call& call) LOWTIDE_REQUIRES(mutex) {
    ++blocking_calls_;
    const Finally done([&] { --blocking_calls_; });
    unlocked(mutex, call);
  }

 private:
  int scopes_ = 0;
  int marks_ = 0;
  uint32_t serial_ = 0;
  int blocking_calls_ = 0;
};

}  // namespace lowtide
