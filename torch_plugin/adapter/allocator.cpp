#include "adapter/allocator.h"

#include <c10/cuda/CUDAFunctions.h>

#include "adapter/errors.h"
#include "adapter/original.h"
#include "adapter/profiler.h"
#include "adapter/settings.h"
#include "adapter/tagging.h"
#include "adapter/uncached.h"
#include "adapter/workspaces.h"
#include "process/accounts.h"
#include "process/advisor.h"
#include "process/paging.h"

namespace lowtide::adapter {
namespace {

// PyTorch registers one, which frees the tensors that other processes have finished with. It comes back into
// the allocator, so no lock is held.
void run_free_memory_callbacks() {
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
}

[[gnu::noinline]] Address allocate_missed(c10::DeviceIndex index, const Request& request,
                                          const void* caller) {
  Device& device = process::device(index);
  // Programs make a first tensor in order to get a context for the driver calls that follow.
  device.gpu().bind_thread_if_unbound();
  run_free_memory_callbacks();
  sharing::close_dropped(Device::Patience::kNone);
  process::look_for_neighbours();
  const auto [address, refusal] = process::allocate(
      index, request,
      {.free_garbage = [&](const Refusal& first) { return collect_garbage(device, first, request); },
       .step_has_spilled = [] { return Source::last_shortage().pass.spilled != 0; },
       .is_a_search = [&] { return is_convolution_workspace(caller); },
       .on_spill =
           [] {
             if (Advisor* python = advisor) python->on_spill();
           }});
  if (refusal) throw_out_of_memory(device, *refusal, request);
  accounts::on_growth(accounts::source(index), request.bytes, running_node());
  return address;
}

}  // namespace

inline void* Allocator::allocate_block(c10::DeviceIndex index, size_t bytes, cudaStream_t stream,
                                       const void* caller) {
  if (bytes == 0) return nullptr;
  if (!caching_.load(std::memory_order_relaxed)) [[unlikely]] {
    return uncached::allocate(bytes);
  }
  const Label label = label_for(bytes, caller);
  const Request request{bytes, stream, &label};
  const History::Stack stack(native::RecordContext::STATE);
  void* block = pointer_to(translating([&] {
    const Address pooled = process::allocate_pooled(index, request);
    return pooled != Address::kNull ? pooled : allocate_missed(index, request, caller);
  }));
  if (is_profiled()) [[unlikely]] {
    profile_allocation(block);
  }
  return block;
}

void free_block(void* pointer) {
  if (pointer == nullptr) return;
  if (is_profiled()) [[unlikely]] {
    profile_free(pointer);
  }
  const History::Stack stack(native::RecordContext::ALL);
  if (!process::free(address_of(pointer)) && !uncached::free(pointer))
    lowtide::free(pointer);  // which reports it
}

void Allocator::init(int device_count) {
  read_environment();
  if (device_count_.exchange(static_cast<c10::DeviceIndex>(device_count)) != 0) return;
  if (uncached::is_forced()) caching_ = false;
  const double fraction = native::CUDAAllocatorConfig::per_process_memory_fraction();
  for (int index = 0; fraction < 1 && index < device_count; ++index) {
    setMemoryFraction(fraction, static_cast<c10::DeviceIndex>(index));
  }
  if (history().needs_events()) attach_tracers();
}

Device& Allocator::device(c10::DeviceIndex index) const {
  TORCH_CHECK(index >= 0 && index < device_count_, "Invalid device argument ", static_cast<int>(index),
              ": did you call init?");
  return translating([&]() -> Device& { return process::device(index); });
}

c10::DataPtr Allocator::allocate(size_t bytes) {
  const c10::DeviceIndex index = c10::cuda::current_device();
  void* pointer =
      allocate_block(index, bytes, c10::cuda::getCurrentCUDAStream(index), __builtin_return_address(0));
  return {pointer, pointer, &free_block, c10::Device(c10::kCUDA, index)};
}

void* Allocator::raw_alloc(size_t bytes) { return allocate(bytes).release_context(); }

void* Allocator::raw_alloc_with_stream(size_t bytes, cudaStream_t stream) {
  const c10::DeviceIndex index = c10::cuda::current_device();
  void* const block = allocate_block(index, bytes, stream, nullptr);
  // Python's way to get memory for another library.
  if (Pager* pager = paging::pager_of(index)) succeeds([&] { pager->expose(address_of(block), stream); });
  return block;
}

bool owns(void* block) { return process::backing_of(address_of(block)) || uncached::owns(block); }

void Allocator::raw_delete(void* pointer) {
  if (pointer == nullptr || owns(pointer)) return free_block(pointer);
  TORCH_CHECK(original->initialized(), "invalid device pointer: ", pointer);
  original->raw_delete(pointer);
}

void Allocator::recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  if (data.get_deleter() == original->raw_deleter()) return original->recordStream(data, stream);
  // Memory with another deleter (DLPack, from_blob, another process's) is its owner's to look after.
  if (data.get() == nullptr || data.get_deleter() != &free_block) return;
  const bool recorded = translating(
      [&] { return process::record_stream(address_of(data.get()), stream.device_index(), stream.stream()); });
  TORCH_CHECK(recorded || uncached::owns(data.get()), "invalid device pointer: ", data.get());
}

void Allocator::emptyCache(c10::MempoolId_t pool) {
  const History::Stack stack(native::RecordContext::ALL);
  translating([&] { process::trim(pool); });
  if (pool == c10::MempoolId_t{} && original->initialized()) original->emptyCache(pool);
}

double Allocator::getMemoryFraction(c10::DeviceIndex index) { return device(index).fraction(); }

void Allocator::setMemoryFraction(double fraction, c10::DeviceIndex index) {
  TORCH_CHECK_VALUE(fraction >= 0 && fraction <= 1, "invalid fraction: ", fraction,
                    ". Please set within [0, 1].");
  device(index).set_fraction(fraction);
}

void Allocator::cacheInfo(c10::DeviceIndex index, size_t* largest) {
  *largest = std::max(*largest, translating([&] { return device(index).largest_available(); }));
}

void* Allocator::getBaseAllocation(void* pointer, size_t* size) {
  const std::optional<Backing> backing = process::backing_of(address_of(pointer));
  TORCH_CHECK(backing, "invalid device pointer: ", pointer);
  if (size != nullptr) *size = backing->memory.size;
  return pointer_to(backing->memory.begin);
}

}  // namespace lowtide::adapter
