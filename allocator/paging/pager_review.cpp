#include "paging/pager.h"

namespace lowtide {
namespace {

// A review takes the host about as long as the card takes to touch this part of its memory.
constexpr size_t kReviewsInACard = 256;
constexpr uint64_t kMostOperatorsBetween = 64;
// Each byte that an operator makes earns a byte of copying, and so do this many that it reads.
constexpr size_t kTouchedForACopy = 8;

}  // namespace

void Pager::review() {
  if (touched_ < capacity_ / kReviewsInACard && operators_ % kMostOperatorsBetween != 0) return;
  if (!is_paging() && memory_.meter.statistics.spilled_bytes.current() == 0) return;
  if (!knows_what_runs_ || memory_.captures.any_open() || program_.is_in_extension()) return;
  if (std::exchange(is_reviewing_, true)) return;
  const Finally afterwards([&] { is_reviewing_ = false; });
  catch_up_with_unseen_work(/*waits=*/false);
  if (is_paging()) fence_early();
  if (is_paging() && for_extensions_ != 0) make_room(for_extensions_, std::nullopt, Need::kNow);
  const Survey all = survey();
  const Outlook ahead = outlook(all.tensors);
  const PagePlan plan = plan_paging(all.tensors, ahead);
  credit_ = std::min(credit_ + std::exchange(touched_, 0) / kTouchedForACopy, 2 * ahead.window);
  fetch_ahead(all, plan, ahead);
  if (may_page()) copy_ahead(all, plan, ahead);
  if (is_paging() && !demand_.is_over()) return;
  // What no operator uses would otherwise be on its way for ever.
  for (size_t index = 0; index < all.pages.size(); ++index) {
    Page& page = *all.pages[index];
    if (page.block != nullptr && all.tensors[index].where == Pageable::Where::kComing)
      fetch(page, Need::kEarly, 0);
  }
}

// A miss can then take chunks that were given up a while ago, and leave the card its newer work to do.
void Pager::fence_early() {
  constexpr size_t kMostInFlight = 1024;
  Fences& fences = memory_.fences;
  if (!memory_.may_fence_early()) return;
  const driver::ContextScope scope(memory_.gpu);
  for (Arena* arena : memory_.ordinary->arenas()) {
    if (arena->category().scale == Scale::kLarge) arena->keep_free_times(fences.now());
  }
  fences.poll();
  if (fences.in_flight() < kMostInFlight) fences.take();
}

// In a forward pass, copies keep pace with the work. The program's own, as for an `item()`, would otherwise
// wait behind a long queue.
bool Pager::spend_credit(size_t bytes, const Outlook& ahead) {
  if (!order_.is_in_forward() || demand_.is_over()) return true;
  if (credit_ < std::min(bytes, ahead.window)) return false;
  credit_ = minus_or_zero(credit_, bytes);
  return true;
}

void Pager::fetch_ahead(const Survey& all, const PagePlan& plan, const Outlook& ahead) {
  const auto goes_on = [&](Page& page, Need need) LOWTIDE_REQUIRES(mutex_) {
    if (page.block == nullptr || page.holds > 0) return true;
    // A copy may run beside the card's work only if a write would be seen.
    if (page.storage->watch()) return start_fetch(page, need, 0);
    const bool is_in_use = page.taken_until > operators_ || (page.uses.role == Role::kActivation &&
                                                             !page.storage->is_held_by_autograd_alone());
    return is_in_use || (ahead.overflow + ahead.next_overflow == 0 && fetch(page, need, 0));
  };
  for (const size_t index : plan.due) {
    if (!goes_on(*all.pages[index], Need::kDue)) return;
  }
  for (const size_t index : plan.early) {
    if (!spend_credit(all.tensors[index].size, ahead) || !goes_on(*all.pages[index], Need::kEarly)) return;
  }
}

void Pager::copy_ahead(const Survey& all, const PagePlan& plan, const Outlook& ahead) {
  for (const size_t index : plan.copy_out) {
    Page& page = *all.pages[index];
    if (page.block == nullptr || !may_leave(page)) continue;
    if (!spend_credit(page.block->size, ahead)) return;
    if (!mover_.copy_out(mutex_, page) && mover_.host_is_full()) return;
  }
}

}  // namespace lowtide
