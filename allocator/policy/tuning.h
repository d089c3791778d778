// The constants behind the defaults. They are not options: benchmarks vary them to show what each is worth.
#pragma once

#include "base/units.h"

namespace lowtide {

struct Tuning {
  // Requests up to this size live apart, so that a small survivor cannot hold a large chunk.
  size_t largest_small = kMiB;
  size_t small_chunk = 2 * kMiB;
  // The driver's cost is per chunk, hardly per byte. Twice this halves the calls, but strands enough at the
  // ends of holes to fail on a card where PyTorch's expandable segments finish.
  size_t large_chunk = 8 * kMiB;

  // The watermark is the live peak plus a share, which the governor may raise to the second one. A share of a
  // small peak is less than a chunk, so each has a floor.
  double headroom = 0.01;
  size_t least_headroom = 8 * kMiB;
  double raised_headroom = 0.03;
  size_t least_raised_headroom = 32 * kMiB;

  // Taking a chunk or two from a small hole costs more than it saves. The vacancy stays, cuts the range in
  // two, and strands part of a chunk at every later peak. So crumbs, holes under both of these sizes, are
  // moved only to keep reserved memory within the ceiling above the live peak, or within the card.
  size_t largest_crumb = 32 * kMiB;
  double crumb_share = 0.02;
  double crumb_ceiling = 0.06;

  // A peak that rises by this much is a new regime, and what the governor learnt about moves is forgotten.
  double new_regime = 0.005;
  // The governor's clock counts allocations, in spans. It looks at the last 16.
  size_t span = 1000;
  int tolerated_spans_with_moves = 2;
  size_t tolerated_waits = 32;
  // Some programs cannot be laid out within the raised headroom, and would move and wait on every step for
  // good. Each time that this many shortfalls recur in a row at the cap, it rises by as much again, up to
  // this share. Going there at once cost 15% on programs that 6% settles.
  size_t tolerated_shortfalls_at_cap = 48;
  double last_headroom = 0.15;

  // Trims are a habit after this many in a row, at most this many spans apart. Rarer ones cost little beside
  // the work between them, and are often meant to make way for another process.
  size_t trims_in_habit = 16;
  size_t spans_between_trims = 32;
  double peak_kept_by_trim = 0.98;  // so a spike halves in 34 steps
  // Of what may be used of the card: a long chunk, and what a trim may leave held but not live. Past that the
  // habit ends, and the next needs this many times more trims.
  double longest_chunk_share = 0.005;
  double tolerated_pinned_share = 0.05;
  size_t back_off = 8;

  // Growth for speed leaves this share of the card, up to this much, for NCCL and other libraries.
  double spared_share = 0.05;
  size_t most_spared = 2 * kGiB;

  double wait_deadline_seconds = 1;
};

}  // namespace lowtide
