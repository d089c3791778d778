#include <cstdio>
#include <set>

#include "base/log.h"
#include "model/model.h"

namespace lowtide::testing {

void Model::check() const {
  if (lowtide_sim_hazards() != 0) std::fprintf(stderr, "%s\n", lowtide_sim_last_hazard());
  LOWTIDE_CHECK_OP(lowtide_sim_hazards(), ==, 0);
  card_->check_invariants();

  size_t live_bytes = 0;
  std::map<OwnerId, size_t> bytes_by_owner;
  for (const auto& [block, shadow] : live_) {
    LOWTIDE_CHECK(intact(block, shadow.bytes, shadow.mark));
    // A pool that does not split hands out more than was asked for.
    const size_t size =
        shadow.pool == PoolId{} ? round_up(shadow.bytes, kAlignment) : card_->backing_of(block)->block.size;
    live_bytes += size;
    bytes_by_owner[shadow.owner] += size;
  }
  card_->with_ledger([&](Ledger& ledger, BlockTable&) {
    for (const auto& held : bytes_by_owner)
      LOWTIDE_CHECK_OP(ledger.find({held.first})->now.bytes, ==, held.second);
  });

  const DeviceStatistics statistics = card_->statistics();
  LOWTIDE_CHECK_OP(statistics.all.live_bytes.current(), ==, live_bytes);
  LOWTIDE_CHECK_OP(statistics.all.live_blocks.current(), ==, live_.size());
  LOWTIDE_CHECK_OP(statistics.events.out_of_memory, ==, out_of_memory_);
  // After a failed release the driver holds more than is counted, until the next call that can retry it.
  const size_t reserved = statistics.all.reserved_bytes.current();
  if (lowtide_sim_faults_fired() == 0) LOWTIDE_CHECK_OP(reserved, ==, lowtide_sim_used(0));
  LOWTIDE_CHECK_OP(reserved, <=, lowtide_sim_used(0));
  // A limit that is lowered takes nothing away.
  LOWTIDE_CHECK_OP(reserved, <=, std::max(reserved_before_, limit()));
  if (setup_.options.mode != Mode::kMoving) LOWTIDE_CHECK_OP(statistics.moves, ==, 0);
}

size_t Model::limit() const {
  const size_t card = setup_.mib * kMiB;
  return std::min(share_of(card, fraction_), setup_.options.limit ? setup_.options.limit->of(card) : card);
}

void Model::check_is_vacant(Span span) const {
  const auto above = live_.lower_bound(span.begin);
  if (above != live_.end()) LOWTIDE_CHECK_OP(span.end(), <=, above->first);
  if (above != live_.begin())
    LOWTIDE_CHECK_OP(std::prev(above)->first + std::prev(above)->second.bytes, <=, span.begin);
  for (const Graph& graph : graphs_) {
    for (const Span scratch : graph.scratch)
      LOWTIDE_CHECK(scratch.end() <= span.begin || span.end() <= scratch.begin);
  }
}

// Out of memory is right only if the chunks that live blocks touch, and the pools, leave no room.
void Model::check_does_not_fit(size_t bytes) {
  if (setup_.options.mode == Mode::kFixed || is_capturing_ || lowtide_sim_faults_fired() != 0) return;
  const auto chunk_for = [&](size_t size) {
    return size <= setup_.tuning.largest_small ? setup_.tuning.small_chunk : setup_.tuning.large_chunk;
  };
  size_t needed = round_up(bytes, chunk_for(bytes));
  std::set<Address> pinned;
  for (const auto& [block, shadow] : live_) {
    const size_t chunk_size = chunk_for(shadow.bytes);
    const Span chunks = shadow.pool == PoolId{} ? card_->backing_of(block)->memory : Span{};
    for (Address chunk = chunks.begin; chunk < chunks.end(); chunk = chunk + chunk_size)
      needed += pinned.insert(chunk).second ? chunk_size : 0;
  }
  for (const SegmentView& segment : card_->segments())
    needed += segment.pool != PoolId{} ? segment.span.size : 0;
  LOWTIDE_CHECK_OP(needed, >, std::min(limit(), setup_.mib * kMiB - neighbour_bytes_));
  ++reached_["justified refusals"];
}

void Model::note_driver_error() {
  LOWTIDE_CHECK_OP(++reached_["driver errors"], <=, lowtide_sim_faults_fired());
}

}  // namespace lowtide::testing
