// Keeps the coldest tensors in host memory while a step needs more than the card has.
//
// The files are pager.cpp for when it watches, pager_operators.cpp for what the program does to its tensors,
// pager_moves.cpp for making room and fetching, and pager_review.cpp for copying ahead of need.
#pragma once

#include <thread>

#include "paging/mover.h"
#include "prediction/demand.h"
#include "prediction/page_plan.h"

namespace lowtide {

// Of one pass, at the moment when most was in host memory.
struct PagingSummary {
  std::array<size_t, 5> on_host{};  // by Role. Those of no role came there as the last resort
  size_t left_alone = 0;            // on the card, since it could not be paged safely
  size_t traffic = 0;               // of the whole pass, both ways
  WaitTimes waits{};                // of the whole run
};

// Thread-safe: it shares its device's lock. Hearing of operators slows the host, so it watches only a pass
// that may not fit. A driver failure leaves every tensor whole, where it was.
class Pager {
 public:
  // What a running operator or autograd node may have the addresses of. None of it moves until end_holds().
  using Holds = std::vector<PageRef>;

  Pager(Mutex& mutex, Memory& memory, BlockTable& blocks, Listener* const& listener, Program& program);

  // The program's calls, whether or not it is watched.
  void begin_pass(uint64_t model, size_t elements, bool has_gradients);
  void on_step();
  // With no role, it is the state of an optimizer that may keep its address.
  void claim(const Operand& tensor, Role role, bool is_trained = false);
  // These two fetch it if need be. The first gives the address to any stream, so it waits for its moves.
  void expose(Whereabouts block, StreamHandle stream);
  void on_address_taken(const Operand& tensor, StreamHandle stream, const Holds* running);
  // Its address has been taken already.
  void keep_in_place(Address block);
  // A living storage is about to give up its block, which no other thread may swap meanwhile.
  void before_free(Whereabouts block);
  // For code that tells tensors apart by their addresses. No move changes it, and no other tensor has it.
  Address identity_of(Whereabouts block);
  bool is_activation(Whereabouts block) const;
  bool is_on_host(Whereabouts block) const;
  PagingSummary summary() const;

  // Those while it is. This one says whether it still is.
  bool begin_operator(const Operator& op, std::span<const Operand> inputs, Holds& holds);
  // Of one that only makes views, they are the views.
  void note_outputs(const Operator& op, std::span<const Operand> outputs, Holds* holds);
  // An opaque node, such as a custom function's, may use what it saved with no operator.
  void begin_node(std::optional<int64_t> number, bool is_opaque, StreamHandle stream, Holds& holds);
  void end_holds(Holds& holds) noexcept;

  // Running operators that it was not told of. They may have any address, so nothing moves meanwhile.
  std::atomic<size_t> unseen_operators{0};
  void on_unseen_operator() noexcept;  // if one is counted while it watches
  // Counting each is slow, so a backward pass or an optimizer's step that is far from the card's size is
  // counted as a whole, for all devices.
  static std::atomic<size_t> unseen_stretches;
  bool has_room_for_a_stretch() const;

  // The device's calls, with the lock held. This one returns a hit, if parking has made one.
  Block* before_miss(const Request& request, const std::function<bool()>& may_page);
  // False if no more can be parked.
  bool after_refusal(const Request& request);
  bool is_paging() const LOWTIDE_REQUIRES(mutex_) { return memory_.paging_ceiling.has_value(); }
  bool follows(const Block& block) const LOWTIDE_UNCHECKED { return is_watching_ || block.has_page; }
  void on_free(const Block* block) noexcept;  // of one that it follows
  void on_second_stream(const Block* block) noexcept;
  void summarise();
  void before_capture();
  // Whether there were any.
  bool drop_host_copies() noexcept;

 private:
  struct Survey {
    std::vector<PageRef> pages;
    std::vector<Pageable> tensors;
  };

  // An address that a kernel may be about to be launched with.
  struct Taken {
    PageRef page;
    std::thread::id thread;
    uint64_t at = 0;               // an operator
    uint64_t operators_since = 0;  // on that thread
  };

  // pager.cpp
  void watch() LOWTIDE_REQUIRES(mutex_);
  void note_between_operators() LOWTIDE_REQUIRES(mutex_);
  bool have_moves_ended() LOWTIDE_REQUIRES(mutex_);
  void stop_watching() LOWTIDE_REQUIRES(mutex_);
  void measure_card() LOWTIDE_REQUIRES(mutex_);
  void note_stream(StreamHandle stream) LOWTIDE_REQUIRES(mutex_);
  void note_work(StreamHandle stream) noexcept LOWTIDE_REQUIRES(mutex_);
  void note_other_streams() noexcept LOWTIDE_REQUIRES(mutex_);
  void start_paging() LOWTIDE_REQUIRES(mutex_);
  void set_role(Page& page, Role role) noexcept LOWTIDE_REQUIRES(mutex_);
  bool has_pages_to_fetch() const LOWTIDE_REQUIRES(mutex_);
  size_t live() const LOWTIDE_REQUIRES(mutex_) { return memory_.meter.statistics.all.live_bytes.current(); }
  Demand::Level level() LOWTIDE_REQUIRES(mutex_);
  Outlook outlook(std::span<const Pageable> tensors) const LOWTIDE_REQUIRES(mutex_);

  // pager_operators.cpp
  PageRef known_page(Whereabouts where) const LOWTIDE_REQUIRES(mutex_);
  PageRef page_at(Whereabouts where, bool* is_new = nullptr) LOWTIDE_REQUIRES(mutex_);
  PageRef exposed_page_at(Whereabouts where) LOWTIDE_REQUIRES(mutex_);
  void count_operator(const Operator& op, bool has_operands) LOWTIDE_REQUIRES(mutex_);
  static bool hold(const PageRef& page, Holds& holds);
  void use(Page& page, Operand::Access access, StreamHandle stream, size_t own_holds)
      LOWTIDE_REQUIRES(mutex_);

  // pager_moves.cpp
  bool may_page() const LOWTIDE_REQUIRES(mutex_);
  bool may_use(StreamHandle stream) const LOWTIDE_REQUIRES(mutex_);
  bool may_graph_have(const Block& block) const LOWTIDE_REQUIRES(mutex_);
  bool may_leave(const Page& page) const LOWTIDE_REQUIRES(mutex_);
  static bool will_return(const Page& page);
  bool may_return(const Page& page) const LOWTIDE_REQUIRES(mutex_);
  Survey survey() const LOWTIDE_REQUIRES(mutex_);
  size_t obtainable() const LOWTIDE_REQUIRES(mutex_);
  void catch_up_with_unseen_work(bool waits) LOWTIDE_REQUIRES(mutex_);
  enum class Need : uint8_t { kEarly, kDue, kNow };
  struct Room {
    Block* hit = nullptr;
    bool is_enough = false;  // for a miss
  };
  Room make_room(size_t size, std::optional<StreamId> stream, Need need) LOWTIDE_REQUIRES(mutex_);
  bool park(Page& page) LOWTIDE_REQUIRES(mutex_);
  bool start_fetch(Page& page, Need need, size_t own_holds) LOWTIDE_REQUIRES(mutex_);
  bool fetch(Page& page, Need need, size_t own_holds) LOWTIDE_REQUIRES(mutex_);

  // pager_review.cpp
  void review() LOWTIDE_REQUIRES(mutex_);
  void fence_early() LOWTIDE_REQUIRES(mutex_);
  bool spend_credit(size_t bytes, const Outlook& ahead) LOWTIDE_REQUIRES(mutex_);
  void fetch_ahead(const Survey& all, const PagePlan& plan, const Outlook& ahead) LOWTIDE_REQUIRES(mutex_);
  void copy_ahead(const Survey& all, const PagePlan& plan, const Outlook& ahead) LOWTIDE_REQUIRES(mutex_);

  Mutex& mutex_;
  Memory& memory_;
  BlockTable& blocks_;
  Program& program_;
  UseOrder order_;
  Demand demand_;

  bool is_watching_ = false;
  bool knows_what_runs_ = false;
  Epoch watched_from_ = Epoch::kNeverUsed;  // work from before then may be using any tensor, on any stream
  // When last seen: the captures so far, the pools that live, and whether another device has any.
  std::tuple<uint32_t, size_t, bool> graphs_;
  std::map<std::thread::id, StreamHandle> last_streams_;
  std::set<StreamHandle> lasting_streams_{nullptr};
  Epoch others_until_ = Epoch::kNeverUsed;  // work since then has all been on one stream
  uint64_t operators_ = 0;
  uint64_t operators_at_shortage_ = 0;
  uint64_t passes_ = 0;
  uint64_t wary_until_ = 0;  // a pass
  bool is_surprised_ = false;
  bool is_in_step_ = false;
  std::vector<Taken> taken_;
  Address next_identity_;

  size_t capacity_ = 0;  // what the program's tensors can have of the card
  std::array<size_t, 5> bytes_by_role_{};
  size_t weights_ = 0;
  int64_t scaled_at_step_ = 0;
  size_t touched_ = 0;         // since the last review
  size_t credit_ = 0;          // bytes that may be copied out ahead
  size_t for_extensions_ = 0;  // kept free, since nothing can be parked while one runs
  bool is_reviewing_ = false;

  PagingSummary summary_;
  size_t most_on_host_ = 0;  // in this pass
  size_t traffic_at_pass_ = 0;

  Mover mover_ LOWTIDE_GUARDED_BY(mutex_);  // last, since it calls back as it ends
};

}  // namespace lowtide
