#include "contexts.h"

#include <algorithm>

namespace lowtide::sim {
namespace {

constexpr uintptr_t kFirstContext = 0x100;

std::atomic<uint64_t> generation{0};

CUcontext handle_of(int device) { return reinterpret_cast<CUcontext>(kFirstContext + device); }

void replace_top(int device) {
  ThreadState& thread = this_thread();
  thread.depth = std::max(thread.depth, 1);
  thread.context_stack[thread.depth - 1] = static_cast<int8_t>(device);
}

}  // namespace

ThreadState& this_thread() {
  thread_local ThreadState state;
  uint64_t now = generation.load(std::memory_order_relaxed);
  if (state.generation != now) state = {.generation = now};
  return state;
}

void reset_all_threads() { ++generation; }

int Contexts::checked(int device) const {
  require(device >= 0 && device < devices_, CUDA_ERROR_INVALID_DEVICE);
  return device;
}

bool Contexts::any_active() const {
  return std::any_of(references_.begin(), references_.end(), [](const auto& count) { return count > 0; });
}

CUcontext Contexts::retain(int device) {
  ++references_[checked(device)];
  return handle_of(device);
}

void Contexts::release(int device) {
  int count = references_[checked(device)];
  do {
    require(count > 0, CUDA_ERROR_INVALID_CONTEXT);
  } while (!references_[device].compare_exchange_weak(count, count - 1));
}

int Contexts::device_of(CUcontext context) const {
  uintptr_t index = address_of(context) - kFirstContext;
  require(index < static_cast<uintptr_t>(devices_), CUDA_ERROR_INVALID_CONTEXT);
  require(references_[index] > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  return static_cast<int>(index);
}

CUcontext Contexts::current() {
  const ThreadState& thread = this_thread();
  return thread.depth > 0 ? handle_of(thread.device()) : nullptr;
}

void Contexts::set_current(CUcontext context) const {
  if (context != nullptr) {
    replace_top(device_of(context));
  } else if (current() != nullptr) {
    pop();
  }
}

void Contexts::push(CUcontext context) const {
  int device = device_of(context);
  ThreadState& thread = this_thread();
  require(thread.depth < ThreadState::kMaxDepth, CUDA_ERROR_OUT_OF_MEMORY);
  thread.context_stack[thread.depth++] = static_cast<int8_t>(device);
}

CUcontext Contexts::pop() {
  CUcontext context = current();
  require(context != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  --this_thread().depth;
  return context;
}

void Contexts::select(int device) {
  if (!held_by_runtime_[checked(device)]) {
    retain(device);  // before the flag, so that no thread sees the flag without the context
    if (held_by_runtime_[device].exchange(true)) release(device);
  }
  replace_top(device);
}

int Contexts::bind() {
  int device = this_thread().device();
  select(device);
  return device;
}

}  // namespace lowtide::sim
