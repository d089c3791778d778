#include "device/expandable_arena.h"

#include <algorithm>

namespace lowtide {
namespace {

// However an operation ends, chunks that it did not map go back to the driver.
class EmptyHanded {
 public:
  explicit EmptyHanded(ChunkMap& chunks, bool during_capture = false) : chunks_(chunks) {
    chunks_.put_off_rollbacks(during_capture);
  }
  ~EmptyHanded() { chunks_.release_in_hand(); }

 private:
  ChunkMap& chunks_;
};

}  // namespace

Plan ExpandableArena::plan(const Lane& lane, size_t size, const Means& means) const {
  const Search search{shape_.chunk_size, means.safe, means.thorough, is_private()};
  Plan plan;
  size_t needed = round_up(size, shape_.chunk_size);
  if (const std::optional<Site> site = find_site(*this, lane, size, search)) {
    plan.site = site->place;
    needed = site->vacant_bytes;
  }
  const size_t shortfall = minus_or_zero(needed, round_down(means.allowance, shape_.chunk_size));
  if (shortfall > 0 && shape_.moves) {
    plan.donors = highest_idle(shortfall, means.least_donor, search,
                               plan.site ? outer(plan.site->span, shape_.chunk_size) : Span{});
  }
  // A long chunk is exchanged for new ones, and may be worth more than was lacking.
  plan.moved_bytes = std::min(total_size(plan.donors), needed);
  for (const Place& donor : plan.donors) {
    chunks_.for_each_chunk(donor.span, [&](const ChunkMap::Mapping& each) {
      plan.moved_chunks += each.span.size == shape_.chunk_size ? 1 : 0;
    });
  }
  plan.created_bytes = needed - plan.moved_bytes;
  return plan;
}

// Taking from the top keeps the low addresses, which hits prefer, in one piece. Taking the smallest holes
// first looks thriftier, but it perforates the range: fewer holes merge, so more requests miss, and so more
// move.
std::vector<Place> ExpandableArena::highest_idle(size_t wanted, size_t least_hole, const Search& search,
                                                 Span except) const {
  std::vector<Place> places;
  const std::vector<Place> runs = find_idle_runs(*this, search);
  for (auto run = runs.rbegin(); run != runs.rend() && wanted > 0; ++run) {
    if (run->span.size < least_hole) continue;
    const Span idle = run->span;
    for (const Span part : {between(std::max(idle.begin, except.end()), idle.end()),
                            between(idle.begin, std::min(idle.end(), except.begin))}) {
      const Span whole = chunks_.within(part);
      const size_t taken = std::min(whole.size, wanted);
      if (taken == 0) continue;
      places.push_back({run->near, chunks_.around({whole.end() - taken, taken})});
      wanted = minus_or_zero(wanted, places.back().span.size);
    }
  }
  return places;
}

Block* ExpandableArena::carry_out(const Plan& plan, Lane& lane, size_t size) {
  const std::optional<Place> site = plan.site ? plan.site : start_region(size, lane.stream);
  if (!site) return nullptr;
  const EmptyHanded afterwards(chunks_, plan.during_capture);
  // Creating is the step that may find the card full, so what can be made before anything moves, is.
  if (plan.long_chunk == 0 && !chunks_.top_up(plan.created_bytes)) return nullptr;
  unmap(plan.donors);
  // Donors that will not be mapped again make room for the chunks that replace them.
  chunks_.release_spent();
  if (plan.long_chunk != 0) chunks_.release_in_hand();
  return map_vacancies(*site, lane, plan.long_chunk) ? carve(site->near, site->span, lane) : nullptr;
}

std::vector<Place> ExpandableArena::releasable(Epoch safe, size_t wanted) const {
  return highest_idle(wanted, 0, {shape_.chunk_size, safe, /*thorough=*/wanted == kUnlimited}, Span{});
}

void ExpandableArena::release(const std::vector<Place>& places) {
  const EmptyHanded afterwards(chunks_);
  unmap(places);
}

std::optional<Place> ExpandableArena::start_region(size_t size, StreamId stream) {
  const std::optional<Span> addresses = chunks_.reserve(shape_.region_size, size);
  if (!addresses) return std::nullopt;
  return Place{add_region(*addresses, stream), {addresses->begin, size}};
}

bool ExpandableArena::restore_region(Span region, const std::vector<Span>& mapped, Lane& lane) {
  size_t wanted = 0;
  for (const Span span : mapped) {
    if (inner(span, shape_.chunk_size) != span || span.begin < region.begin || span.end() > region.end())
      return false;
    wanted += span.size;
  }
  const EmptyHanded afterwards(chunks_);
  if (inner(region, shape_.chunk_size) != region || !chunks_.top_up(wanted) || !chunks_.reserve_at(region)) {
    return false;
  }
  Block* first = add_region(region, lane.stream);
  return std::all_of(mapped.begin(), mapped.end(), [&](Span span) {
    return map_vacancies({first, span}, lane);
  });
}

void ExpandableArena::unmap(const std::vector<Place>& places) {
  for (const Place& place : places) {
    prepare_change();
    chunks_.unmap(place.span);
    const StreamId stream = place.near->lane->stream;
    vacate(place.near, place.span);
    observer().on_unbacked(*this, place.span, stream);
  }
}

bool ExpandableArena::map_vacancies(const Place& site, Lane& lane, size_t long_chunk) {
  const Span chunks = outer(site.span, shape_.chunk_size);
  for (Block* block = site.near; block != nullptr && block->address < chunks.end(); block = block->next) {
    Span vacancy = between(std::max(block->address, chunks.begin), std::min(block->end(), chunks.end()));
    if (block->state != BlockState::kVacant || vacancy.size == 0) continue;
    if (long_chunk != 0) vacancy.size = std::min(vacancy.size, long_chunk);
    prepare_change();
    const bool is_mapped =
        long_chunk != 0 ? chunks_.map_one_new(vacancy) : chunks_.top_up(vacancy.size) && chunks_.map(vacancy);
    if (!is_mapped) return false;
    block = fill(block, vacancy, lane);
    observer().on_backed(*this, vacancy, lane.stream);
  }
  return true;
}

}  // namespace lowtide
