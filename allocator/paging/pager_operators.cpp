#include "paging/pager.h"

namespace lowtide {
namespace {

using Access = Operand::Access;

// Code that has taken an address may prepare a few more operands before it launches its kernel.
constexpr uint64_t kOperatorsBeforeLaunch = 16;
// Where no pass ends it, a watch ends after so many operators with room to spare.
constexpr uint64_t kQuietOperators = uint64_t{1} << 14;

}  // namespace

PageRef Pager::known_page(Whereabouts where) const {
  const Block* block = blocks_.find(where.address());
  return block != nullptr && block->has_page ? mover_.pages().at(block) : nullptr;
}

// Null for what is too small to be worth a copy, or in a pool.
PageRef Pager::page_at(Whereabouts where, bool* is_new) {
  Block* block = blocks_.find(where.address());
  if (block == nullptr) return nullptr;
  if (block->has_page) return mover_.pages().at(block);
  const Category& category = arena_of(*block).category();
  if (category.scale == Scale::kSmall || (category.pool != PoolId{} && !category.is_on_host()))
    return nullptr;
  PageRef page = mover_.add(block);
  page->is_exposed = block->used_by_other_streams || !handle_of(block->lane->stream);
  if (is_new != nullptr) *is_new = true;
  return page;
}

// Even a block that never moves has one, so that its free tells of other streams.
PageRef Pager::exposed_page_at(Whereabouts where) {
  if (PageRef page = page_at(where)) return page;
  Block* block = blocks_.find(where.address());
  PageRef page = block != nullptr ? mover_.add(block) : nullptr;
  if (page != nullptr) page->is_exposed = true;
  return page;
}

bool Pager::hold(const PageRef& page, Holds& holds) {
  if (page->holder == &holds) return false;
  holds.push_back(page);
  page->holder = &holds;
  ++page->holds;
  return true;
}

void Pager::end_holds(Holds& holds) noexcept {
  const Lock lock(mutex_);
  for (const PageRef& page : holds) {
    --page->holds;
    if (page->holder == &holds) page->holder = nullptr;
    if (is_watching_ && page->block != nullptr && page->storage != nullptr && !page->is_exposed)
      page->storage->watch();
  }
  holds.clear();
}

void Pager::count_operator(const Operator& op, bool has_operands) {
  ++operators_;
  note_between_operators();
  if (op.phase != Operator::Phase::kBackward)
    order_.on_operator(op.phase == Operator::Phase::kRecorded, op.node);
  if (live() > capacity_ && capacity_ != 0) demand_.on_shortage();
  const Demand::Level now = level();
  is_in_step_ = op.phase == Operator::Phase::kOptimizer;
  using Part = Demand::Part;
  demand_.on_operator(is_in_step_              ? Part::kStep
                      : order_.is_in_forward() ? Part::kForward
                                               : Part::kBackward,
                      now);
  // Only the taker's own operators on the card show that it has launched its kernel, unless it has gone
  // quiet.
  for (Taken& each : taken_) {
    Page& page = *each.page;
    if (has_operands && each.thread == std::this_thread::get_id()) ++each.operators_since;
    const bool is_over = page.block == nullptr || page.is_exposed ||
                         each.operators_since == kOperatorsBeforeLaunch ||
                         operators_ > each.at + kQuietOperators;
    if (page.block != nullptr && !page.is_exposed) page.storage->watch();
    if (is_over) {
      each.page = nullptr;
    } else {
      page.taken_until = std::max(page.taken_until, operators_ + 1);
    }
  }
  std::erase_if(taken_, [](const Taken& each) { return each.page == nullptr; });
  if (operators_ % kQuietOperators != 0 || operators_ < operators_at_shortage_ + kQuietOperators) return;
  if ((passes_ == 0 || demand_.is_over()) && !has_pages_to_fetch()) stop_watching();
}

bool Pager::begin_operator(const Operator& op, std::span<const Operand> inputs, Holds& holds) {
  const Lock lock(mutex_);
  if (is_watching_ && !op.is_nested) count_operator(op, !inputs.empty());
  if (!is_watching_) return false;
  note_stream(op.stream);
  // All are held before any is fetched, so that none makes room for another.
  struct Use {
    PageRef page;
    Access access;
    bool is_first;
  };
  std::vector<Use> uses;
  for (const Operand& input : inputs) {
    const PageRef page = page_at(input.block);
    if (page == nullptr) continue;
    uses.push_back({page, input.access, hold(page, holds)});
    if (page->uses.role == Role::kActivation && !op.is_nested && !page->is_exposed)
      page->storage->add_view(input.tensor);
    if (!uses.back().is_first) continue;
    touched_ += page->block->size;
    if (op.phase != Operator::Phase::kOptimizer) order_.note_use(page->uses);
  }
  for (const auto& [page, access, is_first] : uses) use(*page, access, op.stream, is_first ? 1 : 0);
  if (!op.is_nested) review();
  return true;
}

void Pager::use(Page& page, Access access, StreamHandle stream, size_t own_holds) {
  if (page.block == nullptr) return;
  const bool is_on_other_stream = identify(stream) != page.block->lane->stream;
  // An extension may have taken its address in host memory unseen, and goes on using that until it returns.
  const bool stays = page.is_on_host() && program_.is_in_extension();
  if (page.is_on_host() && !stays) succeeds([&]() LOWTIDE_UNCHECKED { fetch(page, Need::kNow, own_holds); });
  if (page.block == nullptr) return;
  if (access != Access::kRead || is_on_other_stream) mover_.drop_copy(page);
  if (access == Access::kTake) {
    page.keeps_address = true;
    page.taken_until = operators_ + kOperatorsBeforeLaunch;
  }
  // An address in host memory that a graph or a library may keep must stay the tensor's.
  const bool is_kept =
      page.is_on_host() && ((access == Access::kTake && !stays) || memory_.captures.any_open());
  if (access == Access::kExpose || is_on_other_stream || is_kept) {
    page.is_exposed = true;
    if (page.storage != nullptr) page.storage->unwatch(), page.storage->forget_views();
  }
  if (is_on_other_stream) mover_.follow_moves(page, stream);
}

void Pager::note_outputs(const Operator& op, std::span<const Operand> outputs, Holds* holds) {
  const Lock lock(mutex_);
  if (!is_watching_) return;
  demand_.on_rise(level());
  for (const Operand& output : outputs) {
    // Inputs have their pages already, so a new one is of a tensor that the operator made.
    bool is_new = false;
    const PageRef page = page_at(output.block, &is_new);
    if (page == nullptr || page->is_exposed) continue;
    if (is_new && holds != nullptr &&
        (op.phase == Operator::Phase::kRecorded || op.phase == Operator::Phase::kBackward)) {
      page->storage = program_.storage_of(output.tensor);
      set_role(*page, Role::kActivation);
      order_.note_use(page->uses);
    }
    if (is_new) touched_ += page->block->size, credit_ += page->block->size;
    if (holds != nullptr) hold(page, *holds);
    if (page->uses.role != Role::kActivation) continue;
    page->storage->add_view(output.tensor);
    page->keeps_address |= output.access == Access::kTake;
  }
}

void Pager::begin_node(std::optional<int64_t> number, bool is_opaque, StreamHandle stream, Holds& holds) {
  const Lock lock(mutex_);
  if (!is_watching_) return;
  note_between_operators();
  if (number) order_.on_node(*number);
  if (!is_opaque) return;
  for (const auto& [block, page] : mover_.pages()) {
    if (page->storage != nullptr && order_.is_of_running_node(page->uses)) hold(page, holds);
  }
  for (const PageRef& page : holds) {
    if (page->block != nullptr && page->is_on_host()) use(*page, Access::kRead, stream, 1);
  }
}

void Pager::on_address_taken(const Operand& tensor, StreamHandle stream, const Holds* running) {
  const Lock lock(mutex_);
  if (is_watching_) note_stream(stream);
  const PageRef page = is_watching_ ? page_at(tensor.block) : known_page(tensor.block);
  if (page == nullptr) return;
  if (page->storage == nullptr) {
    if (identify(stream) != page->block->lane->stream) use(*page, Access::kRead, stream, 0);
    return;
  }
  // It is held until the taker ends, and the address is not kept beyond that.
  const bool is_operand =
      running != nullptr && (page->holder == running || std::ranges::find(*running, page) != running->end());
  if (is_operand && identify(stream) == page->block->lane->stream && !memory_.captures.any_open())
    return mover_.drop_copy(*page);
  // `.data` makes an alias with no operator.
  if (tensor.tensor != nullptr && page->uses.role == Role::kActivation && !page->is_exposed)
    page->storage->add_view(tensor.tensor);
  const std::thread::id thread = std::this_thread::get_id();
  std::erase_if(taken_, [&](const Taken& each) {
    return each.page->block == nullptr || (each.page == page && each.thread == thread);
  });
  taken_.push_back({page, thread, operators_});
  Holds own;
  hold(page, own);
  const Finally afterwards([&] { --page->holds, page->holder = nullptr; });
  if (is_watching_) order_.note_use(page->uses);
  use(*page, Access::kTake, stream, 1);
}

void Pager::before_free(Whereabouts block) {
  const Lock lock(mutex_);
  if (const PageRef page = known_page(block)) ++page->holds;
}

Address Pager::identity_of(Whereabouts block) {
  const Lock lock(mutex_);
  const PageRef page = is_watching_ ? page_at(block) : known_page(block);
  if (page == nullptr) return block.address();
  page->keeps_address = true;
  if (page->identity != Address::kNull) return page->identity;
  if (!page->is_on_host() || page->is_exposed) return page->identity = page->block->address;
  return page->identity = std::exchange(next_identity_, next_identity_ + page->block->size);
}

bool Pager::is_activation(Whereabouts block) const {
  const Lock lock(mutex_);
  const PageRef page = known_page(block);
  return page != nullptr && page->uses.role == Role::kActivation;
}

bool Pager::is_on_host(Whereabouts block) const {
  const Lock lock(mutex_);
  const PageRef page = known_page(block);
  return page != nullptr && page->is_on_host();
}

void Pager::expose(Whereabouts block, StreamHandle stream) {
  const Lock lock(mutex_);
  const PageRef page = exposed_page_at(block);
  if (page == nullptr) return;
  // This is its last chance to come home, and a neighbour may have left since the pass began.
  if (will_return(*page)) succeeds([&]() LOWTIDE_UNCHECKED { note_stream(stream), measure_card(); });
  use(*page, Access::kExpose, stream, 0);
  mover_.await_moves(mutex_, *page);
}

void Pager::keep_in_place(Address block) {
  const Lock lock(mutex_);
  if (const PageRef page = page_at(block)) on_second_stream(page->block);
}

void Pager::on_second_stream(const Block* block) noexcept {
  mutex_.assume_held();
  note_other_streams();
  if (!block->has_page) return;
  Page& page = *mover_.pages().at(block);
  page.is_exposed = true;
  mover_.drop_copy(page);
}

}  // namespace lowtide
