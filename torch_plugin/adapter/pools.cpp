// CUDA graph pools, torch.cuda.MemPool, and the checkpoints that graph trees take.
#include <c10/cuda/CUDAFunctions.h>

#include "adapter/allocator.h"
#include "adapter/errors.h"
#include "adapter/operators.h"
#include "adapter/tagging.h"

namespace lowtide::adapter {
namespace {

class BorrowedFrom final : public SegmentSource {
 public:
  explicit BorrowedFrom(SubAllocator allocator)
      : allocator_(std::move(allocator)) {}  // NOLINT(performance-move-const-arg)

  Address allocate(size_t size, StreamHandle stream) override {
    return address_of(allocator_->raw_alloc_with_stream(size, stream));
  }
  void free(Address segment) override { allocator_->raw_delete(pointer_to(segment)); }

 private:
  SubAllocator allocator_;
};

struct SavedPool final : native::AllocatorState {
  explicit SavedPool(Checkpoint checkpoint) : checkpoint(std::move(checkpoint)) {}
  Checkpoint checkpoint;
};

c10::DataPtr owning(Address block, c10::DeviceIndex index) {
  return {pointer_to(block), pointer_to(block), &free_block, c10::Device(c10::kCUDA, index)};
}

}  // namespace

void Allocator::beginAllocateToPool(c10::DeviceIndex index, c10::MempoolId_t pool,
                                    std::function<bool(cudaStream_t)> filter) {
  // A scope need not mean a capture, and before 2.13 nothing says which does. But only a capture's scope
  // begins with a filter that refuses the caller's own stream: it accepts streams once they are capturing.
  // A conditional node's scope begins inside its parent's capture.
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(index);
  const bool is_capture =
      !filter(stream) || c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  translating([&] {
    device(index).begin_pool_scope(pool, std::move(filter),
                                   is_capture ? std::optional(stream) : std::nullopt);
  });
  note_graphs(device(index), index);
}

void Allocator::endAllocateToPool(c10::DeviceIndex index, c10::MempoolId_t pool) {
  translating([&] { device(index).end_pool_scope(pool, c10::cuda::getCurrentCUDAStream(index)); });
}

void Allocator::createOrIncrefPool(c10::DeviceIndex index, c10::MempoolId_t pool, SubAllocator source) {
  // Given this very allocator, a pool has nothing to borrow.
  const bool borrows = source != nullptr && &*source != this;
  translating(
      [&] { device(index).use_pool(pool, borrows ? std::make_shared<BorrowedFrom>(source) : nullptr); });
}

void Allocator::releasePool(c10::DeviceIndex index, c10::MempoolId_t pool) {
  translating([&] { device(index).release_pool(pool); });
  note_graphs(device(index), index);
}

int Allocator::getPoolUseCount(c10::DeviceIndex index, c10::MempoolId_t pool) {
  return translating([&] { return device(index).pool_uses(pool); });
}

void Allocator::setUseOnOOM(c10::DeviceIndex index, c10::MempoolId_t pool LOWTIDE_SINCE_2_11(bool lends)) {
#if !LOWTIDE_TORCH_SINCE(11)
  const bool lends = true;
#endif
  translating([&] { device(index).set_pool_lends(pool, lends); });
}

void Allocator::setNoSplit(c10::DeviceIndex index, c10::MempoolId_t pool) {
  translating([&] { device(index).forbid_splitting(pool); });
}

std::shared_ptr<native::AllocatorState> Allocator::getCheckpointState(c10::DeviceIndex index,
                                                                      c10::MempoolId_t pool) {
  return std::make_shared<SavedPool>(translating([&] { return device(index).checkpoint(pool); }));
}

native::CheckpointDelta Allocator::setCheckpointPoolState(c10::DeviceIndex index,
                                                          std::shared_ptr<native::AllocatorState> state) {
  const auto* saved = dynamic_cast<const SavedPool*>(state.get());
  TORCH_CHECK(saved != nullptr, "This checkpoint was not made by Lowtide.");
  const History::Stack stack(native::RecordContext::STATE);
  native::CheckpointDelta delta;
  for (const Address block : translating([&] {
         const Label label = current_label();
         return device(index).restore(saved->checkpoint, &label);
       })) {
    delta.ptrs_freed.push_back(pointer_to(block));
  }
  for (const BlockView& block : saved->checkpoint.blocks)
    delta.dataptrs_allocd.push_back(owning(block.span.begin, index));
  return delta;
}

bool Allocator::checkPoolLiveAllocations(c10::DeviceIndex index, c10::MempoolId_t pool,
                                         const std::unordered_set<void*>& expected) {
  const std::vector<BlockView> live = translating([&] { return device(index).checkpoint(pool); }).blocks;
  return live.size() == expected.size() && std::all_of(live.begin(), live.end(), [&](const BlockView& block) {
           return expected.contains(pointer_to(block.span.begin));
         });
}

#if LOWTIDE_HAS_CAPTURE_MARKS
c10::DataPtr Allocator::allocateWithAddress(size_t bytes, void* address) {
  if (bytes == 0) return allocate(0);
  const c10::DeviceIndex index = c10::cuda::current_device();
  const Label label = current_label();
  const Request request{bytes, c10::cuda::getCurrentCUDAStream(index), &label};
  const History::Stack stack(native::RecordContext::STATE);
  const auto [block, refusal] =
      translating([&] { return device(index).allocate_at(address_of(address), request); });
  if (refusal) throw_out_of_memory(device(index), *refusal, request);
  return owning(block, index);
}
#endif

#if LOWTIDE_HAS_SEGMENT_RESTORING
// Chunks have this allocator's own size and are always as shareable as the platform allows.
void Allocator::restoreExpandableSegment(c10::DeviceIndex index, cudaStream_t stream, c10::MempoolId_t pool,
                                         bool is_small, size_t address, size_t reserved,
                                         size_t /*chunk_size*/,
                                         native::Expandable_Segments_Handle_Type /*handle_type*/,
                                         const std::vector<std::pair<size_t, size_t>>& mapped) {
  std::vector<Span> spans;
  spans.reserve(mapped.size());
  for (const auto& [offset, size] : mapped) spans.push_back({Address{address} + offset, size});
  translating([&] {
    device(index).restore_region(pool, is_small ? Scale::kSmall : Scale::kLarge, {Address{address}, reserved},
                                 spans, stream);
  });
}
#endif

}  // namespace lowtide::adapter
