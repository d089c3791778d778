#include "driver/memory.h"

#include <unistd.h>

#include <atomic>

#include "driver/library.h"

namespace lowtide::driver {
namespace {

bool has(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  return LOWTIDE_ENTRY(cuDeviceGetAttribute)(&value, attribute, device) == CUDA_SUCCESS && value != 0;
}

CUmemAllocationProp properties_of(ChunkKind kind) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = kind.device;
  properties.allocFlags.gpuDirectRDMACapable = kind.rdma ? 1 : 0;
  if (kind.shareable) properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  return properties;
}

std::atomic<const SegmentCalls*> runtime_calls{nullptr};
std::atomic<bool> has_been_not_ready{false};

// WSL2 says "not ready" when it cannot make memory resident.
bool obtained(CUresult result, const char* call) {
  if (result == CUDA_ERROR_NOT_READY) has_been_not_ready = true;
  if (result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_NOT_READY) return false;
  check(result, call);
  return true;
}

}  // namespace

std::optional<ChunkKind> advertised_kind(const Gpu& gpu) {
  const CUdevice device = gpu.handle();
  int supported = 0;
  LOWTIDE_CALL(cuDeviceGetAttribute, &supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
               device);
  if (supported == 0) return std::nullopt;
  return ChunkKind{.device = gpu.ordinal(),
                   .rdma = has(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
                   .shareable = has(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)};
}

size_t granularity(ChunkKind kind) {
  const CUmemAllocationProp properties = properties_of(kind);
  size_t bytes = 0;
  LOWTIDE_CALL(cuMemGetAllocationGranularity, &bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  return bytes;
}

std::optional<Span> reserve_addresses(size_t size, Address hint) {
  CUdeviceptr base = 0;
  if (!obtained(LOWTIDE_ENTRY(cuMemAddressReserve)(&base, size, 0, bits(hint), 0), "cuMemAddressReserve")) {
    return std::nullopt;
  }
  return Span{Address{base}, size};
}

void free_addresses(Span span) { LOWTIDE_CALL(cuMemAddressFree, bits(span.begin), span.size); }

std::optional<Chunk> create_chunk(size_t size, ChunkKind kind) {
  const CUmemAllocationProp properties = properties_of(kind);
  CUmemGenericAllocationHandle handle = 0;
  if (!obtained(LOWTIDE_ENTRY(cuMemCreate)(&handle, size, &properties, 0), "cuMemCreate"))
    return std::nullopt;
  return Chunk{handle};
}

void release_chunk(Chunk chunk) { LOWTIDE_CALL(cuMemRelease, static_cast<uint64_t>(chunk)); }

bool map(Span span, Chunk chunk) {
  return obtained(LOWTIDE_ENTRY(cuMemMap)(bits(span.begin), span.size, 0, static_cast<uint64_t>(chunk), 0),
                  "cuMemMap");
}

bool grant_access(Span span, int device) {
  CUmemAccessDesc access{};
  access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  access.location.id = device;
  access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  return obtained(LOWTIDE_ENTRY(cuMemSetAccess)(bits(span.begin), span.size, &access, 1), "cuMemSetAccess");
}

void unmap(Span span) { LOWTIDE_CALL(cuMemUnmap, bits(span.begin), span.size); }

std::optional<Span> allocate_segment(size_t size) {
  if (const SegmentCalls* calls = runtime_calls) {
    void* base = nullptr;
    if (!obtained(static_cast<CUresult>(calls->allocate(&base, size)), "cudaMalloc")) return std::nullopt;
    return Span{address_of(base), size};
  }
  CUdeviceptr base = 0;
  if (!obtained(LOWTIDE_ENTRY(cuMemAlloc)(&base, size), "cuMemAlloc")) return std::nullopt;
  return Span{Address{base}, size};
}

void free_segment(Address address) {
  const SegmentCalls* calls = runtime_calls;
  calls != nullptr ? check(static_cast<CUresult>(calls->free(pointer_to(address))), "cudaFree")
                   : LOWTIDE_CALL(cuMemFree, bits(address));
}

std::optional<Span> allocate_on_host(size_t size) {
  void* base = nullptr;
  constexpr unsigned kFlags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP;
  const CUresult result = LOWTIDE_ENTRY(cuMemHostAlloc)(&base, size, kFlags);
  // A system that will lock no more pages says so in these ways too.
  const bool is_denied = result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_OPERATING_SYSTEM;
  if (is_denied || !obtained(result, "cuMemHostAlloc")) return std::nullopt;
  return Span{address_of(base), size};
}

void free_on_host(Address address) { LOWTIDE_CALL(cuMemFreeHost, pointer_to(address)); }

bool segments_may_overflow() { return has_been_not_ready || access("/dev/dxg", F_OK) == 0; }

void get_segments_from(const SegmentCalls& runtime) { runtime_calls = &runtime; }

}  // namespace lowtide::driver
