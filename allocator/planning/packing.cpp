#include "planning/packing.h"

#include <cmath>
#include <utility>

#include "base/address_map.h"

namespace lowtide {
namespace {

constexpr size_t kMostRounds = 30;
constexpr size_t kMostComparisons = 20'000'000;  // about a second

// One attempt. Each block in turn gets the lowest addresses that no rival has.
class FirstFit {
 public:
  FirstFit(const Step& step, const std::vector<size_t>& leads)
      : step_(step),
        leads_(leads),
        offsets_(step.size()),
        last_seen_by_(step.size(), kUnlimited),
        buckets_(step.size() / kBucket + 1) {}

  size_t place(size_t index) {
    taken_.clear();
    for_each_bucket(index, [&](std::vector<size_t>& bucket) {
      for (const size_t other : bucket) {
        if (std::exchange(last_seen_by_[other], index) != index &&
            (is_in_the_way(other, index) || is_in_the_way(index, other)))
          taken_.emplace_back(offsets_[other], offsets_[other] + step_[other].size);
      }
    });
    for_each_bucket(index, [&](std::vector<size_t>& bucket) { bucket.push_back(index); });
    std::ranges::sort(taken_);
    size_t& offset = offsets_[index];
    for (const auto& [begin, end] : taken_) {
      if (begin >= offset + step_[index].size) break;
      offset = std::max(offset, end);
    }
    return offset;
  }

 private:
  static constexpr size_t kBucket = 32;  // requests

  bool is_in_the_way(size_t earlier, size_t later) const {
    const size_t gap = later >= earlier ? later - earlier : later + step_.size() - earlier;
    return gap <
           step_[earlier].lifetime + (step_[earlier].needs_fence_before(step_[later]) ? leads_[later] : 0);
  }

  // Those from the start of its lead until it is freed.
  template <class Visit>
  void for_each_bucket(size_t index, const Visit& visit) {
    const size_t count = step_.size();
    for (size_t done = 0; done < std::min(count, leads_[index] + step_[index].lifetime);) {
      const size_t time = (index + count - leads_[index] + done) % count;
      visit(buckets_[time / kBucket]);
      done += std::min(kBucket - time % kBucket, count - time);
    }
  }

  const Step& step_;
  const std::vector<size_t>& leads_;
  std::vector<size_t> offsets_;
  std::vector<size_t> last_seen_by_;
  std::vector<std::vector<size_t>> buckets_;  // the blocks that have been placed, by time
  std::vector<std::pair<size_t, size_t>> taken_;
};

size_t live_peak_of(const Step& step) {
  std::vector<size_t> freed(3 * step.size());
  size_t live = 0;
  size_t peak = 0;
  for (size_t time = 0; time < 2 * step.size(); ++time) {
    const Slot& slot = step[time % step.size()];
    live -= freed[time];
    if (slot.is_kept()) continue;
    freed[time + slot.lifetime] += slot.size;
    peak = std::max(peak, live += slot.size);
  }
  return peak;
}

// The second repetition finds what the first left at each address.
void mark_fences(const Step& step, Packing& packing) {
  const size_t count = step.size();
  AddressMap<std::optional<size_t>> last_requested(std::nullopt);
  for (size_t time = 0; time < 2 * count; ++time) {
    const Slot& slot = step[time % count];
    if (slot.is_kept()) continue;
    const Span span{Address{packing.entries[time % count].offset}, slot.size};
    size_t last_free = 0;
    last_requested.for_each(span, [&](Span, std::optional<size_t> then) {
      if (then && step[*then % count].needs_fence_before(slot))
        last_free = std::max(last_free, *then + step[*then % count].lifetime);
    });
    if (time >= count && last_free != 0) packing.entries[last_free % count].takes_fence = true;
    last_requested.assign(span, time);
  }
}

}  // namespace

// The largest go first. Those that end up above the live peak go earlier in the next round.
std::optional<Packing> pack(const Step& step, const std::vector<size_t>& leads) {
  std::vector<size_t> order;
  std::vector<double> priority(step.size());
  size_t comparisons = 1;
  for (size_t index = 0; index < step.size(); ++index) {
    if (step[index].is_kept()) continue;
    order.push_back(index);
    priority[index] = static_cast<double>(step[index].size) *
                      std::pow(step[index].lifetime, 0.01);  // longer first, of equals
    comparisons += std::min(step.size(), step[index].lifetime + leads[index]);
  }
  if (order.empty() || comparisons > kMostComparisons) return std::nullopt;

  const size_t live_peak = live_peak_of(step);
  Packing best{.size = kUnlimited};
  for (size_t rounds = std::min(kMostRounds, kMostComparisons / comparisons);
       rounds > 0 && best.size > live_peak + live_peak / 100; --rounds) {
    std::ranges::sort(order, std::greater(),
                      [&](size_t index) { return std::pair(priority[index], ~index); });
    FirstFit first_fit(step, leads);
    Packing packing{std::vector<Packing::Entry>(step.size()), 0, live_peak};
    for (const size_t index : order) {
      const size_t end = (packing.entries[index].offset = first_fit.place(index)) + step[index].size;
      packing.size = std::max(packing.size, end);
      if (end > live_peak) priority[index] *= 2;
    }
    if (packing.size < best.size) best = std::move(packing);
  }
  mark_fences(step, best);
  return best;
}

}  // namespace lowtide
