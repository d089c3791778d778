#include "adapter/profiler.h"

#include "process/process.h"

namespace lowtide::adapter {
namespace {

void report_to_profiler(void* pointer, bool freeing) {
  const std::optional<Backing> block = process::backing_of(address_of(pointer));
  if (!block) return;
  const Counters held = process::device(block->device).statistics().all;
  const auto size = static_cast<int64_t>(block->block.size);
  c10::reportMemoryUsageToProfiler(
      pointer, freeing ? -size : size, held.live_bytes.current() - (freeing ? size : 0),
      held.reserved_bytes.current(), c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(block->device)));
}

}  // namespace

void profile_allocation(void* block) {
  report_to_profiler(block, /*freeing=*/false);
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, bits(address_of(block)));
  }
}

void profile_free(void* block) {
  report_to_profiler(block, /*freeing=*/true);
  if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
    (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, bits(address_of(block)));
  }
}

}  // namespace lowtide::adapter
