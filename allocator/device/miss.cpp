#include "device/miss.h"

#include <chrono>
#include <thread>

#include "device/expandable_arena.h"
#include "device/fixed_arena.h"

namespace lowtide {

Device::Miss::Miss(Device& device, Lock& lock, const Request& request)
    : device_(device),
      lock_(lock),
      size_(round_up(request.bytes, kAlignment)),
      stream_(request.stream),
      stream_id_(identify(request.stream)),
      stream_is_capturing_(driver::is_capturing(request.stream)),
      pool_(device.pools_.route(request.stream)),
      arena_(choose_arena()) {}

Arena& Device::Miss::choose_arena() {
  if (pool_ != nullptr) device_.open_arenas(*pool_);
  return *(pool_ != nullptr ? pool_->arenas : device_.arenas_)[device_.scale_index(size_)];
}

Block* Device::Miss::serve() {
  // A request that cannot fit fails at once and flushes nothing, so that catching it and retrying is cheap.
  if (device_.statistics_.all.live_bytes.current() + size_ > device_.limit_locked()) return nullptr;
  arena_.drop_unused_lanes();
  if (Block* block = take_what_became_safe()) return block;
  if (Block* block = pool_ != nullptr ? grow() : grow_or_move(/*may_wait=*/true)) return block;
  if (Block* block = take_from_lenders()) return block;
  return last_resort();
}

Block* Device::Miss::take_what_became_safe() {
  if (!is_capturing()) {
    device_.fences_.poll();
    device_.collect_deferred();
  }
  device_.blocks_.reserve_one();
  if (pool_ != nullptr) return device_.take_from(*pool_, stream_id_, size_);
  const size_t sizeable = device_.tuning_.small_chunk / 8;
  arena_.adopt_slivers(lane(), device_.fences_.safe(), sizeable);
  // Streams that take turns do best with all idle memory in one lane, where it merges. Streams that overlap
  // would only take it all back from each other, so each borrows just what a miss needs.
  if (!device_.watermark_.streams_overlap()) arena_.adopt(lane(), device_.fences_.safe(), sizeable);
  return arena_.take(lane(), size_);
}

Device::Miss::Room Device::Miss::room() const {
  const Watermark& watermark = device_.watermark_;
  const size_t reserved = device_.ordinary_reserved_bytes();
  const driver::CardMemory card = device_.gpu_.memory();
  const size_t at_all = std::min(card.free, minus_or_zero(device_.limit_locked(), device_.reserved_bytes()));
  const size_t for_speed = std::min(at_all, minus_or_zero(card.free, watermark.spared(card.total)));
  const size_t to_base = std::min(at_all, minus_or_zero(watermark.base_level(size_), reserved));
  const size_t to_level = std::min(for_speed, minus_or_zero(device_.level(size_), reserved));
  const size_t to_ceiling = std::min(at_all, minus_or_zero(watermark.ceiling(size_), reserved));
  return {at_all, for_speed, std::max(to_base, to_level), to_ceiling};
}

Plan Device::Miss::plan(Epoch safe, const Room& room) const {
  const size_t least_donor = device_.watermark_.least_donor(size_);
  Plan sparing_crumbs = arena_.plan(lane(), size_, {safe, room.to_watermark, least_donor});
  if (sparing_crumbs.created_bytes <= room.to_ceiling) return sparing_crumbs;
  return arena_.plan(lane(), size_, {safe, room.to_watermark});
}

Block* Device::Miss::carry_out(const Plan& plan, size_t room) {
  if (plan.created_bytes > room) return nullptr;
  device_.blocks_.reserve_one();
  Block* block = arena_.carry_out(plan, lane(), size_);
  if (block != nullptr && plan.long_chunk == 0) device_.statistics_.moves += plan.moved_chunks;
  return block;
}

Block* Device::Miss::grow_or_move(bool may_wait) {
  if (is_capturing()) return grow();
  Watermark& watermark = device_.watermark_;
  Fences& fences = device_.fences_;
  watermark.on_miss(size_);
  Room room = this->room();
  Plan plan = this->plan(fences.safe(), room);

  const size_t shortfall = minus_or_zero(plan.created_bytes + plan.moved_bytes, room.to_watermark);
  if (may_wait && shortfall > 0 && watermark.on_shortfall(size_, shortfall)) {
    room = this->room();
    plan = this->plan(fences.safe(), room);
  }

  if (may_wait && !fences.overdue() && waiting_would_help(plan, room)) {
    if (watermark.should_wait() || plan.created_bytes > room.for_speed) {
      wait_for_fence();
      if (Block* block = take_what_became_safe()) return block;
      return grow_or_move(/*may_wait=*/false);
    }
    // Nobody waits for this fence, but a later miss may find that it has passed.
    if (!fences.in_flight()) fences.take();
    watermark.on_growth_instead_of_wait(plan.created_bytes - room.to_watermark);
  } else if (const std::vector<Place> idle = exchangeable(fences.safe(), plan, room); !idle.empty()) {
    other_arena().release(idle);
    room = this->room();
  }
  plan.long_chunk = long_chunk(plan, room);
  return carry_out(plan, room.at_all);
}

size_t Device::Miss::long_chunk(const Plan& plan, const Room& room) const {
  if (!device_.has_trim_habit() || arena_.scale() != Scale::kLarge) return 0;
  const size_t in_long_chunks =
      chunks_of(arena_).bytes_in_long_chunks() + plan.created_bytes + plan.moved_bytes;
  const size_t longest =
      device_.trim_habit_.longest_chunk(in_long_chunks, device_.watermark_.peak_with(size_),
                                        device_.ordinary_reserved_bytes() + room.for_speed);
  return longest >= 2 * arena_.chunk_size() ? round_down(longest, arena_.chunk_size()) : 0;
}

// Chunks of the other size cannot be moved here, but releasing them pays for creating.
std::vector<Place> Device::Miss::exchangeable(Epoch safe, const Plan& plan, const Room& room) const {
  const size_t excess = minus_or_zero(plan.created_bytes, room.to_watermark);
  if (excess == 0 || !device_.moves_chunks()) return {};
  return other_arena().releasable(safe, excess);
}

bool Device::Miss::waiting_would_help(const Plan& plan, const Room& room) const {
  if (plan.created_bytes <= room.to_watermark) return false;
  if (!device_.deferred_.empty()) return true;
  if (this->plan(Epoch::kEndOfTime, room).created_bytes < plan.created_bytes) return true;
  return exchangeable(device_.fences_.safe(), plan, room).empty() &&
         !exchangeable(Epoch::kEndOfTime, plan, room).empty();
}

// The fence may cover a posted receive that ends only after this host's next send. So the host polls, with
// the lock released and a deadline, and no stream is ever made to wait on it.
void Device::Miss::wait_for_fence() {
  using Clock = std::chrono::steady_clock;
  constexpr auto kEagerly = std::chrono::microseconds(200);
  constexpr auto kNap = std::chrono::microseconds(50);
  const std::chrono::duration<double> deadline(device_.tuning_.wait_deadline_seconds);

  Fences& fences = device_.fences_;
  const std::optional<Epoch> fence = fences.overdue() || is_capturing() ? std::nullopt : fences.take();
  if (!fence) return;
  fences.poll();
  if (fences.safe() >= *fence) return;
  device_.watermark_.on_wait();
  ++device_.statistics_.waits;
  for (const auto start = Clock::now(); fences.safe() < *fence; fences.poll()) {
    const auto waited = Clock::now() - start;
    if (waited > deadline) return fences.give_up_on(*fence);
    lock_.unlock();
    waited < kEagerly ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
    lock_.lock();
    if (is_capturing()) return;
  }
}

Block* Device::Miss::grow() {
  constexpr size_t kPage = 2 * kMiB;
  const bool takes_whole_segment = pool_ != nullptr && !pool_->splits;
  const Epoch safe = pool_ != nullptr ? Epoch::kNeverUsed : device_.fences_.safe();
  Plan plan = takes_whole_segment ? Plan{.created_bytes = round_up(size_, kPage)}
                                  : arena_.plan(lane(), size_, {safe, kUnlimited});
  plan.during_capture = is_capturing();
  const size_t size = takes_whole_segment ? plan.created_bytes : size_;
  if (pool_ != nullptr && pool_->source != nullptr && !plan.site)
    return borrow_segment(plan.created_bytes, size);
  if (plan.created_bytes > room().at_all) return nullptr;
  device_.blocks_.reserve_one();
  return arena_.carry_out(plan, lane(), size);
}

Block* Device::Miss::borrow_segment(size_t segment_size, size_t block_size) {
  if (device_.reserved_bytes() + segment_size > device_.limit_locked()) return nullptr;
  lock_.unlock();
  Address segment = Address::kNull;
  try {
    segment = pool_->source->allocate(segment_size, stream_);
  } catch (...) {
    lock_.lock();
    throw;
  }
  lock_.lock();
  if (segment == Address::kNull) return nullptr;
  device_.blocks_.reserve_one();
  return static_cast<FixedArena&>(arena_).add_segment({segment, segment_size}, lane(), block_size);
}

Block* Device::Miss::take_from_lenders() {
  device_.blocks_.reserve_one();
  for (const auto& [id, lender] : device_.pools_.all()) {
    if (pool_ != nullptr || !lender->lends_when_out_of_memory) continue;
    if (Block* block = device_.take_from(*lender, stream_id_, size_)) return block;
  }
  return nullptr;
}

Block* Device::Miss::last_resort() {
  ++device_.statistics_.events.retries;
  device_.trim_habit_.back_off(device_.watermark_.clock());
  if (Block* block = use_everything_safe(/*device_is_idle=*/false)) return block;
  wait_for_fence();
  if (Block* block = use_everything_safe(/*device_is_idle=*/false)) return block;
  if (is_capturing()) return nullptr;
  ++device_.statistics_.events.synchronizations;
  ++device_.statistics_.waits;
  device_.synchronize();
  return use_everything_safe(/*device_is_idle=*/true);
}

Block* Device::Miss::use_everything_safe(bool device_is_idle) {
  // Freeing a plain segment blocks, so whatever may hold one waits for the very last step.
  if (device_is_idle) device_.release_unused_pools(lock_, {});
  if (Block* block = take_what_became_safe()) return block;
  if (is_capturing()) return grow();

  const Epoch safe = device_.fences_.safe();
  const bool trust_free_figure = !device_is_idle || !device_.gpu_.is_integrated();
  const auto attempt = [&] {
    if (pool_ != nullptr) return grow();
    const size_t within_limit = minus_or_zero(device_.limit_locked(), device_.reserved_bytes());
    return carry_out(arena_.plan(lane(), size_, {.safe = safe, .thorough = true}),
                     trust_free_figure ? room().at_all : within_limit);
  };
  if (pool_ == nullptr) {
    if (Block* block = attempt()) return block;
  }
  // What cannot be moved goes back to the driver: small chunks for a large request and the reverse, and
  // everything idle for a pool, where nothing moves, or where a site may take part of a long chunk.
  if (!device_.arenas_[0]->is_expandable() && !device_is_idle) return nullptr;
  const bool all_could_move =
      device_.moves_chunks() && chunks_of(*device_.arenas_[1]).bytes_in_long_chunks() == 0;
  for (const auto& arena : device_.arenas_) {
    if (arena.get() != &arena_ || !all_could_move) arena->release(arena->releasable(safe));
  }
  return attempt();
}

}  // namespace lowtide
