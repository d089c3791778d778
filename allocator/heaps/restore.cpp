#include "heaps/restore.h"

#include "base/text.h"

namespace lowtide {
namespace {

// In address order.
std::vector<Block*> blocks_of(const Pool& pool, BlockState state) {
  std::vector<Block*> found;
  for (const Arena* arena : pool.heap ? pool.heap->arenas() : std::vector<Arena*>()) {
    arena->for_each_block([&](Block* block) {
      if (block->state == state) found.push_back(block);
    });
  }
  std::sort(found.begin(), found.end(),
            [](const Block* a, const Block* b) { return a->address < b->address; });
  return found;
}

// Null if the pool has given the memory up.
Arena* arena_behind(const Pool& pool, Span span) {
  for (Arena* arena : pool.heap ? pool.heap->arenas() : std::vector<Arena*>()) {
    if (arena->backs(span)) return arena;
  }
  return nullptr;
}

[[noreturn]] void refuse(Span span, const char* why) {
  throw Error("Cannot place " + format_bytes(span.size) + " at " + format_address(pointer_to(span.begin)) +
              ": " + why + ".");
}

}  // namespace

Checkpoint checkpoint_of(Pool& pool) {
  pool.has_checkpoint = true;
  Checkpoint checkpoint{pool.id};
  for (const Block* block : blocks_of(pool, BlockState::kLive)) checkpoint.blocks.push_back(view_of(*block));
  return checkpoint;
}

std::vector<Block*> prepare_restore(Mutex& mutex, Memory& memory, const Checkpoint& checkpoint) {
  const std::shared_ptr<Pool> pool = memory.pools.at(checkpoint.pool);
  // Other threads may use the pool while this waits, so it looks again afterwards.
  for (std::set<Block*> awaited;;) {
    if (pool->uses == 0)
      throw Error("A checkpoint cannot be restored once its memory pool has been released.");
    for (const BlockView& block : checkpoint.blocks) {
      if (arena_behind(*pool, block.span) == nullptr) refuse(block.span, "the pool has given that memory up");
    }
    std::vector<Block*> live = blocks_of(*pool, BlockState::kLive);
    std::set<driver::Gpu*> users;
    for (Block* block : live) {
      if (block->used_by_other_streams && awaited.insert(block).second)
        users.merge(memory.deferred.users_of(block));
    }
    if (users.empty() && blocks_of(*pool, BlockState::kDeferred).empty()) {
      for (Block* block : live) {
        if (std::exchange(block->used_by_other_streams, false)) memory.deferred.forget_uses(block);
      }
      return live;
    }
    if (memory.captures.any_open())
      throw Error("A checkpoint cannot wait for other streams during a capture.");
    const driver::ContextScope scope(memory.gpu);
    memory.synchronize(mutex, users);
  }
}

Block* revive(const Pool& pool, const BlockView& block, Block* previous) {
  const bool is_near =
      previous != nullptr && arena_of(*previous).region_of(previous->address).span.contains(block.span.begin);
  Arena& arena = is_near ? arena_of(*previous) : *arena_behind(pool, block.span);
  return arena.carve(is_near ? previous : arena.region_of(block.span.begin).first, block.span,
                     arena.lane(block.stream));
}

Block* place_at(Mutex& mutex, Memory& memory, Address address, const Request& request) {
  if (!memory.ordinary || request.bytes > SizeClasses::kLargestBlock)
    refuse({address, request.bytes}, "the allocator holds no such memory");
  const Span span{address, memory.size_for(request.bytes)};
  const std::shared_ptr<Pool> pool = memory.pools.route(request.stream);
  const Heap& heap = memory.heap_of(pool.get());
  const StreamId stream = identify(request.stream);
  for (const bool has_waited : {false, true}) {
    if (has_waited && !memory.captures.any_open()) memory.synchronize(mutex);
    const Search search = pool != nullptr ? Search{} : memory.search(memory.fences.safe());
    for (Arena* arena : heap.arenas()) {
      if (arena->category().scale != heap.arena_for(span.size, /*is_plain=*/true).category().scale) continue;
      const std::optional<Site> site = site_at(arena->lane(stream), arena->grain(), span, search);
      if (!site || bits(address) % kAlignment != 0) continue;
      if (site->needed > memory.room_within_limit()) return nullptr;
      const Finally afterwards([&] { memory.supply.release(); });
      return arena->build(mutex, *site, request.stream, memory.captures.any_open());
    }
  }
  refuse(span, "it is not free memory of this stream and pool");
}

void restore_region(Memory& memory, PoolId id, Scale scale, Span region, const std::vector<Span>& mapped,
                    StreamId stream) {
  if (!memory.open()) refuse(region, "the card is full");
  Pool* pool = id != PoolId{} ? memory.pools.at(id).get() : nullptr;
  if (memory.supply.granularity == 0 || (pool != nullptr && pool->source != nullptr))
    refuse(region, "this memory is made of fixed segments");
  if (pool != nullptr) pool->has_outgrown_segments = true;
  Arena& arena = memory.heap_of(pool).arena_for(scale == Scale::kSmall ? 1 : kUnlimited, /*is_plain=*/false);
  const Finally afterwards([&] { memory.supply.release(); });
  if (!arena.restore_region(region, mapped, arena.lane(stream)))
    refuse(region, "the addresses are taken or misaligned, or the card is full");
}

}  // namespace lowtide
