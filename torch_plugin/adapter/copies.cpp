// Copies, and access between devices.
#include <c10/cuda/CUDAGuard.h>

#include "adapter/allocator.h"
#include "adapter/errors.h"
#include "adapter/sharing.h"

namespace lowtide::adapter {

// The driver is left to tell each copy's direction, since either end may have spilled to the host.
void Allocator::copy_data(void* to, const void* from, size_t bytes) const {
  C10_CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, c10::cuda::getCurrentCUDAStream()));
#if !LOWTIDE_HAS_ORDERED_CLONES
  // These versions may free or rewrite the source on another stream as soon as the call returns.
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None)
    c10::cuda::getCurrentCUDAStream().synchronize();
#endif
}

#if LOWTIDE_HAS_ORDERED_CLONES
std::optional<c10::AllocationStreamInfo> Allocator::allocation_stream_info(const void* pointer) const {
  const std::optional<Backing> backing = process::backing_of(address_of(pointer));
  const std::optional<StreamHandle> stream = backing ? handle_of(backing->stream) : std::nullopt;
  if (!backing || !stream) return std::nullopt;
  const c10::Stream owner =
      c10::cuda::getStreamFromExternal(*stream, static_cast<c10::DeviceIndex>(backing->device));
  const c10::CaptureId_t capture =
      backing->is_of_open_capture ? c10::cuda::captureIdMayInitCtx(*stream).value_or(0) : 0;
  return c10::AllocationStreamInfo{owner, capture, backing->pool != PoolId{}};
}
#endif

cudaError_t Allocator::memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                                   cudaStream_t stream, bool peer_access) {
  // Without peer access, a plain copy cannot reach another device's mapped memory.
  const auto has_spilled = [&](int ordinal, const void* pointer) {
    cudaPointerAttributes attributes{};
    return device(static_cast<c10::DeviceIndex>(ordinal)).statistics().spilled_bytes.current() != 0 &&
           cudaPointerGetAttributes(&attributes, pointer) == cudaSuccess &&
           attributes.type == cudaMemoryTypeHost;
  };
  if (to_device != from_device && !peer_access && !has_spilled(to_device, to) &&
      !has_spilled(from_device, from)) {
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

void Allocator::enablePeerAccess(c10::DeviceIndex reader, c10::DeviceIndex owner) {
  const c10::cuda::CUDAGuard guard(reader);
  const cudaError_t result = cudaDeviceEnablePeerAccess(owner, 0);
  C10_CUDA_CHECK(result == cudaErrorPeerAccessAlreadyEnabled ? (cudaGetLastError(), cudaSuccess) : result);
  translating([&] { device(owner).open_to(reader); });
  open_imports_to(reader, owner);
}

}  // namespace lowtide::adapter
