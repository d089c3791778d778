// Primary contexts, and what CUDA keeps for each thread. Nothing here takes a lock.
#pragma once

#include <array>

#include "common.h"

namespace lowtide::sim {

// It has no destructor, so it is still usable from exit handlers.
struct ThreadState {
  static constexpr int kMaxDepth = 64;

  uint64_t generation = 0;
  std::array<int8_t, kMaxDepth> context_stack{};  // devices
  int depth = 0;
  CUresult last_error = CUDA_SUCCESS;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::array<uintptr_t, kMaxDevices> own_stream{};  // CU_STREAM_PER_THREAD, once used

  // The runtime's view: device 0 until a context says otherwise.
  int device() const { return depth > 0 ? context_stack[depth - 1] : 0; }
};

ThreadState& this_thread();
void reset_all_threads();

class Contexts {
 public:
  explicit Contexts(int devices) : devices_(devices) {}

  int device_count() const { return devices_; }
  int checked(int device) const;
  bool active(int device) const { return references_[device] > 0; }
  bool any_active() const;

  CUcontext retain(int device);
  void release(int device);
  int device_of(CUcontext context) const;

  // The calling thread's stack.
  static CUcontext current();
  int current_device() const { return device_of(current()); }
  void set_current(CUcontext context) const;
  void push(CUcontext context) const;
  static CUcontext pop();

  // The runtime makes contexts as it needs them, and never releases them.
  void select(int device);
  int bind();

 private:
  int devices_;
  std::array<std::atomic<int>, kMaxDevices> references_{};
  std::array<std::atomic<bool>, kMaxDevices> held_by_runtime_{};
};

}  // namespace lowtide::sim
