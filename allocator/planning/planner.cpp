#include "planning/planner.h"

namespace lowtide {
namespace {

// Moving into a plan takes about as long as the card's work on twice its size. Doing so again this seldom
// costs under half a percent.
constexpr size_t kPeaksBetweenPlans = 512;

}  // namespace

void Planner::on_rent() {
  paid_at_ = requests_;
  if (!log_.is_logging()) log_.restart(), next_look_at_ = 0;
}

void Planner::on_fence(Epoch fence) {
  fenced_at_ = requests_;
  if (is_on_trial()) fences_.emplace(fence, requests_);
}

void Planner::look_for_step(size_t peak) {
  if (is_on_trial() || !log_.is_logging() || requests_ < next_look_at_) return;
  next_look_at_ = requests_ + 1 + log_.size() / 16;  // Looking takes time in proportion to the log.
  auto [step, length] = log_.find_repetition();
  if (step.empty() || requests_ - paid_at_ > step.size() || (follows_plan() && step.size() == step_.size()))
    return;
  // The first to be found may be a part of the step, such as one batch of an accumulation.
  if (length < 2 * found_length_ && allocated_ - allocated_when_found_ < kPeaksBetweenPlans * peak) return;
  found_length_ = length;
  allocated_when_found_ = allocated_;
  forget_step();
  leads_.emplace(step);
  step_ = std::move(step);
}

void Planner::forget_step() {
  if (!packing_.entries.empty()) allocated_when_lost_ = allocated_;
  step_ = {};
  next_ = served_in_a_row_ = 0;
  is_in_step_ = false;
  leads_.reset();
  fences_.clear();
  packing_ = {};
  slots_.clear();
}

// After an evaluation or a skipped batch, what is live says where the step has resumed.
[[gnu::noinline]] void Planner::relocate(size_t size, StreamId stream) {
  if (is_on_trial()) {
    found_length_ /= 2;  // It cost little, so the same step may be tried again.
    return forget_step();
  }
  served_in_a_row_ = 0;
  const auto found = slots_.find({size, stream, live_});
  is_in_step_ = found != slots_.end();
  if (is_in_step_) next_ = found->second;
}

std::optional<size_t> Planner::age_of(Epoch safe) const {
  const auto later = fences_.upper_bound(safe);
  return later != fences_.begin() ? std::optional(requests_ - std::prev(later)->second) : std::nullopt;
}

void Planner::on_timed(Epoch safe_at_first, std::optional<Epoch> safe_when_ready) {
  if (!leads_ || !wants_timing()) return;
  timed_at_ = requests_;
  // A fence that has passed only because the host lately waited says nothing about other steps.
  if (const std::optional<size_t> age = age_of(safe_at_first); age && 2 * *age < requests_ - waited_at_)
    leads_->shorten(next_, *age, /*host_waited=*/false);
  if (!safe_when_ready) return;
  if (const std::optional<size_t> age = age_of(*safe_when_ready))
    leads_->shorten(next_, *age, /*host_waited=*/true);
  on_wait();
}

std::optional<Planner::Draft> Planner::end_trial() {
  if (!leads_) return std::nullopt;
  Draft draft{std::move(step_), std::move(*leads_), requests_};
  forget_step();
  return draft;
}

// A step's first gather often comes straight after its peak, and is large.
std::optional<Packing> Planner::Draft::pack() const {
  std::optional<Packing> packing = lowtide::pack(step, leads.all());
  if (!packing) return std::nullopt;
  const size_t worth_the_wait = packing->live_peak / 25;
  const auto shorter =
      packing->size > packing->live_peak + worth_the_wait ? leads.with_one_full_wait(step) : std::nullopt;
  std::optional<Packing> tighter = shorter ? lowtide::pack(step, *shorter) : std::nullopt;
  return tighter && tighter->size + worth_the_wait < packing->size ? tighter : packing;
}

void Planner::follow(Draft draft, Packing packing, Address base) {
  forget_step();
  for (size_t index = 0; index < draft.step.size(); ++index)
    slots_.try_emplace({draft.step[index].size, draft.step[index].stream, draft.step[index].live}, index);
  step_ = std::move(draft.step);
  packing_ = std::move(packing);
  base_ = base;
  next_ = (requests_ - draft.requests) % step_.size();
}

}  // namespace lowtide
