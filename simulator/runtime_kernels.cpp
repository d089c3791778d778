// Runtime entry points: kernel launches, which only move the timeline.
#include "entry.h"

using namespace lowtide::sim;

namespace {

struct Dim3 {
  unsigned x, y, z;
};

// The start of cudaLaunchConfig_t.
struct LaunchConfig {
  Dim3 grid, block;
  size_t shared_bytes;
  CUstream stream;
};

// The start of cudaFuncAttributes.
struct FunctionAttributes {
  size_t shared_bytes = 0, constant_bytes = 0, local_bytes = 0;
  int max_threads_per_block = 1024;
  int registers = 32;
  int ptx_version = 90, binary_version = 90;
  int cache_mode = 0;
  int max_dynamic_shared_bytes = 48 << 10;
};

thread_local LaunchConfig pushed_config;

CUresult launch(CUstream stream) {
  return runtime(CALL_NAMED("cudaLaunchKernel"),
                 [&](Machine& m) { m.submit(m.streams.find(stream, m.contexts.bind()), {}); });
}

}  // namespace

extern "C" {

CUresult cudaLaunchKernel(const void*, Dim3, Dim3, void**, size_t, CUstream stream) { return launch(stream); }

CUresult cudaLaunchCooperativeKernel(const void*, Dim3, Dim3, void**, size_t, CUstream stream) {
  return launch(stream);
}

CUresult cudaLaunchKernelExC(const LaunchConfig* config, const void*, void**) {
  return launch(config->stream);
}

// What nvcc makes of kernel<<<...>>>().
CUresult __cudaLaunchKernel(void*, Dim3, Dim3, void**, size_t, CUstream stream) { return launch(stream); }

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, CUstream stream) {
  pushed_config = {grid, block, shared_bytes, stream};
  return 0;
}

CUresult __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, CUstream* stream) {
  *grid = pushed_config.grid;
  *block = pushed_config.block;
  *shared_bytes = pushed_config.shared_bytes;
  *stream = pushed_config.stream;
  return CUDA_SUCCESS;
}

// Data moves when it is queued, so a host function can run at once. It is not kept for a graph's replays.
CUresult cudaLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  CUresult result = launch(stream);
  if (result == CUDA_SUCCESS) function(data);
  return result;
}

CUresult cudaStreamAddCallback(CUstream stream, CUstreamCallback callback, void* data, unsigned) {
  CUresult result = launch(stream);
  if (result == CUDA_SUCCESS) callback(stream, CUDA_SUCCESS, data);
  return result;
}

CUresult cudaFuncGetAttributes(FunctionAttributes* attributes, const void*) {
  *attributes = {};
  return CUDA_SUCCESS;
}

CUresult cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = 2;
  return CUDA_SUCCESS;
}

CUresult cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel, int threads,
                                                                size_t shared_bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}

}  // extern "C"
