#include "paging/pager.h"

#include <numeric>

namespace lowtide {
namespace {

// A forecast above this share of the card is watched, since it may be too low.
constexpr double kNearlyFull = 0.75;
// After a shortage that the input's size did not foretell, so many passes are watched.
constexpr uint64_t kWaryPasses = 64;

// Each device has a range of its own, where no memory can be.
Address first_identity_of(int device) { return Address{(uintptr_t{256} + device) << 52}; }

size_t index_of(Role role) { return static_cast<size_t>(role); }

}  // namespace

Pager::Pager(Mutex& mutex, Memory& memory, BlockTable& blocks, Listener* const& listener, Program& program)
    : mutex_(mutex),
      memory_(memory),
      blocks_(blocks),
      program_(program),
      next_identity_(first_identity_of(memory.gpu.ordinal())),
      mover_(
          memory, blocks, listener,
          {.may_leave = [this](const Page& page) LOWTIDE_UNCHECKED { return may_page() && may_leave(page); },
           .on_work = [this](StreamHandle stream) LOWTIDE_UNCHECKED { note_work(stream); },
           .lasts = [this](StreamHandle stream)
                        LOWTIDE_UNCHECKED { return lasting_streams_.contains(stream); }}) {}

void Pager::begin_pass(uint64_t model, size_t elements, bool has_gradients) {
  const Lock lock(mutex_);
  if (!memory_.ordinary || memory_.captures.any_open()) return;
  const size_t traffic = mover_.traffic()[0] + mover_.traffic()[1];
  if (most_on_host_ != 0) summary_.traffic = traffic - traffic_at_pass_;
  traffic_at_pass_ = traffic;
  most_on_host_ = 0;
  is_surprised_ = is_in_step_ = false;
  memory_.paging_ceiling.reset();
  memory_.fences.set_sole_stream(std::nullopt);
  ++passes_;

  order_.on_pass(has_gradients);
  const uint64_t sort = 4 * model + (has_gradients ? 2 : 0) + (order_.is_first_pass_of_step() ? 1 : 0);
  demand_.begin_pass(sort, elements, level());
  const size_t room = capacity_ != 0 ? capacity_ : memory_.card_size;
  const bool may_not_fit = demand_.has_pattern() && demand_.peak() > share_of(room, kNearlyFull);
  if (!may_not_fit && !demand_.wants_pattern() && passes_ > wary_until_ && !has_pages_to_fetch())
    return stop_watching();
  watch();
  note_between_operators();
  demand_.record_pass();
  measure_card();
  if (demand_.has_pattern() && demand_.least_peak() > capacity_) start_paging();
  touched_ = credit_ = 0;
}

void Pager::on_step() {
  const Lock lock(mutex_);
  order_.on_step();
  if (!is_watching_) return;  // There are no copies.
  // An optimizer may write through addresses that it has kept.
  for (const auto& [block, page] : mover_.pages()) {
    if (page->uses.is_trained && !page->is_on_host()) mover_.drop_copy(*page);
  }
}

void Pager::claim(const Operand& tensor, Role role, bool is_trained) {
  const Lock lock(mutex_);
  if (role == Role::kGradient && !is_watching_) return;
  if (role == Role::kState || role == Role::kUnknown) demand_.on_new_state();
  const PageRef page = role != Role::kUnknown ? page_at(tensor.block) : nullptr;
  if (page == nullptr || page->is_exposed) return;
  page->uses.is_trained |= is_trained;
  if (page->uses.role == Role::kWeight) return;
  if (page->uses.role != role) page->uses.round = 0;
  set_role(*page, role);
  page->keeps_address = true;
  if (page->storage == nullptr) page->storage = program_.storage_of(tensor.tensor);
  page->storage->forget_views();
  if (role == Role::kGradient) order_.note_use(page->uses);
  if (is_watching_) page->storage->watch();
}

void Pager::set_role(Page& page, Role role) noexcept {
  const Role before = std::exchange(page.uses.role, role);
  bytes_by_role_.at(index_of(before)) -= page.block->requested;
  bytes_by_role_.at(index_of(role)) += page.block->requested;
  weights_ = weights_ + (role == Role::kWeight ? 1 : 0) - (before == Role::kWeight ? 1 : 0);
  order_.set_weights(weights_);
}

void Pager::on_free(const Block* block) noexcept {
  mutex_.assume_held();
  // Compiled code may allocate, launch and free with no operator.
  const std::optional<StreamHandle> stream = handle_of(block->lane->stream);
  if (is_watching_) stream ? note_work(*stream) : note_other_streams();
  Page* const page = block->has_page ? mover_.pages().at(block).get() : nullptr;
  if (is_watching_ && ((page != nullptr && page->is_exposed) || may_graph_have(*block))) {
    note_other_streams();
    succeeds([&]() LOWTIDE_UNCHECKED { mover_.avoid(*block); });
  }
  if (page == nullptr) return;
  set_role(*page, Role::kUnknown);
  mover_.remove(block);
}

void Pager::watch() {
  if (std::exchange(is_watching_, true)) return;
  program_.set_watched(memory_.gpu.ordinal(), true);
  operators_at_shortage_ = operators_;
  std::erase_if(last_streams_, [](const auto& last) { return last.first != std::this_thread::get_id(); });
  for (const auto& [block, page] : mover_.pages()) {
    if (page->storage != nullptr && !page->is_exposed) page->storage->watch();
  }
}

void Pager::on_unseen_operator() noexcept {
  const Lock lock(mutex_);
  knows_what_runs_ = false;
  for (const auto& [block, page] : mover_.pages()) mover_.drop_copy(*page);  // It may write to any.
  memory_.fences.set_sole_stream(std::nullopt);
}

std::atomic<size_t> Pager::unseen_stretches{0};

// It may add as much as the job has ever held. If it adds more, the last resort serves it.
bool Pager::has_room_for_a_stretch() const {
  const Lock lock(mutex_);
  const size_t room = std::min(capacity_ != 0 ? capacity_ : memory_.card_size, memory_.limit());
  const size_t most = memory_.meter.statistics.all.live_bytes.highest();
  return !is_watching_ && passes_ != 0 && live() + most <= room;
}

// Only now have all unseen operators launched their kernels, so only a later fence covers those.
void Pager::note_between_operators() {
  if (knows_what_runs_ || unseen_operators != 0 || unseen_stretches != 0) return;
  knows_what_runs_ = true;
  watched_from_ = others_until_ = memory_.fences.now();
}

// The program has ordered none of its streams after a move, so they are watched until the last has ended.
bool Pager::have_moves_ended() {
  for (const auto& [block, page] : mover_.pages()) mover_.drop_copy(*page);
  Fences& fences = memory_.fences;
  if (fences.safe() >= mover_.moved_in()) return true;
  const driver::ContextScope scope(memory_.gpu);
  const std::optional<Epoch> fence =
      memory_.may_disturb() ? fences.covering(mover_.moved_in()) : std::nullopt;
  return fence && fences.has_passed(*fence);
}

void Pager::stop_watching() {
  if (!is_watching_ || !have_moves_ended()) return;
  is_watching_ = false;
  program_.set_watched(memory_.gpu.ordinal(), false);
  knows_what_runs_ = false;
  memory_.paging_ceiling.reset();
  memory_.fences.set_sole_stream(std::nullopt);
  taken_.clear();
  for (Arena* arena : memory_.ordinary->arenas()) {
    if (!memory_.pace.is_on()) arena->drop_free_times();
  }
  for (auto entry = mover_.pages().begin(); entry != mover_.pages().end();) {
    Page& page = *(entry++)->second;
    if (page.storage != nullptr) page.storage->unwatch();
    const bool is_of_a_pass = page.uses.role == Role::kUnknown || page.uses.role == Role::kActivation;
    if (is_of_a_pass && !page.is_exposed && page.home == nullptr) on_free(page.block);
  }
}

void Pager::measure_card() {
  const driver::ContextScope scope(memory_.gpu);
  const size_t card = memory_.meter.reserved() + memory_.gpu.memory().free;
  capacity_ = std::min(memory_.limit(), minus_or_zero(card, Tuning::kernel_reserve(memory_.card_size)));
  if (is_paging()) memory_.paging_ceiling = capacity_;
}

// A fence over the context would wait for every copy that is queued, and leave the card or the bus idle.
void Pager::note_stream(StreamHandle stream) {
  // A graph that has gone may still be running, on any stream.
  const decltype(graphs_) graphs(memory_.captures.serial(), memory_.pools.anchored().size(),
                                 program_.has_graph_elsewhere(memory_.gpu.ordinal()));
  if (std::exchange(graphs_, graphs) != graphs) watched_from_ = others_until_ = memory_.fences.now();
  note_work(stream);
  last_streams_[std::this_thread::get_id()] = stream;
  if (!lasting_streams_.contains(stream) &&
      program_.life_of(memory_.gpu.ordinal(), stream) == Program::StreamLife::kLasting)
    lasting_streams_.insert(stream);
  const bool is_sole = is_paging() && knows_what_runs_ && memory_.fences.safe() >= others_until_ &&
                       lasting_streams_.contains(stream);
  memory_.fences.set_sole_stream(is_sole ? std::optional(stream) : std::nullopt);
}

// Until a thread is heard from again, its last operator may have yet to launch a kernel.
void Pager::note_work(StreamHandle stream) noexcept {
  const auto is_same = [&](const auto& last) { return last.second == stream; };
  if (last_streams_.empty() || !std::ranges::all_of(last_streams_, is_same) || !handle_of(identify(stream)))
    note_other_streams();
}

// Until a fence over the context has passed, none is an event on one stream.
void Pager::note_other_streams() noexcept {
  others_until_ = memory_.fences.now();
  memory_.fences.set_sole_stream(std::nullopt);
}

void Pager::start_paging() {
  memory_.paging_ceiling = capacity_;
  catch_up_with_unseen_work(/*waits=*/false);
}

bool Pager::has_pages_to_fetch() const {
  return memory_.meter.statistics.spilled_bytes.current() != 0 &&
         std::ranges::any_of(mover_.pages(), [](const auto& entry) { return will_return(*entry.second); });
}

// What an optimizer's step makes follows the weights, like the state that it keeps.
Demand::Level Pager::level() {
  const size_t kept = bytes_by_role_[index_of(Role::kWeight)] + bytes_by_role_[index_of(Role::kGradient)] +
                      bytes_by_role_[index_of(Role::kState)];
  if (!is_in_step_) scaled_at_step_ = static_cast<int64_t>(live()) - static_cast<int64_t>(kept);
  return {scaled_at_step_, static_cast<int64_t>(live()) - scaled_at_step_};
}

Outlook Pager::outlook(std::span<const Pageable> tensors) const {
  const size_t window = capacity_ / Tuning::kPagingWindow;
  // What the card holds and could get, which leaves out what holes and parked blocks strand.
  size_t usable = live() + obtainable();
  for (const Pageable& each : tensors) usable -= each.where == Pageable::Where::kHost ? each.size : 0;
  if (!is_paging() || demand_.is_over()) return {minus_or_zero(live(), usable), 0, window};
  usable = minus_or_zero(usable, capacity_ / Tuning::kPagingSlack);
  // With nothing to go by, a forward pass that has filled the card will go on rising.
  const size_t guess = live() + (order_.is_in_forward() ? 2 * window : window);
  if (!demand_.has_pattern()) return {minus_or_zero(guess, usable), 0, window};
  const size_t ahead = std::max(demand_.highest_ahead(live()), is_surprised_ ? guess : 0);
  return {minus_or_zero(ahead, usable), minus_or_zero(demand_.peak(), usable), window};
}

Block* Pager::before_miss(const Request& request, const std::function<bool()>& may_page) {
  mutex_.assume_held();
  if (!memory_.ordinary) return nullptr;
  const size_t size = memory_.size_for(std::min(request.bytes, SizeClasses::kLargestBlock));
  // Where no model is called there is no forecast, and half of the card is the only warning.
  if (passes_ == 0 && !is_watching_ && 2 * (live() + size) > std::min(memory_.card_size, memory_.limit()))
    watch();
  note_stream(request.stream);
  if (!is_paging() || !knows_what_runs_ || !may_page()) return nullptr;
  const Room room = make_room(size, identify(request.stream), Need::kNow);
  return room.hit;
}

bool Pager::after_refusal(const Request& request) {
  mutex_.assume_held();
  if (!memory_.ordinary) return false;
  const size_t size = memory_.size_for(std::min(request.bytes, SizeClasses::kLargestBlock));
  measure_card();
  watch();
  demand_.on_shortage();
  operators_at_shortage_ = operators_;
  if (!is_paging()) {
    is_surprised_ = true;
    if (demand_.has_fitted()) wary_until_ = passes_ + kWaryPasses;
  }
  start_paging();
  if (!knows_what_runs_ || size > capacity_) return false;
  // What seemed enough may not have been, so ask for more than there is.
  const uint64_t before = memory_.meter.statistics.spills;
  make_room(std::max(size, obtainable() + 1), std::nullopt, Need::kNow);
  return memory_.meter.statistics.spills != before;
}

void Pager::summarise() {
  mutex_.assume_held();
  const size_t on_host = memory_.meter.statistics.spilled_bytes.current();
  if (on_host <= most_on_host_) return;
  most_on_host_ = on_host;
  summary_ = {.left_alone = memory_.meter.live()};
  for (const auto& [block, page] : mover_.pages()) {
    const bool has_role = page->uses.role != Role::kUnknown && !page->is_exposed;
    if (page->is_on_host() && has_role) summary_.on_host.at(index_of(page->uses.role)) += block->size;
    if (!page->is_on_host() && (may_leave(*page) || (has_role && page->holds > 0)))
      summary_.left_alone -= block->size;
  }
  summary_.on_host[0] =
      on_host - std::accumulate(summary_.on_host.begin(), summary_.on_host.end(), size_t{0});
}

PagingSummary Pager::summary() const {
  const Lock lock(mutex_);
  PagingSummary summary = summary_;
  summary.waits = mover_.wait_times();
  if (most_on_host_ != 0) summary.traffic = mover_.traffic()[0] + mover_.traffic()[1] - traffic_at_pass_;
  return summary;
}

bool Pager::drop_host_copies() noexcept {
  mutex_.assume_held();
  bool has_any = false;
  for (const auto& [block, page] : mover_.pages()) {
    if (page->copy == nullptr || page->is_on_host()) continue;
    has_any = true;
    mover_.drop_copy(*page);
  }
  return has_any;
}

// A graph keeps the addresses that it captures, so nothing that is in host memory then can leave.
void Pager::before_capture() {
  mutex_.assume_held();
  if (!is_watching_) return;
  for (const PageRef& page : survey().pages) {
    if (page->block != nullptr && page->keeps_address) fetch(*page, Need::kEarly, 0);
  }
  // It may be replayed on any stream, unseen.
  if (!have_moves_ended() && !memory_.captures.any_open()) {
    const driver::ContextScope scope(memory_.gpu);
    memory_.synchronize(mutex_);
  }
}

}  // namespace lowtide
