#include "planning/leads.h"

#include <map>

namespace lowtide {
namespace {

// The card takes a millisecond or more to fill and read this much.
constexpr size_t kLeastWork = kGiB;
constexpr size_t kLongStep = 100 * kGiB;
constexpr ptrdiff_t kFewTurns = 4;

// The bytes that are requested before each slot, over two repetitions.
std::vector<size_t> running_totals(const Step& step) {
  std::vector<size_t> totals(1);
  for (size_t time = 0; time < 2 * step.size(); ++time)
    totals.push_back(totals.back() + step[time % step.size()].size);
  return totals;
}

// For each slot, how many requests before it add up to `bytes`. At most all of them.
std::vector<size_t> leads_of(const std::vector<size_t>& totals, size_t bytes) {
  const size_t count = totals.size() / 2;
  std::vector<size_t> leads(count);
  for (size_t index = 0, begin = 0; index < count; ++index) {
    begin = std::max(begin, index);
    while (totals[count + index] - totals[begin + 1] >= bytes) ++begin;
    leads[index] = count + index - begin;
  }
  return leads;
}

size_t swing_of(const Step& step) {
  size_t lowest = kUnlimited;
  size_t highest = 0;
  for (const Slot& slot : step)
    lowest = std::min(lowest, slot.live), highest = std::max(highest, slot.live + slot.size);
  return highest - lowest;
}

}  // namespace

Leads::Leads(const Step& step) : begins_turn_(step.size()), is_worth_timing_(step.size()) {
  const size_t count = step.size();
  const std::vector<size_t> totals = running_totals(step);
  const size_t swing = swing_of(step);
  least_ = leads_of(totals, kLeastWork);
  // A fence also covers the collectives queued before it, so a short turn needs more lead than its own
  // length.
  leads_ = leads_of(totals, std::max(kLeastWork, swing / 2));

  std::map<StreamId, size_t> last_request;
  size_t left_at = 0;  // when the stream whose turn it is ended its previous one
  for (size_t time = 1; time < 3 * count; ++time) {
    const size_t index = time % count;
    begins_turn_[index] = step[index].stream != step[(time - 1) % count].stream;
    if (begins_turn_[index]) left_at = last_request[step[index].stream] + 1;
    last_request[step[index].stream] = time;
    // Where one stream makes every request, only the deferred blocks need a lead.
    if (time < 2 * count || last_request.size() == 1) continue;
    const size_t lead = std::min(count, time - left_at);
    leads_[index] = std::max(leads_[index], lead);
    is_worth_timing_[index] =
        begins_turn_[index] && totals[count + index] - totals[count + index - lead] >= swing / 2;
  }
  if (std::ranges::count(begins_turn_, true) <= kFewTurns) is_worth_timing_ = begins_turn_;
  timed_ = leads_;
}

void Leads::shorten(size_t index, size_t age, bool host_waited) {
  do {
    timed_[index] = std::min(timed_[index], age);
    leads_[index] = std::min(leads_[index], std::max(age++, host_waited ? least_[index] : 0));
    index = (index + 1) % leads_.size();
  } while (!begins_turn_[index]);
}

std::optional<std::vector<size_t>> Leads::with_one_full_wait(const Step& step) const {
  const size_t count = step.size();
  size_t best = 0;
  size_t most = 0;
  for (size_t begin = 0; begin < count; ++begin) {
    size_t bytes = 0;
    for (size_t index = begin; begins_turn_[begin] && timed_[index] < leads_[index];
         index = (index + 1) % count) {
      bytes += step[index].size;
      if (begins_turn_[(index + 1) % count]) break;
    }
    if (bytes > most) most = bytes, best = begin;
  }
  if (most == 0 || running_totals(step)[count] < kLongStep) return std::nullopt;
  std::vector<size_t> leads = leads_;
  do {
    leads[best] = timed_[best];
    best = (best + 1) % count;
  } while (!begins_turn_[best]);
  return leads;
}

}  // namespace lowtide
