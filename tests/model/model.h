// A correct but erratic CUDA program, and a shadow of what the allocator must have done for it.
//   model.cpp         the choice of an operation; blocks, streams, limits and faults
//   model_pools.cpp   graphs, memory pools, checkpoints and sharing
//   model_steps.cpp   a step that repeats
//   model_checks.cpp  what must hold afterwards
#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "core/card.h"
#include "driver/error.h"

namespace lowtide::testing {

// Any difference from the shadow aborts, with its operands.
class Model {
 public:
  // Returns a number below its argument. Every choice that the program makes comes from here.
  using Choose = std::function<size_t(size_t)>;
  // How often a run reached each thing that is hard to reach, so that a test can tell that it proved
  // something.
  using Reached = std::map<std::string_view, uint64_t>;

  explicit Model(Choose choose);

  // One operation, and then every check.
  void step();
  // Frees everything, and checks that the driver gets it all back.
  Reached finish();

 private:
  struct Stream {
    StreamHandle handle = nullptr;
    // Readers of its freed blocks, to be joined before it next allocates.
    std::vector<StreamHandle> must_join = {};
  };
  struct Shadow {
    size_t bytes;
    uint64_t mark;
    size_t stream;
    OwnerId owner;
    PoolId pool;
    std::vector<StreamHandle> recorded = {};
    std::string shared_as = {};
    Span segment = {};  // if the memory is plain
  };
  // Its pool's blocks, which were all freed during the capture, and which every replay writes.
  struct Graph {
    PoolId pool;
    std::vector<Span> scratch;
  };
  struct MemPool {
    PoolId id;
    bool lends;
  };
  using Live = std::map<Address, Shadow>;

  CardSetup choose_setup();
  size_t choose_size();
  Live::iterator choose_block();
  // Readies a stream to allocate, and returns its index.
  size_t joined(size_t index);
  size_t choose_joined_stream() { return joined(choose_(streams_.size())); }

  void allocate() { allocate_in({}); }
  void allocate_in(PoolId pool);
  Address allocate_in(PoolId pool, size_t stream, size_t bytes);
  void allocate_where_a_block_was();
  void admit(Address block, Shadow shadow);
  void free_some_block() { free(choose_block()); }
  void free(Live::iterator block);
  void read_elsewhere_and_free();
  void read_and_free(Live::iterator block, StreamHandle reader);
  void record_another_stream();
  void record(Live::iterator live, StreamHandle reader);
  void repeat_a_step();
  void replace_stream();
  void trim();
  void tick() { card_->release_unneeded(), card_->release_spilled_if_idle(); }
  void change_limit();
  void change_settings();
  void let_neighbour_grow_or_shrink();
  void let_card_catch_up();
  void plant_fault();

  void capture_graph();
  void replay_or_drop_graph();
  void open_or_close_pool();
  void allocate_in_pool();
  void restore_checkpoint();
  void share();

  size_t limit() const;
  void check() const;
  void check_is_vacant(Span span) const;
  bool is_judged() const;
  size_t chunk_for(size_t bytes) const;
  Span segment_under(Address block);
  void note_use_of_pool(PoolId pool, Span block);
  size_t most_that_is_held(size_t margin) const;
  void check_does_not_fit(size_t bytes, size_t reserve = 0);
  void note_driver_error();

  Choose choose_;
  Clock clock_;
  CardSetup setup_;
  const bool with_faults_ = choose_(2) == 0;
  Card card_;
  std::vector<Stream> streams_;
  Live live_;
  Span last_freed_;
  std::vector<Graph> graphs_;
  std::vector<MemPool> pools_;
  std::map<PoolId, std::set<Address>> pages_of_pools_;
  StreamHandle graph_stream_ = new_stream();
  bool margins_may_have_gone_ = false;
  bool is_capturing_ = false;
  uint64_t last_mark_ = 0;
  size_t neighbour_bytes_ = 0;
  double fraction_ = 1;
  Surroundings surroundings_;
  size_t reserved_before_ = 0;  // the operation that is under way
  uint64_t out_of_memory_ = 0;
  Reached reached_;
};

}  // namespace lowtide::testing
