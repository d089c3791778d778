// How a Device gives idle memory back.
#include "device/device.h"
#include "device/fixed_arena.h"

namespace lowtide {
namespace {

bool has_idle(const Arenas& arenas) {
  return std::any_of(arenas.begin(), arenas.end(), [](const auto& arena) {
    return arena != nullptr && !arena->releasable(Epoch::kEndOfTime).empty();
  });
}

bool is_empty(const Arenas& arenas) {
  return std::all_of(arenas.begin(), arenas.end(),
                     [](const auto& arena) { return arena == nullptr || arena->holds_nothing(); });
}

}  // namespace

void Device::trim(PoolId only) {
  Lock lock(mutex_);
  if (pools_.is_capturing()) return;
  const bool everything = only == PoolId{};
  ++statistics_.events.synchronizations;
  if (card_size_ == 0) return release_unused_pools(lock, only);
  const size_t peak = watermark_.peak_with(0);
  const size_t reserved = ordinary_reserved_bytes();
  if (everything) watermark_.reset();

  const driver::ContextScope scope(gpu_);
  const bool a_pool_has_idle = std::any_of(pools_.all().begin(), pools_.all().end(), [&](const auto& entry) {
    return (everything || entry.first == only) && entry.second->uses == 0 && has_idle(entry.second->arenas);
  });
  if (!deferred_.empty() || a_pool_has_idle || (everything && has_idle(arenas_))) synchronize();
  for (size_t index = 0; everything && index < arenas_.size(); ++index) {
    arenas_[index]->release(arenas_[index]->releasable(fences_.safe()));
    arenas_[index]->drop_unused_lanes();
  }
  if (everything) {
    trim_habit_.on_trim({.clock = watermark_.clock(),
                         .live = watermark_.live(),
                         .peak = peak,
                         .reserved_before = reserved,
                         .reserved_after = ordinary_reserved_bytes(),
                         .limit = limit_locked()});
  }
  fences_.destroy_spare_events();
  deferred_.destroy_spare_events();
  release_unused_pools(lock, only);
}

// Tensors may outlive their pool, which then stays until they have gone. The lock may be released on the way.
void Device::release_unused_pools(Lock& lock, PoolId only, bool with_borrowed) {
  const auto is_unused = [&](const Pool& pool) {
    return pool.uses == 0 && (only == PoolId{} || only == pool.id) && (with_borrowed || !pool.source);
  };
  // What may throw comes first. Borrowed segments stay with their arenas until nothing can lose them.
  for (const auto& [id, pool] : pools_.all()) {
    if (!is_unused(*pool) || pool->arenas[0] == nullptr || pool->unused_since > fences_.safe()) continue;
    for (const auto& arena : pool->arenas) arena->release(arena->releasable(fences_.safe()));
  }
  // A source is listed even if it is owed nothing, so that its life too ends unlocked.
  std::vector<std::pair<std::shared_ptr<SegmentSource>, std::vector<Address>>> borrowed;
  for (auto entry = pools_.all().begin(); entry != pools_.all().end();) {
    const Pool& pool = *entry->second;
    for (size_t index = 0; is_unused(pool) && pool.source && index < pool.arenas.size(); ++index) {
      auto* arena = static_cast<FixedArena*>(pool.arenas[index].get());
      borrowed.emplace_back(pool.source, arena != nullptr ? arena->take_given_up() : std::vector<Address>());
    }
    const bool is_over = is_unused(pool) && is_empty(pool.arenas) && entry->second.use_count() == 1;
    entry = is_over ? pools_.all().erase(entry) : std::next(entry);
  }
  // The counters of pools that have ended stay, as in PyTorch, but not for ever.
  constexpr size_t kMostEnded = 64;
  if (auto& counted = slow_counters_.reserved_by_pool; counted.size() > pools_.all().size() + kMostEnded)
    std::erase_if(counted, [&](const auto& entry) { return !pools_.all().contains(entry.first); });
  if (borrowed.empty()) return;
  lock.unlock();
  for (const auto& owed : borrowed) {
    for (const Address segment : owed.second) succeeds([&] { owed.first->free(segment); });
  }
  borrowed.clear();
  lock.lock();
}

void Device::release_unneeded() {
  Lock lock(mutex_);
  if (card_size_ == 0) return;
  const Watermark::Need need = watermark_.tick();
  const auto excess = [&] { return minus_or_zero(ordinary_reserved_bytes(), need.bytes); };
  // Freeing a plain segment waits for the whole device, which only an idle program can afford.
  if (pools_.is_capturing() || (!arenas_[0]->is_expandable() && !need.is_idle)) return;
  const auto is_unused_and_idle = [&](const auto& entry) {
    return need.is_idle && entry.second->uses == 0 && !entry.second->source && has_idle(entry.second->arenas);
  };
  const auto has_more = [&] {
    return (excess() > 0 && (has_idle(arenas_) || !deferred_.empty())) ||
           std::any_of(pools_.all().begin(), pools_.all().end(), is_unused_and_idle);
  };
  if (!has_more()) return;

  const driver::ContextScope scope(gpu_);
  fences_.poll();
  collect_deferred();
  const auto wanted = [&] { return need.is_idle ? kUnlimited : excess(); };
  for (Arena* arena : {arenas_[1].get(), arenas_[0].get()})
    arena->release(arena->releasable(fences_.safe(), wanted()));
  // A busy stream merges each freed block into its hole, which would then never be safe. So the rest is set
  // aside.
  for (const Place& place : arenas_[1]->releasable(Epoch::kEndOfTime, wanted())) {
    arenas_[1]->hand_over(place.near, place.span, arenas_[1]->lane(StreamId::kNobody));
  }
  // Borrowed segments are returned unlocked, when the program might be beginning a capture.
  if (need.is_idle) release_unused_pools(lock, {}, /*with_borrowed=*/false);
  if (has_more() && !fences_.in_flight() && !pools_.is_capturing()) fences_.take();  // for the next tick
}

}  // namespace lowtide
