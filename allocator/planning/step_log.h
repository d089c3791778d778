// Finds the step in a program's large requests. It needs no word from the program about where one begins.
#pragma once

#include "planning/step.h"

namespace lowtide {

class StepLog {
 public:
  static constexpr size_t kCapacity = size_t{1} << 17;

  // Forgets what was logged, and logs until it is full.
  void restart();
  bool is_logging() const { return size() < slots_.size(); }
  size_t size() const { return size_; }

  // Returns the number by which on_free() knows the request.
  uint32_t on_allocate(size_t size, StreamId stream, size_t live) noexcept {
    if (is_logging()) slots_[size_++] = {size, stream, live};
    return count_++;
  }
  void on_free(uint32_t number, bool is_deferred) noexcept {
    if (number - first_ >= size_) return;
    slots_[number - first_].lifetime = count_ - number;
    slots_[number - first_].is_deferred = is_deferred;
  }

  struct Repetition {
    Step step;          // it begins with the request that should come next
    size_t length = 0;  // of the log's end, over which it has repeated
  };
  // What the end of the log has repeated for longest, and at least three times. Empty if there is none.
  // It must still be logging.
  Repetition find_repetition() const;

 private:
  std::vector<Slot> slots_;
  size_t size_ = 0;
  uint32_t first_ = 0;
  uint32_t count_ = 0;
};

}  // namespace lowtide
