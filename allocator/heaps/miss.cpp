#include "heaps/miss.h"

#include "heaps/release.h"

namespace lowtide {

Miss::Miss(Memory& memory, const Request& request, bool leaves_reserve)
    : memory_(memory),
      size_(memory.size_for(std::min(request.bytes, 2 * SizeClasses::kLargestBlock))),
      handle_(request.stream),
      stream_(identify(request.stream)),
      // The default stream also tells of another library's capture, unless that is on a non-blocking stream.
      stream_is_capturing_(driver::is_capturing(request.stream) ||
                           (stream_ != StreamId::kDefault && driver::is_capturing(nullptr))),
      pool_(memory.pools.route(request.stream)),
      leaves_reserve_(leaves_reserve) {}

Block* Miss::serve(Mutex& mutex) {
  const bool is_over_limit = memory_.meter.live() + size_ > memory_.limit();
  Block* block = nullptr;
  if (is_over_limit || size_ > SizeClasses::kLargestBlock || !memory_.open()) {
    pressure_ = is_over_limit ? Reason::kLimit : Reason::kCardFull;
  } else {
    if (pool_ != nullptr) weigh_pool();
    is_plain_ = memory_.is_plain(pool_.get());
    block = escalate(mutex);
    // It comes in finer sizes than a chunk, and under WSL2 from the host's memory once the card is full.
    if (block == nullptr && pressure_ == Reason::kCardFull && pool_ == nullptr &&
        !std::exchange(is_plain_, true))
      block = carry_out(mutex, {arena().new_site(size_, /*is_tight=*/true)});
  }
  return block;
}

void Miss::weigh_pool() {
  pool_->peak = std::max(pool_->peak, heap().in_use() + size_);
  if (memory_.may_map(*pool_) && heap().reserved() + size_ > Tuning::most_plain(pool_->peak))
    pool_->has_outgrown_segments = true;
}

Block* Miss::escalate(Mutex& mutex) {
  for (Arena* each : heap().arenas()) each->drop_unused_lanes();
  if (is_hopeless()) return nullptr;
  if (pool_ == nullptr) memory_.watermark.settle(size_);
  if (is_plain_ && !is_capturing()) release_past_threshold(mutex, memory_);
  if (is_plain_ && !is_capturing() && pool_ == nullptr) release_outgrown(mutex, memory_, size_);
  if (Block* block = attempt(mutex, Effort::kUsual)) return block;
  if (Block* block = take_from_lenders()) return block;
  if (is_hopeless()) return nullptr;
  if (Block* block = attempt(mutex, Effort::kShortHoles)) return block;
  if (is_capturing()) return nullptr;
  ++memory_.meter.statistics.events.retries;
  ++memory_.meter.statistics.events.synchronizations;
  ++memory_.meter.statistics.waits;
  note(Action::kWait, pressure_, size_);
  release_idle(mutex, memory_);
  if (pool_ != nullptr) release_spare(mutex, memory_, *pool_);
  if (Block* block = attempt(mutex, Effort::kEveryHole)) return block;
  // PyTorch keeps no margins, so they must not be what makes a program fail.
  return pressure_ != Reason::kSubAllocator ? attempt(mutex, Effort::kMargins) : nullptr;
}

Block* Miss::attempt(Mutex& mutex, Effort effort) {
  effort_ = effort;
  for (bool may_wait = memory_.may_disturb() && !is_capturing();; may_wait = false) {
    if (Block* block = take_what_is_safe()) return block;
    const Plan plan = make_plan(memory_.fences.safe());
    const size_t gain = gain_from_waiting(plan);
    const std::optional<Epoch> fence = may_wait && gain > 0 ? memory_.fences.take() : std::nullopt;
    if (fence && memory_.fences.has_passed(*fence)) continue;

    const size_t avoidable = std::min(plan.excess, plan.reclaimed + (fence ? gain : 0));
    if (avoidable > 0 && !was_refused() && memory_.watermark.can_buy(avoidable) &&
        plan.site.needed <= room_for_headroom()) {
      return buy(mutex, plan, avoidable);
    }
    if (fence) {
      wait(mutex, *fence, gain);
      continue;
    }
    Block* block = carry_out(mutex, plan);
    if (block != nullptr && plan.unmet() > 0 && !was_refused())
      note(Action::kGrow, gain > 0 ? Reason::kNoFence : Reason::kNothingIdle, plan.unmet());
    return block;
  }
}

Block* Miss::take_what_is_safe() {
  if (!is_capturing()) memory_.collect();
  if (pool_ != nullptr) return memory_.take_from(*pool_, stream_, size_);
  adopt(arena().lane(stream_), memory_.search(memory_.fences.safe()));
  return heap().take(stream_, size_, is_plain_);
}

Block* Miss::take_from_lenders() {
  for (const auto& [id, lender] : memory_.pools.all()) {
    if (pool_ != nullptr || !lender->lends_when_out_of_memory) continue;
    if (Block* block = memory_.take_from(*lender, stream_, size_)) return block;
  }
  return nullptr;
}

Miss::Plan Miss::make_plan(Epoch safe) const {
  Search search = memory_.search(safe);
  search.effort = effort_;
  Arena& own = arena();
  Plan plan;
  if (pool_ != nullptr && !pool_->splits) {
    plan.site = own.new_site(round_up(size_, kPage), /*is_tight=*/true);
  } else if (is_plain_ && memory_.surroundings.torch.oversize != kUnlimited) {
    plan.site = own.new_site(size_, was_refused());  // Any hole that it may have was a hit.
  } else {
    // A pool's streams share nothing, so that one graph's growth leaves another's layout alone.
    const Search for_site = pool_ != nullptr ? Search{.own_regions_only = true} : search;
    plan.site = find_site(own.lane(stream_), own.grain(), size_, for_site)
                    .value_or(own.new_site(size_, was_refused()));
  }
  if (is_capturing()) return plan;
  plan.excess = plan.site.needed - allowance(plan.site.needed);
  if (memory_.options.mode != Mode::kMoving || !(memory_.may_disturb() || effort_ >= Effort::kEveryHole))
    return plan;

  // Its own arena comes first: chunks taken from another band are likely to be wanted back.
  std::vector<Arena*> sources = memory_.ordinary->arenas();
  std::stable_partition(sources.begin(), sources.end(), [&](const Arena* source) { return source == &own; });
  for (Arena* source : sources) {
    if (source->category().is_plain) continue;  // Freeing a segment would wait for the device.
    const Span except = source == &own ? own.grain().chunks_under(plan.site.place.span) : Span{};
    std::vector<Idle> idle = find_idle(*source, source->grain(), plan.unmet(), search, except);
    plan.reclaimed += total_size(idle);
    if (!idle.empty()) plan.reclaims.emplace_back(source, std::move(idle));
  }
  return plan;
}

// How much of what a site needs may be created with no thought of reclaiming.
size_t Miss::allowance(size_t needed) const {
  if (was_refused()) return 0;
  const size_t reserved = memory_.ordinary->reserved();
  size_t room = pool_ != nullptr ? needed : minus_or_zero(memory_.watermark.base_level(size_), reserved);
  const size_t with_bought = minus_or_zero(memory_.watermark.level(size_), reserved);
  if (room < needed && with_bought > room) room = std::max(room, std::min(with_bought, room_for_headroom()));
  return room >= needed ? needed : round_down(room, std::max(arena().grain().chunk, kPage));
}

size_t Miss::room_for_headroom() const {
  const driver::CardMemory card = memory_.gpu.memory_with_page_cache();
  return std::min(minus_or_zero(card.free, Tuning::spared(card.total)), memory_.room_within_limit());
}

// How much less would be created if everything that has been freed were safe.
size_t Miss::gain_from_waiting(const Plan& plan) const {
  if (plan.unmet() == 0) return 0;
  const size_t deferred = deferred_that_may_serve();
  const bool deferred_may_serve = deferred >= std::min(size_, std::max(arena().grain().chunk, kPage));
  const size_t gain = minus_or_zero(plan.unmet(), make_plan(Epoch::kEndOfTime).unmet());
  return std::min(plan.unmet(), gain + (deferred_may_serve ? deferred : 0));
}

// A pool's blocks come back only to that pool's stream.
size_t Miss::deferred_that_may_serve() const {
  size_t bytes = pool_ != nullptr ? arena().lane(stream_).deferred : 0;
  for (const Arena* each : memory_.ordinary->arenas()) {
    for (const auto& [stream, lane] : each->lanes()) bytes += lane.deferred;
  }
  return bytes;
}

// A request that would not fit even in all idle memory flushes nothing, so that probing for a size is cheap.
bool Miss::is_hopeless() {
  const size_t lacking = minus_or_zero(size_, memory_.meter.reserved() - memory_.meter.live());
  if (!memory_.supply.returned.empty() || may_be_created(lacking) || driver::segments_may_overflow())
    return false;
  pressure_ = Reason::kCardFull;
  return true;
}

// Creating many chunks only to find the card full would take longer than asking first.
bool Miss::may_be_created(size_t bytes) const {
  const size_t reserve = leaves_reserve_ && bytes > 0 ? Tuning::kernel_reserve(memory_.card_size, size_) : 0;
  if (reserve > 0) return memory_.supply.can_create(memory_.gpu, bytes + reserve);
  constexpr size_t kMany = 16;
  const size_t chunk = arena().grain().chunk;
  const bool is_in_doubt = bytes > (pressure_ == Reason::kCardFull ? 0 : kMany * chunk);
  return chunk == 0 || !is_in_doubt || memory_.supply.can_create(memory_.gpu, bytes);
}

void Miss::wait(Mutex& mutex, Epoch fence, size_t gain) {
  ++memory_.meter.statistics.waits;
  note(Action::kWait, pressure_, gain);
  const std::chrono::duration<double, std::micro> lost = memory_.fences.wait(mutex, fence);
  memory_.watermark.pay_rent(static_cast<double>(memory_.tuning.prices.wait) + lost.count());
}

Block* Miss::buy(Mutex& mutex, const Plan& plan, size_t bytes) {
  Block* block = carry_out(mutex, {plan.site});
  if (block == nullptr) return nullptr;
  note(Action::kBuy, Reason::kDebt, bytes);
  memory_.watermark.buy(bytes, memory_.ordinary->reserved(), size_);
  // If another stream could adopt it, this one would be left waiting as before.
  block->lane->keeps += plan.excess;
  return block;
}

Block* Miss::carry_out(Mutex& mutex, const Plan& plan) {
  Arena& own = arena();
  const size_t chunk = own.grain().chunk;
  const size_t growth = minus_or_zero(plan.site.needed, plan.reclaimed);
  const auto refused = [&](Reason reason) {
    pressure_ = reason;
    return nullptr;
  };
  if (growth > memory_.room_within_limit()) return refused(Reason::kLimit);
  if (!may_be_created(growth)) return refused(Reason::kCardFull);

  const Finally afterwards([&] { memory_.supply.release(); });
  for (const auto& [source, idle] : plan.reclaims) {
    source->give_up(idle);
    const bool moves = source->grain().chunk == chunk;
    const size_t count = total_size(idle) / source->grain().chunk;
    memory_.meter.statistics.moves += moves ? count : 0;
    note(moves ? Action::kMove : Action::kRecreate, pressure_, total_size(idle));
    const Prices& prices = memory_.tuning.prices;
    memory_.watermark.pay_rent(static_cast<double>(count * (moves ? prices.move : prices.recreate)));
  }
  memory_.supply.release(/*except_size=*/chunk);
  if (Block* block = own.build(mutex, plan.site, handle_, is_capturing())) return block;
  return refused(pool_ != nullptr && pool_->source != nullptr ? Reason::kSubAllocator : Reason::kCardFull);
}

}  // namespace lowtide
