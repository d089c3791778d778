// Giving idle memory back. During a capture these do nothing. Each needs a ContextScope.
#pragma once

#include "heaps/memory.h"

namespace lowtide {

// Waits for the device if there is idle memory, and releases all of it. Given a pool, only that pool's.
void release_idle(Mutex& mutex, Memory& memory, PoolId only = {}, Effort effort = Effort::kEveryHole)
    LOWTIDE_REQUIRES(mutex);

// The same for spilled memory. Pinning takes long, so this is no part of what a miss does.
void release_spilled(Mutex& mutex, Memory& memory) LOWTIDE_REQUIRES(mutex);
// One tick of its timer. It releases what no spill has needed for a whole period.
void release_spilled_if_idle(Mutex& mutex, Memory& memory) LOWTIDE_REQUIRES(mutex);

// What PyTorch's garbage_collection_threshold asks before a plain segment is added.
void release_past_threshold(Mutex& mutex, Memory& memory) LOWTIDE_REQUIRES(mutex);
// Before one is added for the sake of a library that takes handles: the idle ones, if sizes have outgrown
// them.
void release_outgrown(Mutex& mutex, Memory& memory, size_t request) LOWTIDE_REQUIRES(mutex);
// The same for a MemPool that begins to map, unless a graph may use it.
void release_outgrown(Mutex& mutex, Memory& memory, const Pool& pool) LOWTIDE_REQUIRES(mutex);
// Before a pool's request fails: its idle memory, unless a graph or a library may depend on that. Then only
// what max_split_size_mb asks, or nothing.
void release_spare(Mutex& mutex, Memory& memory, const Pool& pool) LOWTIDE_REQUIRES(mutex);

// One tick of release_after. It releases what nothing has needed for a whole period, and never waits for
// work.
void release_unneeded(Mutex& mutex, Memory& memory) LOWTIDE_REQUIRES(mutex);

}  // namespace lowtide
