// Lowtide as PyTorch's CUDA allocator. It translates, and decides nothing. Each group of methods below has a
// source file of its own.
#pragma once

#include <atomic>

#include "adapter/history.h"
#include "adapter/out_of_memory.h"
#include "adapter/torch_versions.h"
#include "process/process.h"

namespace lowtide::adapter {

// The deleter of every block: PyTorch compares deleters by address.
void free_block(void* pointer);
bool owns(void* block);

class Allocator final : public native::CUDAAllocator {
 public:
  // allocator.cpp
  std::string name() override { return "lowtide"; }
  void init(int device_count) override;
  bool initialized() override { return device_count_ > 0; }
  c10::DataPtr allocate(size_t bytes) override;
  void* raw_alloc(size_t bytes) override;
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override;
  void raw_delete(void* pointer) override;
  c10::DeleterFnPtr raw_deleter() const override { return &free_block; }
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override;
  void enable(bool caching) override { caching_ = caching; }
  bool isEnabled() const override { return caching_; }
  void emptyCache(c10::MempoolId_t pool) override;
  double getMemoryFraction(c10::DeviceIndex device) override;
  void setMemoryFraction(double fraction, c10::DeviceIndex device) override;
  void cacheInfo(c10::DeviceIndex device, size_t* largest) override;
  void* getBaseAllocation(void* pointer, size_t* size) override;
  void attachOutOfMemoryObserver(native::OutOfMemoryObserver observer) override {
    add_observer(std::move(observer));
  }
#if LOWTIDE_HAS_OOM_REJECTION
  void attachOomRejectionObserver(native::OomRejectionObserver observer) override {
    add_rejection_observer(std::move(observer));
  }
#endif

  // copies.cpp
  void copy_data(void* to, const void* from, size_t bytes) const override;
#if LOWTIDE_HAS_ORDERED_CLONES
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* pointer) const override;
#endif
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool peer_access) override;
  void enablePeerAccess(c10::DeviceIndex reader, c10::DeviceIndex owner) override;

  // statistics.cpp
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override;
  void resetAccumulatedStats(c10::DeviceIndex device) override;
  void resetPeakStats(c10::DeviceIndex device) override;

  // pools.cpp
  void beginAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override;
  void endAllocateToPool(c10::DeviceIndex device, c10::MempoolId_t pool) override;
  void createOrIncrefPool(c10::DeviceIndex device, c10::MempoolId_t pool, SubAllocator source) override;
  void releasePool(c10::DeviceIndex device, c10::MempoolId_t pool) override;
  int getPoolUseCount(c10::DeviceIndex device, c10::MempoolId_t pool) override;
  void setUseOnOOM(c10::DeviceIndex device, c10::MempoolId_t pool LOWTIDE_SINCE_2_11(bool lends)) override;
  void setNoSplit(c10::DeviceIndex device, c10::MempoolId_t pool) override;
  std::shared_ptr<native::AllocatorState> getCheckpointState(c10::DeviceIndex device,
                                                             c10::MempoolId_t pool) override;
  native::CheckpointDelta setCheckpointPoolState(c10::DeviceIndex device,
                                                 std::shared_ptr<native::AllocatorState> state) override;
  bool checkPoolLiveAllocations(c10::DeviceIndex device, c10::MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override;
#if LOWTIDE_HAS_CAPTURE_MARKS
  void markCaptureBegin(c10::DeviceIndex index) override { device(index).mark_capture(true); }
  void markCaptureEnd(c10::DeviceIndex index) override { device(index).mark_capture(false); }
  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override;
#endif
#if LOWTIDE_HAS_CAPTURE_QUERY
  bool isCaptureContext(c10::DeviceIndex index) override {
    return initialized() && device(index).has_open_capture() && CUDAAllocator::isCaptureContext(index);
  }
#endif
#if LOWTIDE_HAS_SEGMENT_RESTORING
  void restoreExpandableSegment(c10::DeviceIndex device, cudaStream_t stream, c10::MempoolId_t pool,
                                bool is_small, size_t address, size_t reserved, size_t chunk_size,
                                native::Expandable_Segments_Handle_Type handle_type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override;
#endif

  // snapshot.cpp
  native::SnapshotInfo snapshot(c10::MempoolId_t pool LOWTIDE_SINCE_2_11(bool with_traces)) override;
  std::vector<native::StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex device) override;
  void recordHistory(bool enabled, native::CreateContextFn recorder, size_t most_entries,
                     native::RecordContext when,
                     bool clear LOWTIDE_SINCE_2_11(const std::vector<std::string>& skipped)) override;
  void attachAllocatorTraceTracker(native::AllocatorTraceTracker tracker) override;
  bool isHistoryEnabled() override { return history().is_on(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& metadata) override;
  void pushCompileContext(std::string& context) override {
    thread_notes().compile_contexts.push_back(context);
  }
  void popCompileContext() override;
  void setUserMetadata(const std::string& metadata) override { thread_notes().user_metadata = metadata; }
  std::string getUserMetadata() override { return thread_notes().user_metadata; }
#if LOWTIDE_HAS_CONTEXT_FOR_POINTER
  Context getContextForPointer(const void* pointer) override {
    return history().context_within(address_of(pointer));
  }
#endif
#if LOWTIDE_HAS_ANNOTATIONS
  bool supportsUserMetadata() override { return true; }
  void annotateMemory(const void* pointer, const std::string& metadata) override;
#endif

  // sharing.cpp
  native::ShareableHandle shareIpcHandle(void* pointer) override;
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override;

 private:
  Device& device(c10::DeviceIndex index) const;
  void* allocate_block(c10::DeviceIndex index, size_t bytes, cudaStream_t stream, const void* caller);
  void attach_tracers();

  std::atomic<c10::DeviceIndex> device_count_{0};
  std::atomic<bool> caching_{true};
};

}  // namespace lowtide::adapter
