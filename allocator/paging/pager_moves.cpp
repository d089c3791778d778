#include "paging/pager.h"

namespace lowtide {

// Beside a library that captures unseen or takes handles, any tensor's address may have been kept.
bool Pager::may_page() const {
  return knows_what_runs_ && !memory_.captures.any_open() && memory_.may_disturb() &&
         !memory_.surroundings.takes_handles && memory_.surroundings.maps_ordinary_memory();
}

bool Pager::may_use(StreamHandle stream) const {
  return lasting_streams_.contains(stream) ||
         program_.life_of(memory_.gpu.ordinal(), stream) != Program::StreamLife::kUnknown;
}

bool Pager::may_graph_have(const Block& block) const {
  return (!memory_.pools.anchored().empty() && block.capture != memory_.captures.serial()) ||
         program_.has_graph_elsewhere(memory_.gpu.ordinal());
}

bool Pager::may_leave(const Page& page) const {
  if (page.storage == nullptr || page.is_exposed || page.holds > 0) return false;
  if (page.taken_until > operators_) return false;
  if (page.is_on_host()) return true;
  const Block& block = *page.block;
  if (may_graph_have(block) || !may_use(page.stream)) return false;
  const bool is_activation = page.uses.role == Role::kActivation;
  if (is_activation ? !page.storage->is_held_by_autograd_alone() : memory_.fences.safe() < watched_from_)
    return false;
  if (!page.keeps_address) return true;
  // It gives only whole chunks. Weights and state lie side by side, and give them together.
  Arena& arena = arena_of(block);
  const bool lies_alone = is_activation || page.uses.role == Role::kGradient;
  return arena.parked() != nullptr && memory_.options.mode == Mode::kMoving &&
         (!lies_alone || block.size >= 2 * arena.grain().chunk);
}

bool Pager::will_return(const Page& page) {
  return page.is_on_host() && page.storage != nullptr && !page.is_exposed &&
         page.storage->points_at(page.block->address);
}

// A graph that has gone may still be writing to it.
bool Pager::may_return(const Page& page) const {
  return will_return(page) && may_use(page.stream) && !may_graph_have(*page.block) &&
         memory_.fences.safe() >= watched_from_;
}

Pager::Survey Pager::survey() const {
  using Where = Pageable::Where;
  Survey found;
  for (const auto& [block, page] : mover_.pages()) {
    if (page->storage != nullptr && !page->is_exposed) found.pages.push_back(page);
  }
  // The table's order follows the host's addresses, and a run should repeat.
  std::ranges::sort(found.pages, {}, [](const PageRef& page) { return page->uses.place; });
  for (const PageRef& page : found.pages) {
    const bool has_copy = page->copy != nullptr;
    const Where where = page->is_on_host() ? (has_copy ? Where::kComing : Where::kHost)
                                           : (has_copy ? Where::kBoth : Where::kCard);
    const bool may_move = !page->is_moving &&
                          (where == Where::kHost ? may_return(*page) && page->holds == 0 : may_leave(*page));
    found.tensors.push_back({page->block->size, where, may_move, order_.next_use(page->uses),
                             order_.use_after_forward(page->uses)});
  }
  return found;
}

// What a miss could get, once the card has caught up.
size_t Pager::obtainable() const {
  size_t bytes = minus_or_zero(capacity_, memory_.meter.reserved()) + memory_.ordinary->idle();
  for (Arena* arena : memory_.ordinary->arenas()) {
    if (const ParkedBlocks* parked = arena->parked())
      bytes += total_size(parked->find_idle(kUnlimited, Epoch::kEndOfTime));
  }
  return bytes;
}

void Pager::catch_up_with_unseen_work(bool waits) {
  Fences& fences = memory_.fences;
  if (fences.safe() >= watched_from_ || !memory_.may_disturb() || memory_.captures.any_open()) return;
  const driver::ContextScope scope(memory_.gpu);
  const std::optional<Epoch> fence = fences.covering(watched_from_);
  if (fence && !fences.has_passed(*fence) && waits) fences.wait(mutex_, *fence);
}

bool Pager::park(Page& page) {
  const size_t size = page.block->size;
  if (!mover_.park(mutex_, page) &&
      !(mover_.host_is_full() && drop_host_copies() && mover_.park(mutex_, page)))
    return false;
  memory_.decisions.note(Action::kSpill, Reason::kCardFull, size, size);
  demand_.on_shortage();
  operators_at_shortage_ = operators_;
  return true;
}

// With a stream, a hole in its lane will do. That spares the miss's fence, which waits for every copy under
// way.
Pager::Room Pager::make_room(size_t size, std::optional<StreamId> stream, Need need) {
  const auto hit = [&] {
    return stream ? memory_.ordinary->take(*stream, size, memory_.is_plain(nullptr)) : nullptr;
  };
  const size_t wanted = size + 2 * memory_.ordinary->large_chunk();
  if (Block* block = hit()) return {block};
  if (memory_.meter.reserved() + wanted <= capacity_) return {.is_enough = true};
  size_t have = obtainable();
  if (need == Need::kEarly || !may_page()) return {.is_enough = have >= wanted};
  if (program_.is_in_extension()) {  // It may have the address of any tensor.
    constexpr size_t kLargestShare = 4;
    if (have < wanted) for_extensions_ = std::min(for_extensions_ + size, capacity_ / kLargestShare);
    return {.is_enough = have >= size};
  }

  catch_up_with_unseen_work(/*waits=*/have < wanted);
  const Survey all = survey();
  const std::vector<size_t> victims =
      rank_victims(all.tensors, capacity_ / Tuning::kPagingWindow, /*spares_window=*/need == Need::kDue);
  size_t most = have;
  for (const size_t index : victims) most += all.tensors[index].size;
  if (most < size) return {};

  const Finally afterwards([&]() LOWTIDE_UNCHECKED { succeeds([&]() LOWTIDE_UNCHECKED { summarise(); }); });
  // Weights that stream through the card leave ahead of need, so that their chunks are safe when wanted.
  const size_t enough = wanted + (need == Need::kDue && !stream ? capacity_ / Tuning::kPagingSlack : 0);
  const size_t for_a_hole = stream ? wanted + capacity_ / Tuning::kPagingSlack : 0;
  for (const size_t index : victims) {
    Page& page = *all.pages[index];
    if (page.block == nullptr || !may_leave(page)) continue;
    const bool may_make_a_hole = page.copy != nullptr && !page.keeps_address && !page.is_on_host();
    if (have >= enough && (have >= for_a_hole || !may_make_a_hole)) break;
    if (!park(page)) continue;
    if (Block* block = hit()) return {block};
    have = obtainable();
  }
  return {.is_enough = have >= size};
}

bool Pager::start_fetch(Page& page, Need need, size_t own_holds) {
  catch_up_with_unseen_work(/*waits=*/need == Need::kNow);
  if (page.block == nullptr || !may_return(page) || page.is_moving || memory_.captures.any_open())
    return false;
  if (page.copy != nullptr) return true;
  {
    const driver::ContextScope scope(memory_.gpu);
    if (obstacle_to_spilling(memory_, {page.block->size, page.stream}) == Obstacle::kCapture) return false;
  }
  Room room{.is_enough = true};
  {
    page.is_moving = true;
    const Finally afterwards([&] { page.is_moving = false; });
    if (page.home == nullptr) {
      room = make_room(page.block->size, page.block->lane->stream, need);
    } else if (arena_of(*page.home).parked()->bytes_lacking(*page.home) != 0) {
      room = make_room(page.block->size, std::nullopt, need);
    }
  }
  if (room.hit == nullptr && (!room.is_enough || page.block == nullptr)) return false;
  const Miss::Terms terms{.reserve = Tuning::kernel_reserve(memory_.card_size),
                          .is_fetch = true,
                          .may_drain = need == Need::kNow};
  if (mover_.copy_in(mutex_, page, room.hit, terms, own_holds)) return true;
  measure_card();
  return false;
}

bool Pager::fetch(Page& page, Need need, size_t own_holds) {
  if (!knows_what_runs_ || page.holds > own_holds || !page.is_on_host()) return false;
  // With no hook, a write to the host's copy could go unseen between the two.
  if (page.copy != nullptr && !page.storage->is_watched()) mover_.drop_copy(page);
  return start_fetch(page, need, own_holds) && mover_.bring_home(mutex_, page, own_holds);
}

}  // namespace lowtide
