#include "device/device.h"

#include "heaps/miss.h"
#include "heaps/release.h"

namespace lowtide {

Device::~Device() {
  if (!memory_.ordinary) return;
  try_twice([this] {
    const Lock lock(mutex_);
    const driver::ContextScope scope(gpu_);
    pager_.reset();
    memory_.synchronize(mutex_);
    memory_.pools = {};
    memory_.ordinary.reset();
    memory_.spilled.reset();
    memory_.supply.release();
    release_idle(mutex_, memory_);
  });
}

inline Address Device::admit(Block* block, const Request& request) noexcept {
  blocks_.insert(block);
  if (listener_ != nullptr) block->ticket = listener_->on_allocate(block->span(), request.context);
  memory_.hand_out(block, request.bytes);
  return block->address;
}

inline void Device::retire(Block* block) noexcept {
  if (pager_ != nullptr && pager_->follows(*block)) [[unlikely]] {
    pager_->on_free(block);
  }
  blocks_.erase(block);
  if (listener_ != nullptr) listener_->on_free(block->ticket);
  memory_.give_back(block);
}

Refusal Device::refusal_of(Reason reason, const Request& request) const {
  if (listener_ != nullptr) listener_->on_shortage();
  return {reason, request.bytes, usage_of(memory_)};
}

Allocation Device::refuse(const Refusal& refusal) {
  ++memory_.meter.statistics.events.out_of_memory;
  memory_.decisions.note(Action::kRefuse, refusal.reason, refusal.requested, refusal.requested);
  if (listener_ != nullptr) listener_->on_refusal();
  return {.refusal = refusal};
}

// Flattened, a hit or a free is one call with no spills between the layers.
[[gnu::flatten]] Address Device::allocate_pooled(const Request& request) {
  const Lock lock(mutex_);
  Block* block = memory_.take(request);
  return block != nullptr ? admit(block, request) : Address::kNull;
}

Allocation Device::allocate(const Request& request, const Resorts& resorts) {
  const Lock lock(mutex_);
  bool may_collect = resorts.free_garbage != nullptr;
  const auto is_a_search = [&]() LOWTIDE_UNCHECKED {
    return memory_.options.spill != 0 && resorts.is_a_search && unlocked(mutex_, resorts.is_a_search);
  };
  const auto may_page = [&]() LOWTIDE_UNCHECKED {
    return !is_a_search() && !obstacle_to_spilling(memory_, request);
  };
  const Finally afterwards([&, spills = memory_.meter.statistics.spills]() LOWTIDE_UNCHECKED {
    if (resorts.on_spill && memory_.meter.statistics.spills != spills) unlocked(mutex_, resorts.on_spill);
  });
  for (bool may_spill = memory_.options.spill != 0;;) {
    if (Block* block = memory_.take(request)) return {admit(block, request)};
    const driver::ContextScope scope(gpu_);
    Pager* const pager = may_spill ? pager_.get() : nullptr;
    if (Block* block = pager != nullptr ? pager->before_miss(request, may_page) : nullptr)
      return {admit(block, request)};
    const size_t reserve = may_spill ? kernel_reserve_for(memory_, request) : 0;
    Miss miss(memory_, request, {.reserve = reserve});
    if (Block* block = miss.serve(mutex_)) return {admit(block, request)};
    Refusal refusal = refusal_of(miss.reason(), request);
    const auto collects = [&]() LOWTIDE_REQUIRES(mutex_) {
      return std::exchange(may_collect, false) &&
             unlocked(mutex_, [&] { return resorts.free_garbage(refusal); });
    };
    // A long step spills hundreds of times, and one look for garbage is enough.
    if (!(resorts.step_has_spilled && resorts.step_has_spilled()) && collects()) continue;
    if (pager != nullptr && may_page() && pager->after_refusal(request)) continue;
    if (const Address spilled = try_spilling(request, is_a_search(), refusal); spilled != Address::kNull)
      return {spilled};
    if (pager != nullptr && pager->drop_host_copies()) continue;
    may_spill = false;  // so the request may have the reserve
    if (reserve == 0 && !collects()) return refuse(refusal);
  }
}

Address Device::try_spilling(const Request& request, bool is_a_search, Refusal& refusal) {
  const std::optional<Obstacle> obstacle =
      is_a_search ? Obstacle::kSearch : obstacle_to_spilling(memory_, request);
  refusal.to_spilling = obstacle.value_or(Obstacle::kOff);
  if (obstacle || memory_.options.spill == 0 || !memory_.open()) return Address::kNull;
  Block* block = spill(mutex_, memory_, request, refusal.to_spilling);
  if (block == nullptr) return Address::kNull;
  const Address address = admit(block, request);
  memory_.decisions.note(Action::kSpill, refusal.reason, block->size, request.bytes);
  if (listener_ != nullptr)
    listener_->on_move(block->ticket, address, true, memory_.meter.statistics.spilled_bytes.current());
  if (pager_ != nullptr) pager_->summarise();
  return address;
}

[[gnu::flatten]] bool Device::free(Address address) noexcept {
  const Lock lock(mutex_);
  Block* block = blocks_.find(address);
  if (block != nullptr) retire(block);
  return block != nullptr;
}

bool Device::record_stream(Address address, driver::Gpu& gpu, StreamHandle stream) {
  const Lock lock(mutex_);
  Block* block = blocks_.find(address);
  if (block == nullptr) return false;
  if (&gpu == &gpu_ && identify(stream) == block->lane->stream) return true;
  // Only a pool's block can be one that the capture made, and that no running work has seen.
  const Category& category = arena_of(*block).category();
  const bool may_be_captured = memory_.captures.any_open() && category.pool != PoolId{} &&
                               !category.is_on_host() && identify(stream) != StreamId::kDefault;
  if (pager_ != nullptr) pager_->on_second_stream(block);
  memory_.deferred.note_use(block, gpu, stream, may_be_captured);
  block->used_by_other_streams = true;
  return true;
}

void Device::trim(PoolId only) {
  const Lock lock(mutex_);
  if (memory_.captures.any_open()) return;
  ++memory_.meter.statistics.events.synchronizations;
  if (only == PoolId{}) memory_.watermark.forget_peak(), memory_.peak_when_segments_went = 0;
  std::optional<driver::ContextScope> scope;  // A device that was never used must get no context.
  if (memory_.ordinary) scope.emplace(gpu_);
  // PyTorch keeps no margins, and whoever empties the cache wants the memory for a neighbour.
  release_idle(mutex_, memory_, only, Effort::kMargins);
  if (only != PoolId{}) return;
  if (pager_ != nullptr) pager_->drop_host_copies();
  release_spilled(mutex_, memory_);
}

void Device::release_unneeded() {
  const Lock lock(mutex_);
  if (!memory_.ordinary) return;
  const driver::ContextScope scope(gpu_);
  lowtide::release_unneeded(mutex_, memory_);
}

void Device::release_spilled_if_idle() {
  const Lock lock(mutex_);
  if (!memory_.spilled || memory_.spilled->reserved() == 0) return;
  const driver::ContextScope scope(gpu_);
  if (pager_ != nullptr && memory_.ticks_since_a_spill + 1 >= Watermark::kTicks) pager_->drop_host_copies();
  lowtide::release_spilled_if_idle(mutex_, memory_);
}

bool Device::has_finished(Epoch then, Patience patience) {
  const Lock lock(mutex_);
  if (!gpu_.has_context()) return true;
  const driver::ContextScope scope(gpu_);
  if (memory_.captures.any_open() || driver::is_capturing(nullptr)) return false;
  Fences& fences = memory_.fences;
  fences.poll();
  if (fences.safe() < then && patience == Patience::kEndless) memory_.synchronize(mutex_);
  const bool is_covered = fences.now() > then && fences.in_flight() > 0;
  if (fences.safe() < then && (patience == Patience::kDeadline || !is_covered)) {
    const std::optional<Epoch> fence = fences.take();
    if (fence && patience == Patience::kDeadline) fences.wait(mutex_, *fence);
  }
  return fences.safe() >= then && !memory_.captures.any_open();
}

void Device::begin_pool_scope(PoolId id, Pools::Filter filter, std::optional<StreamHandle> capturing) {
  const Lock lock(mutex_);
  if (capturing && pager_ != nullptr) pager_->before_capture();
  memory_.begin_scope(mutex_, id, std::move(filter), capturing);
}

std::vector<Address> Device::restore(const Checkpoint& checkpoint, const void* context) {
  const Lock lock(mutex_);
  std::vector<Address> freed;
  for (Block* block : prepare_restore(mutex_, memory_, checkpoint)) {
    freed.push_back(block->address);
    retire(block);
  }
  Block* last = nullptr;
  for (const BlockView& block : checkpoint.blocks) {
    last = revive(*memory_.pools.at(checkpoint.pool), block, last);
    admit(last, {.bytes = block.requested, .context = context});
  }
  return freed;
}

Allocation Device::allocate_at(Address address, const Request& request) {
  const Lock lock(mutex_);
  const driver::ContextScope scope(gpu_);
  if (Block* block = place_at(mutex_, memory_, address, request)) return {admit(block, request)};
  return refuse(
      refusal_of(request.bytes > memory_.room_within_limit() ? Reason::kLimit : Reason::kCardFull, request));
}

void Device::restore_region(PoolId id, Scale scale, Span region, const std::vector<Span>& mapped,
                            StreamHandle stream) {
  const Lock lock(mutex_);
  const driver::ContextScope scope(gpu_);
  lowtide::restore_region(memory_, id, scale, region, mapped, identify(stream));
}

void Device::reset_peaks() {
  const Lock lock(mutex_);
  memory_.meter.for_each([](Counter& counter) { counter.reset_peak(); });
}

std::optional<Backing> Device::backing_of(Address address) const {
  const Lock lock(mutex_);
  const Block* block = blocks_.find(address);
  return block != nullptr ? std::optional(lowtide::backing_of(memory_, *block)) : std::nullopt;
}

std::vector<SegmentView> Device::segments(const std::function<void()>& also) const {
  const Lock lock(mutex_);
  if (also) also();
  return segments_of(memory_);
}

bool Device::with_chunks(Span span, uint64_t serial,
                         const std::function<void(const std::vector<ChunkView>&)>& use) const {
  const Lock lock(mutex_);
  const std::vector<ChunkView> chunks = chunks_behind(memory_, span, serial);
  if (chunks.empty()) return false;
  const driver::ContextScope scope(gpu_);
  use(chunks);
  return true;
}

std::vector<int> Device::descriptors_behind(Address block) {
  const Lock lock(mutex_);
  const driver::ContextScope scope(gpu_);
  const Block& live = *blocks_.find(block);
  return arena_of(live).chunks()->descriptors(outer(live.span(), arena_of(live).grain().chunk));
}

void Device::check_invariants() const {
  const Lock lock(mutex_);
  lowtide::check_invariants(memory_);
  LOWTIDE_CHECK_OP(blocks_.size(), ==, memory_.meter.statistics.all.live_blocks.current());
  blocks_.for_each([](const Block& block) { LOWTIDE_CHECK_OP(block.state, ==, BlockState::kLive); });
}

}  // namespace lowtide
