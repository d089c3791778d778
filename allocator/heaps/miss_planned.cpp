#include "heaps/miss.h"

namespace lowtide {
namespace {

bool has_live_block(const Layout& layout, Span span) {
  const Block* block = layout.block_at(span.begin);
  while (block != nullptr && block->address < span.end() && block->state != BlockState::kLive)
    block = block->next;
  return block != nullptr && block->address < span.end();
}

// When the last of the deferred blocks in a span was freed, if there is any.
std::optional<Epoch> last_deferred_in(const Layout& layout, Span span) {
  std::optional<Epoch> last;
  for (const Block* block = layout.block_at(span.begin); block != nullptr && block->address < span.end();
       block = block->next) {
    if (block->state == BlockState::kDeferred)
      last = std::max(last.value_or(block->freed_in), block->freed_in);
  }
  return last;
}

}  // namespace

Block* Miss::consult_planner(Mutex& mutex) {
  Planner& planner = memory_.planner;
  if (pool_ != nullptr || size_ <= Heap::kLargestSmall || is_plain_) return nullptr;
  // On one stream a little headroom ends the rent, and unlike a plan's arena it serves every request.
  const bool may_plan = memory_.options.mode == Mode::kMoving && !memory_.options.headroom &&
                        (streams_take_turns() || planner.has_step());
  if (!may_plan || !memory_.may_fence_early() || is_capturing()) return planner.forget_step(), nullptr;

  const auto locate = [&] {
    memory_.has_found_a_step |= planner.has_step();
    if (planner.has_step()) planner.locate(size_, stream_);
  };
  succeeds([&] { planner.look_for_step(peak()); });
  locate();
  if (planner.wants_fence()) memory_.take_early_fence(handle_);
  if (planner.wants_timing()) time_stream(mutex);
  if (planner.trial_is_over()) make_plan(mutex);
  locate();
  const std::optional<Span> place = planner.place();
  if (!place || is_capturing()) return nullptr;
  if (has_live_block(heap().planned(), *place)) return planner.on_obstacle(), nullptr;
  Block* block = take_place(mutex, *place);
  // A plan that cannot be followed would only keep its memory from other requests.
  if (block == nullptr && planner.place() == place) planner.forget_step();
  return block;
}

void Miss::time_stream(Mutex& mutex) {
  Fences& fences = memory_.fences;
  fences.poll();
  const Epoch at_first = fences.safe();
  const bool has_caught_up = fences.wait_for_stream(mutex, handle_) == Fences::StreamWait::kCaughtUp;
  fences.poll();
  memory_.planner.on_timed(at_first, has_caught_up ? std::optional(fences.safe()) : std::nullopt);
}

void Miss::make_plan(Mutex& mutex) {
  std::optional<Planner::Draft> draft = memory_.planner.end_trial();
  std::optional<Packing> packing;
  if (!draft) return;
  unlocked(mutex, [&, &draft = *draft] { succeeds([&] { packing = draft.pack(); }); });
  if (!packing) return;
  const size_t headroom = packing->size - packing->live_peak;
  if (peak() + headroom > heap().reserved() + room_for_headroom()) return;
  const std::optional<Address> base = heap().planned().clear_range(packing->size);
  if (!base) return;
  note(Action::kPlan, Reason::kRepeats, packing->size);
  memory_.watermark.raise(headroom);
  if (std::ranges::any_of(packing->entries, &Packing::Entry::takes_fence))
    heap().planned().keep_free_times(memory_.fences.now());
  memory_.pace.stop();
  memory_.planner.follow(std::move(*draft), std::move(*packing), *base);
}

// No rent is paid here. The plan's leads keep the card busy through a wait, and chunks move in only once.
Block* Miss::take_place(Mutex& mutex, Span place) {
  Arena& planned = heap().planned();
  Fences& fences = memory_.fences;
  for (const Epoch began = fences.now();;) {
    if (memory_.planner.place() != place) return nullptr;  // Another thread has asked meanwhile.
    memory_.collect();
    std::optional<Epoch> awaited;
    if (const auto site =
            site_at(planned.lane(stream_), planned.grain(), place, memory_.search(Epoch::kEndOfTime))) {
      Proposal proposal = propose_at(*site, fences.safe());
      if (Proposal later = proposal.unmet() > 0 ? propose_at(*site, fences.now()) : proposal;
          later.unmet() < proposal.unmet() && fences.safe() < began)
        proposal = std::move(later);
      const size_t growth = minus_or_zero(site->needed, proposal.reclaimed);
      if (growth > allowance(growth) && growth > room_for_headroom()) return nullptr;
      if (proposal.freed_in <= fences.safe()) return carry_out(mutex, proposal);
      awaited = proposal.freed_in;
    } else {
      awaited = last_deferred_in(planned, place);
    }
    if (!awaited || *awaited <= fences.safe() || fences.safe() >= began) return nullptr;
    const std::optional<Epoch> fence = fences.covering(*awaited);
    if (!fence || !(fences.has_passed(*fence) || wait(mutex, *fence, Reason::kRepeats, size_)))
      return nullptr;
  }
}

Miss::Proposal Miss::propose_at(const Site& site, Epoch safe) const {
  Proposal proposal{.arena = &heap().planned(), .site = site, .freed_in = site.freed_in};
  // Chunks come from other arenas for three steps, since a block from before the plan may live for two. In
  // the first they come from the plan's own arena too. After that a missing chunk is needed beside all the
  // others.
  const size_t steps = memory_.planner.steps_served_in_a_row();
  if (site.needed == 0 || steps > 2) return proposal;
  proposal.excess = site.needed - allowance(site.needed);
  Search search = memory_.search(safe);
  search.effort = Effort::kShortHoles;
  std::vector<Arena*> sources = heap().arenas();
  std::erase(sources, proposal.arena);
  if (steps == 0) sources.push_back(proposal.arena);
  add_reclaims(proposal, sources, search);
  return proposal;
}

}  // namespace lowtide
