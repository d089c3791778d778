// Blocks at chosen addresses: a pool's checkpoints, and the layout of an earlier process. These throw if the
// addresses are taken. The last two need a ContextScope.
#pragma once

#include "heaps/views.h"

namespace lowtide {

// The live blocks of a pool at some moment, in address order.
struct Checkpoint {
  PoolId pool;
  std::vector<BlockView> blocks;
};

Checkpoint checkpoint_of(Pool& pool);
// Does all that may fail or wait, and returns the pool's live blocks. Once the caller has freed them, each of
// the checkpoint's can be revived, in order.
std::vector<Block*> prepare_restore(Mutex& mutex, Memory& memory, const Checkpoint& checkpoint)
    LOWTIDE_REQUIRES(mutex);
Block* revive(const Pool& pool, const BlockView& block, Block* previous);

// Null when out of memory.
Block* place_at(Mutex& mutex, Memory& memory, Address address, const Request& request)
    LOWTIDE_REQUIRES(mutex);
void restore_region(Memory& memory, PoolId id, Scale scale, Span region, const std::vector<Span>& mapped,
                    StreamId stream);

}  // namespace lowtide
