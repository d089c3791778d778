#pragma once

#include <functional>
#include <map>

#include "heaps/heap.h"

namespace lowtide {

// Memory set apart for CUDA graphs or a torch.cuda.MemPool. A free block in a pool that is in use is not
// spare memory: replays write to it without telling anyone, and libraries may have registered it. So it is
// never moved, and never lent to another stream.
struct Pool {
  PoolId id;
  int uses = 0;
  bool is_mem_pool = false;
  bool has_checkpoint = false;
  // Code that cannot be seen may take a handle of a pool's tensor, so a pool is plain until that wastes
  // memory.
  bool has_outgrown_segments = false;
  bool maps_huge_blocks = false;  // as a large graph pool does. Those that others take are small
  size_t peak = 0;                // of the bytes in use, as its misses have seen them
  bool lends_when_out_of_memory = false;
  bool splits = true;
  std::shared_ptr<SegmentSource> source;
  Epoch unused_since = Epoch::kNeverUsed;  // a replay may be running until this epoch's fence has passed
  std::optional<Heap> heap;                // from the first allocation on
  std::set<StreamId> captured_on;
};

// A device's pools, and the scopes that route allocations to them.
class Pools {
 public:
  using Filter = std::function<bool(StreamHandle)>;

  // It makes the pool if need be.
  void use_mem_pool(PoolId id, const std::shared_ptr<SegmentSource>& source);
  // Both throw unless there is such a pool. The pointer keeps it valid while the device's lock is released.
  const std::shared_ptr<Pool>& at(PoolId id) const;
  // Returns the streams that this lets go of.
  std::set<StreamId> release(PoolId id, Epoch now);
  void set_lends(PoolId id, bool lends);

  void begin_scope(PoolId id, Filter filter, std::optional<StreamHandle> capturing);
  // Returns whether it was a capture's.
  bool end_scope(PoolId id);
  bool has_scopes() const { return !scopes_.empty(); }
  // The newest scope's pool whose filter accepts the stream, or null. Filters may ask which thread this is.
  std::shared_ptr<Pool> route(StreamHandle stream);

  // The streams on which living graphs were captured. A graph may still write to an ordinary block that such
  // a stream has freed, as PyTorch frees cuBLAS's workspace. So their free blocks are neither lent nor moved.
  const std::multiset<StreamId>& anchored() const { return anchored_; }

  std::map<PoolId, std::shared_ptr<Pool>>& all() { return pools_; }
  const std::map<PoolId, std::shared_ptr<Pool>>& all() const { return pools_; }

 private:
  struct Scope {
    PoolId pool;
    Filter filter;
    bool is_capture;
  };

  Pool& use(PoolId id);
  void anchor(Pool& pool, StreamId stream);

  std::map<PoolId, std::shared_ptr<Pool>> pools_;
  std::vector<Scope> scopes_;
  std::multiset<StreamId> anchored_;
};

}  // namespace lowtide
