// What PyTorch's settings, and the other libraries in the process, ask of the allocator. Unlike options,
// these change while the program runs.
#pragma once

#include <array>
#include <bit>
#include <optional>

#include "base/units.h"

namespace lowtide {

// The comments give PyTorch's keys.
struct TorchSettings {
  std::optional<bool> expandable;  // expandable_segments, if the program has given it
  double fraction = 1;             // per_process_memory_fraction, under throw_on_cudamalloc_oom
  bool reuses_in_capture = false;  // graph_capture_record_stream_reuse
  // roundup_power2_divisions, for each power of two from a MiB up.
  std::optional<std::array<size_t, 16>> divisions;

  // As in PyTorch, the rest concern only plain segments.
  size_t oversize = kUnlimited;       // max_split_size_mb
  size_t oversize_slack = 20 * kMiB;  // max_non_split_rounding_mb
  size_t shared_segment = 20 * kMiB;  // large_segment_size_mb
  double collection_threshold = 0;    // garbage_collection_threshold
  bool unlocks_for_segments = false;  // release_lock_on_cudamalloc

  // What a block's size must be a multiple of, or zero.
  size_t step_for(size_t bytes) const {
    if (!divisions) return 0;
    const size_t power = std::bit_width(std::max(bytes / kMiB, size_t{1})) - 1;
    const size_t parts = (*divisions)[std::min(power, divisions->size() - 1)];
    return parts > 1 ? std::bit_floor(bytes) / parts : 0;
  }
};

struct Surroundings {
  TorchSettings torch;
  bool takes_handles = false;       // a library may take a handle of any tensor
  bool takes_pool_handles = false;  // or of those in a private pool
  bool captures_unseen =
      false;  // one may capture a stream at any time, which a fence or an unmap would break

  // Whoever takes a handle of memory gets the kind that PyTorch's settings promise.
  bool may_map_pools() const { return torch.expandable.value_or(!takes_handles && !takes_pool_handles); }
  bool maps_ordinary_memory() const { return torch.expandable.value_or(!takes_handles); }
};

}  // namespace lowtide
