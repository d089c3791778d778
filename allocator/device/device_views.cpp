// What a Device shows of itself.
#include "base/log.h"
#include "device/device.h"
#include "device/expandable_arena.h"

namespace lowtide {

bool Device::has_been_used() const {
  const Lock lock(mutex_);
  return card_size_ != 0;
}

double Device::fraction() const {
  const Lock lock(mutex_);
  return fraction_;
}

size_t Device::limit() const {
  const Lock lock(mutex_);
  return limit_locked();
}

size_t Device::watermark() const {
  const Lock lock(mutex_);
  return card_size_ != 0 ? level(0) : 0;
}

size_t Device::largest_available() {
  const Lock lock(mutex_);
  // cuDNN asks before each search for algorithms, and trims afterwards. That is not the program's habit.
  trim_habit_.forget();
  size_t idle = 0;
  size_t largest_hole = 0;
  if (const Arena* large = arenas_[1].get()) {
    idle = pools_.is_capturing() ? 0 : total_size(large->releasable(Epoch::kEndOfTime));
    large->for_each_free(0, [&](const Block* hole) { largest_hole = std::max(largest_hole, hole->size); });
  }
  const size_t obtainable =
      std::min(gpu_.memory().free + idle, minus_or_zero(limit_locked() + idle, reserved_bytes()));
  return std::max(round_down(obtainable, tuning_.large_chunk), largest_hole);
}

Division Device::division() {
  const Lock lock(mutex_);
  const driver::CardMemory card = gpu_.memory();
  Division division{
      .total = card.total, .allowed = limit_locked(), .live = statistics_.all.live_bytes.current()};
  for (const auto& arena : arenas_) {
    if (arena != nullptr && !pools_.is_capturing())
      division.idle += total_size(arena->releasable(Epoch::kEndOfTime));
  }
  division.pinned = reserved_bytes() - division.live - division.idle;
  division.outside = minus_or_zero(card.total, card.free + reserved_bytes());
  division.usable = std::min(division.allowed, card.total - division.outside);
  return division;
}

std::optional<Backing> Device::backing_of(Address address) const {
  const Lock lock(mutex_);
  const Block* block = blocks_.find(address);
  if (block == nullptr || block->state != BlockState::kLive) return std::nullopt;
  const Arena& arena = arena_of(*block);
  const Span region = arena.region_of(address);
  const Span memory = arena.is_expandable() ? chunks_of(arena).around(block->span()) : region;
  const bool shareable = !arena.is_expandable() || probe_.kind.shareable;
  return Backing{gpu_.ordinal(),
                 block->span(),
                 memory,
                 region,
                 arena.chunk_size(),
                 shareable,
                 arena.serial_of(memory),
                 block->lane->stream,
                 arena.pool(),
                 block->requested};
}

bool Device::with_chunks(Span memory, uint64_t serial,
                         const std::function<void(Span, driver::Chunk)>& visit) {
  if (memory.end() <= memory.begin) return false;
  const Lock lock(mutex_);
  for (const Arena* arena : all_arenas()) {
    if (!arena->is_expandable() || !arena->backs(memory)) continue;
    const ChunkMap& chunks = chunks_of(*arena);
    if (chunks.around(memory) != memory || chunks.serial_of(memory) != serial) return false;
    const driver::ContextScope scope(gpu_);
    chunks.for_each_chunk(memory, [&](const ChunkMap::Mapping& each) { visit(each.span, each.chunk); });
    return true;
  }
  return false;
}

std::vector<SegmentView> Device::segments(const std::function<void()>& also) const {
  const Lock lock(mutex_);
  std::vector<SegmentView> found;
  for (const Arena* arena : all_arenas()) {
    arena->for_each_block([&](const Block* block) {
      if (block->state == BlockState::kVacant) return;
      if (block->previous == nullptr || block->previous->state == BlockState::kVacant) {
        found.push_back({{block->address, 0},
                         arena->region_of(block->address),
                         arena->chunk_size(),
                         arena->scale(),
                         arena->pool(),
                         arena->serial_of(block->span())});
      }
      found.back().span.size += block->size;
      found.back().blocks.push_back({block->span(), block->state == BlockState::kFree ? 0 : block->requested,
                                     block->state, block->lane->stream});
    });
  }
  if (also) also();
  std::sort(found.begin(), found.end(),
            [](const SegmentView& a, const SegmentView& b) { return a.span.begin < b.span.begin; });
  return found;
}

DeviceStatistics Device::statistics() const {
  const Lock lock(mutex_);
  return statistics_;
}

FullStatistics Device::full_statistics() {
  const Lock lock(mutex_);
  std::array<Holding, 2> split;
  for (const Arena* arena : all_arenas()) {
    if (arena->is_expandable()) continue;
    arena->for_each_free(0, [&](const Block* hole) {
      if (hole->previous != nullptr || hole->next != nullptr)
        split.at(static_cast<size_t>(arena->scale())) += {hole->size, 1};
    });
  }
  for (const Scale scale : {Scale::kSmall, Scale::kLarge}) {
    slow_counters_.split_blocks.set(scale, split.at(static_cast<size_t>(scale)).blocks);
    slow_counters_.split_bytes.set(scale, split.at(static_cast<size_t>(scale)).bytes);
  }
  return {statistics_, slow_counters_};
}

void Device::reset_peaks() {
  const Lock lock(mutex_);
  statistics_.reset_peaks();
  slow_counters_.for_each([](Counter& counter) { counter.reset_peak(); });
  ledger_.reset_peak();
}

void Device::reset_totals() {
  const Lock lock(mutex_);
  statistics_.reset_totals();
  slow_counters_.for_each([](Counter& counter) { counter.reset_totals(); });
}

void Device::check_invariants() const {
  const Lock lock(mutex_);
  DeviceStatistics recount;
  for (const Arena* arena : all_arenas()) {
    arena->check_invariants();
    size_t backed = 0;
    arena->for_each_block([&](const Block* block) {
      if (block->state != BlockState::kVacant) backed += block->size;
      if (block->state == BlockState::kVacant || block->state == BlockState::kFree) return;
      LOWTIDE_CHECK(blocks_.find(block->address) == block);
      recount.on_allocate(arena->scale(), block->size, block->requested);
      if (block->state == BlockState::kDeferred) recount.on_free(arena->scale(), block->size);
    });
    LOWTIDE_CHECK_OP(backed, ==, arena->reserved_bytes());
    recount.update(arena->scale(), [&](Counters& counters) { counters.reserved_bytes.add(backed); });
  }
  LOWTIDE_CHECK_OP(blocks_.size(), ==, recount.all.active_blocks.current());
  for (const auto counter :
       {&Counters::live_blocks, &Counters::live_bytes, &Counters::active_blocks, &Counters::active_bytes,
        &Counters::requested_bytes, &Counters::reserved_bytes}) {
    LOWTIDE_CHECK_OP((statistics_.all.*counter).current(), ==, (recount.all.*counter).current());
    LOWTIDE_CHECK_OP((statistics_.by_scale[0].*counter).current(), ==,
                     (recount.by_scale[0].*counter).current());
  }
}

}  // namespace lowtide
