#include "paging/mover.h"

#include <thread>

#include "heaps/release.h"

namespace lowtide {

Mover::~Mover() {
  while (!pages_.empty()) remove(pages_.begin()->first);
}

PageRef Mover::add(Block* block) {
  auto page = std::make_shared<Page>();
  page->block = block;
  page->stream = handle_of(block->lane->stream).value_or(nullptr);
  page->uses.place = static_cast<int64_t>(bits(block->address));
  pages_.emplace(block, page);
  block->has_page = true;
  return page;
}

void Mover::remove(const Block* block) noexcept {
  const PageRef page = std::move(pages_.extract(block).mapped());
  if (page->storage != nullptr) page->storage->unwatch();
  join(*page);
  std::exchange(page->block, nullptr)->has_page = false;
  drop_copy(*page);
  if (Block* home = std::exchange(page->home, nullptr)) {
    Arena& arena = arena_of(*home);
    arena.parked()->abandon(*home);
    arena.pool_abandoned();
  }
}

void Mover::join(Page& page) noexcept {
  driver::Event copy = std::exchange(page.arrival, nullptr);
  if (copy == nullptr) return;
  try_twice([&] {
    const driver::ContextScope scope(memory_.gpu);
    bus_.join(copy, {page.block->span(), page.copy->span()}, page.stream);
  });
  callbacks_.on_work(page.stream);
}

void Mover::drop_copy(Page& page) noexcept {
  join(page);
  if (page.copy != nullptr) release(page, std::exchange(page.copy, nullptr));
}

// Of a block that the storage does not point at.
void Mover::release(Page& page, Block* block) noexcept {
  Arena& arena = arena_of(*block);
  block->freed_in = memory_.fences.now();
  if (page.block == nullptr || !page.keeps_address || arena.parked() == nullptr)
    return arena.give_back(block, block->freed_in);
  arena.parked()->add(page.home = block);
  if (page.identity == Address::kNull) page.identity = block->address;
}

void Mover::follow_moves(const Page& page, StreamHandle stream) noexcept {
  if (memory_.captures.any_open() || moved_in() <= memory_.fences.safe()) return;
  try_twice([&] {
    const driver::ContextScope scope(memory_.gpu);
    bus_.follow_moves(page.block->span(), stream);
  });
}

void Mover::await_moves(Mutex& mutex, const Page& page) noexcept {
  if (page.block == nullptr || moved_in() <= memory_.fences.safe()) return;
  try_twice([&, span = page.block->span()]() LOWTIDE_UNCHECKED {
    const driver::ContextScope scope(memory_.gpu);
    while (!memory_.captures.any_open() && !bus_.have_moves_ended(span))
      unlocked(mutex, [] { std::this_thread::sleep_for(kNap); });
  });
}

void Mover::avoid(const Block& block) { avoided_[{block.address, block.size}] = memory_.fences.now(); }

bool Mover::may_overwrite(Mutex& mutex, Block& block, bool waits) {
  block.state = BlockState::kPaging;
  Fences& fences = memory_.fences;
  std::erase_if(avoided_, [&](const auto& each) { return each.second <= fences.safe(); });
  Epoch until = Epoch::kNeverUsed;
  for (const auto& [span, freed_in] : avoided_) {
    if (common({span.first, span.second}, block.span()).size != 0) until = std::max(until, freed_in);
  }
  if (until == Epoch::kNeverUsed) return true;
  succeeds([&]() LOWTIDE_UNCHECKED {
    const driver::ContextScope scope(memory_.gpu);
    const std::optional<Epoch> fence = memory_.may_disturb() ? fences.covering(until) : std::nullopt;
    if (fence && !fences.has_passed(*fence) && waits) fences.wait(mutex, *fence);
  });
  return until <= fences.safe();
}

bool Mover::may_swap(const Page& page, size_t own_holds) const {
  return page.block != nullptr && page.storage != nullptr && !page.is_exposed && page.holds <= own_holds &&
         !page.block->used_by_other_streams && !memory_.captures.any_open() &&
         page.storage->points_at(page.block->address);
}

// Runs the step while no other thread can move the page, or destroy its storage.
template <class Step>
bool Mover::while_pinned(Mutex& mutex, Page& page, const Step& step) {
  if (page.block == nullptr || page.storage == nullptr || std::exchange(page.is_moving, true)) return false;
  std::shared_ptr<void> pin;
  const Finally afterwards([&]() LOWTIDE_UNCHECKED {
    page.is_moving = false;
    unlocked(mutex, [&] { pin.reset(); });
  });
  pin = unlocked(mutex, [&] { return page.storage->pin(); });
  const driver::ContextScope scope(memory_.gpu);
  return pin != nullptr && step();
}

bool Mover::start_copy(Page& page, Block* to, size_t own_holds) {
  page.copy = to;
  const Finally afterwards([&] {
    if (page.arrival == nullptr) drop_copy(page);
    if (!callbacks_.lasts(page.stream)) join(page);
  });
  // An operator that began while the lock was released may be about to write.
  if (!may_swap(page, own_holds)) return false;
  const driver::ContextScope scope(memory_.gpu);
  const Bus::Direction direction = page.is_on_host() ? Bus::Direction::kToCard : Bus::Direction::kToHost;
  page.arrival = bus_.copy(direction, to->address, {page.block->address, page.block->requested}, page.stream);
  traffic_.at(static_cast<size_t>(direction)) += page.block->requested;
  return true;
}

bool Mover::start_copy_out(Mutex& mutex, Page& page, bool is_urgent) {
  Block* to = host_block_for_paging(mutex, memory_, page.block->size, page.stream, is_urgent);
  host_is_full_ = to == nullptr;
  if (to == nullptr) return false;
  if (!may_overwrite(mutex, *to, is_urgent) || !may_leave(page))
    return arena_of(*to).give_back(to, to->freed_in), false;
  return start_copy(page, to, 0);
}

bool Mover::copy_out(Mutex& mutex, Page& page) {
  if (page.copy != nullptr || !may_swap(page, 0) || page.is_on_host() || !page.storage->watch()) return false;
  return while_pinned(
      mutex, page, [&]() LOWTIDE_UNCHECKED { return may_leave(page) && start_copy_out(mutex, page, false); });
}

bool Mover::park(Mutex& mutex, Page& page) {
  return while_pinned(mutex, page, [&]() LOWTIDE_UNCHECKED {
    if (!may_leave(page)) return false;
    if (page.is_on_host() || !page.storage->is_watched()) drop_copy(page);
    if (page.is_on_host()) return true;
    if (page.copy == nullptr && !start_copy_out(mutex, page, true)) return false;
    swap(page);
    drop_copy(page);
    ++memory_.meter.statistics.spills;
    memory_.ticks_since_a_spill = 0;
    page.storage->watch();
    return true;
  });
}

bool Mover::copy_in(Mutex& mutex, Page& page, Block* block, const Miss::Terms& terms, size_t own_holds) {
  page.is_moving = true;
  const Finally afterwards([&] { page.is_moving = false; });
  if (block == nullptr) {
    const driver::ContextScope scope(memory_.gpu);
    Miss::Terms own = terms;
    own.home = page.home;
    block = Miss(memory_, {page.block->requested, page.stream}, own).serve(mutex);
    if (block == nullptr) return false;
    // If the tensor was freed meanwhile, this is no longer its home, and start_copy() pools it.
    page.home = nullptr;
  }
  if (!may_overwrite(mutex, *block, terms.may_drain)) return release(page, block), false;
  return start_copy(page, block, own_holds);
}

bool Mover::bring_home(Mutex& mutex, Page& page, size_t own_holds) {
  return while_pinned(mutex, page, [&] {
    if (!may_swap(page, own_holds) || !page.is_on_host() || page.copy == nullptr) return false;
    swap(page);
    if (!page.storage->watch()) drop_copy(page);
    return true;
  });
}

// The block and its copy change places.
void Mover::swap(Page& page) noexcept {
  join(page);
  Block* const from = page.block;
  Block* const to = page.copy;
  bus_.leave(from->span(), page.stream);
  page.storage->point_at(to->address);
  std::swap(page.block, page.copy);

  auto entry = pages_.extract(from);
  entry.key() = to;
  pages_.insert(std::move(entry));
  from->has_page = false;
  to->has_page = true;

  blocks_.erase(from);
  memory_.withdraw(from);
  to->state = BlockState::kLive;
  to->ticket = from->ticket;
  blocks_.insert(to);
  memory_.hand_out(to, from->requested);
  if (listener_ != nullptr)
    listener_->on_move(to->ticket, to->address, page.is_on_host(),
                       memory_.meter.statistics.spilled_bytes.current());
}

}  // namespace lowtide
