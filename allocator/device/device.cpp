#include "device/device.h"

#include <atomic>

#include "base/log.h"
#include "device/expandable_arena.h"
#include "device/fixed_arena.h"
#include "device/miss.h"

namespace lowtide {
namespace {

using Action = TraceEvent::Action;

void warn_once_of_fallback(const std::string& reason) {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  warn("CUDA virtual memory was refused: " + reason +
       ". Using fixed segments, which cannot be defragmented. Set LOWTIDE_CONF=mode:fixed to silence this.");
}

}  // namespace

Device::Device(driver::Gpu& gpu, const Options& options, const Tuning& tuning, const Clock* clock)
    : gpu_(gpu),
      options_(options),
      tuning_(tuning),
      watermark_(tuning, options.headroom),
      ledger_(clock),
      fences_(gpu) {}

Device::~Device() {
  if (card_size_ == 0) return;
  insist([&] {
    const driver::ContextScope scope(gpu_);
    synchronize();
    arenas_ = {};
    pools_ = {};
    fences_.destroy_spare_events();
    deferred_.destroy_spare_events();
  });
}

inline void Device::trace(Action action, const Block& block) const noexcept {
  if (tracer_ == nullptr) [[likely]] {
    return;
  }
  tracer_->on_event({action, {block.address, block.requested}, block.lane->stream, arena_of(block).pool()});
}

inline Block* Device::take_pooled(const Request& request) {
  if (request.bytes > card_size_) return nullptr;  // also until the arenas are open
  const size_t size = round_up(request.bytes, kAlignment);
  blocks_.reserve_one();
  if (pools_.has_scopes()) [[unlikely]] {
    if (const std::shared_ptr<Pool> pool = pools_.route(request.stream))
      return take_from(*pool, identify(request.stream), size);
  }
  Arena& arena = *arenas_[scale_index(size)];
  return arena.take(arena.lane(identify(request.stream)), size);
}

Address Device::admit(Block* block, const Request& request) noexcept {
  const Arena& arena = arena_of(*block);
  block->requested = request.bytes;
  block->used_by_other_streams = false;
  blocks_.insert(block);
  watermark_.on_allocate(arena.is_private() ? 0 : block->size);
  ledger_.on_allocate(block->tag, request.label, block->size);
  statistics_.on_allocate(arena.scale(), block->size, request.bytes);
  trace(Action::kAllocate, *block);
  return block->address;
}

inline void Device::pool(Block* block, Epoch freed_in) noexcept {
  Arena& arena = arena_of(*block);
  statistics_.on_pooled(arena.scale(), block->size, block->requested);
  trace(Action::kPooled, *block);
  blocks_.erase(block);
  arena.give_back(block, freed_in);
}

void Device::retire(Block* block) noexcept {
  const Arena& arena = arena_of(*block);
  watermark_.on_free(arena.is_private() ? 0 : block->size);
  ledger_.on_free(block->tag, block->size);
  statistics_.on_free(arena.scale(), block->size);
  trace(Action::kFree, *block);
  if (block->used_by_other_streams) [[unlikely]] {
    defer(block);
  } else {
    pool(block, fences_.now());
  }
}

// Flattened, a hit or a free is one call with no spills between the layers.
[[gnu::flatten]] Address Device::allocate_pooled(const Request& request) {
  const Lock lock(mutex_);
  Block* block = take_pooled(request);
  return block != nullptr ? admit(block, request) : Address::kNull;
}

Address Device::allocate(const Request& request) {
  Lock lock(mutex_);
  Block* block = take_pooled(request);
  if (block == nullptr) {
    const driver::ContextScope scope(gpu_);
    if (open_arenas() && request.bytes <= card_size_) block = Miss(*this, lock, request).serve();
  }
  if (block != nullptr) return admit(block, request);
  ++statistics_.events.out_of_memory;
  return Address::kNull;
}

[[gnu::flatten]] bool Device::free(Address address) noexcept {
  const Lock lock(mutex_);
  Block* block = blocks_.find(address);
  if (block == nullptr || block->state != BlockState::kLive) return false;
  retire(block);
  return true;
}

bool Device::record_stream(Address address, driver::Gpu& gpu, StreamHandle stream) {
  const Lock lock(mutex_);
  Block* block = blocks_.find(address);
  if (block == nullptr || block->state != BlockState::kLive) return false;
  if (&gpu == &gpu_ && identify(stream) == block->lane->stream) return true;
  deferred_.note_use(address, gpu, stream);
  block->used_by_other_streams = true;
  return true;
}

[[gnu::noinline]] void Device::defer(Block* block) noexcept {
  block->state = BlockState::kDeferred;
  block->freed_in = fences_.now();
  deferred_.defer(block->address, fences_.now(), /*may_record=*/!pools_.is_capturing());
  pool_finished();
}

void Device::collect_deferred() {
  if (pools_.is_capturing()) return;
  deferred_.poll();
  deferred_.on_fence_passed(gpu_, fences_.safe());
  pool_finished();
}

void Device::pool_finished() noexcept {
  deferred_.take_finished([&](Address address) {
    Block* block = blocks_.find(address);
    pool(block, block->freed_in);
  });
}

// The lock stays held, so that afterwards everything that is not live really is idle.
void Device::synchronize() {
  fences_.synchronize();
  deferred_.synchronize();
  pool_finished();
}

bool Device::open_arenas() {
  if (card_size_ != 0 || pools_.is_capturing()) return card_size_ != 0;  // the probe unmaps
  const size_t card_size = gpu_.total_memory();
  if (options_.mode != Mode::kFixed) probe_ = probe_virtual_memory(gpu_);
  if (probe_.verdict == Probe::Verdict::kCardFull) return false;
  if (!probe_.refusal.empty() && probe_.verdict == Probe::Verdict::kRefused)
    warn_once_of_fallback(probe_.refusal);
  probe_.card_size = card_size;
  arenas_ = {make_arena(Scale::kSmall, nullptr), make_arena(Scale::kLarge, nullptr)};
  card_size_ = card_size;
  return true;
}

void Device::open_arenas(Pool& pool) {
  if (pool.arenas[0] == nullptr)
    pool.arenas = {make_arena(Scale::kSmall, &pool), make_arena(Scale::kLarge, &pool)};
}

std::unique_ptr<Arena> Device::make_arena(Scale scale, const Pool* pool) {
  const Arena::Role role{store_, *this, scale, pool != nullptr ? pool->id : PoolId{}};
  if (probe_.verdict != Probe::Verdict::kWorks || (pool != nullptr && !pool->expands)) {
    return std::make_unique<FixedArena>(role, /*borrows=*/pool != nullptr && pool->source != nullptr);
  }
  const bool is_small = scale == Scale::kSmall;
  // Moves leave vacancies between live blocks, so large blocks need several times the card in addresses.
  // Pools never move, and a program may have thousands, which must all fit in the process's 128 TiB.
  const size_t region_size = pool == nullptr ? probe_.card_size * (is_small ? 1 : 4)
                                             : std::min(probe_.card_size, is_small ? kGiB : 32 * kGiB);
  const size_t chunk_size =
      round_up(is_small ? tuning_.small_chunk : tuning_.large_chunk, probe_.granularity);
  auto arena = std::make_unique<ExpandableArena>(
      role, ExpandableArena::Shape{probe_.kind, chunk_size, region_size,
                                   pool == nullptr && options_.mode == Mode::kMoving});
  for (const int peer : peers_) arena->open_to(peer);
  return arena;
}

std::vector<Arena*> Device::all_arenas() const {
  std::vector<Arena*> arenas{arenas_[0].get(), arenas_[1].get()};
  for (const auto& [id, pool] : pools_.all())
    arenas.insert(arenas.end(), {pool->arenas[0].get(), pool->arenas[1].get()});
  std::erase(arenas, nullptr);
  return arenas;
}

void Device::open_to(int peer) {
  const Lock lock(mutex_);
  if (std::find(peers_.begin(), peers_.end(), peer) == peers_.end()) peers_.push_back(peer);
  if (card_size_ == 0) return;
  const driver::ContextScope scope(gpu_);
  for (Arena* arena : all_arenas()) arena->open_to(peer);
}

void Device::set_fraction(double fraction) {
  const Lock lock(mutex_);
  fraction_ = fraction;
}

void Device::set_tracer(Tracer* tracer) {
  const Lock lock(mutex_);
  tracer_ = tracer;
}

size_t Device::limit_locked() const {
  const size_t card_size = card_size_ != 0 ? card_size_ : gpu_.total_memory();
  return std::min(share_of(card_size, fraction_),
                  options_.limit ? options_.limit->of(card_size) : kUnlimited);
}

void Device::on_backed(const Arena& arena, Span span, StreamId stream) noexcept {
  ++statistics_.events.growths;
  statistics_.update(arena.scale(), [&](Counters& counters) {
    counters.reserved_bytes.add(span.size);
    if (!arena.is_expandable()) counters.fixed_segments.add(1);
  });
  if (arena.is_private())
    succeeds([&] { slow_counters_.reserved_by_pool[arena.pool()].add(arena.scale(), span.size); });
  if (tracer_ == nullptr) return;
  tracer_->on_event(
      {arena.is_expandable() ? Action::kMap : Action::kSegmentAllocate, span, stream, arena.pool()});
}

void Device::on_unbacked(const Arena& arena, Span span, StreamId stream) noexcept {
  ++statistics_.events.shrinks;
  statistics_.update(arena.scale(), [&](Counters& counters) {
    counters.reserved_bytes.remove(span.size);
    if (!arena.is_expandable()) counters.fixed_segments.remove(1);
  });
  if (arena.is_private())
    succeeds([&] { slow_counters_.reserved_by_pool[arena.pool()].remove(arena.scale(), span.size); });
  if (tracer_ == nullptr) return;
  tracer_->on_event(
      {arena.is_expandable() ? Action::kUnmap : Action::kSegmentFree, span, stream, arena.pool()});
}

}  // namespace lowtide
