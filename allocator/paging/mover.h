// Moves a tensor between the card and host memory, and decides nothing.
//
//   on the card --copy_out--> on both --park--> in host memory --copy_in--> coming --bring_home--> on both
//
// A parked storage points at its host copy, which kernels can address, so a use that nobody foresaw is slow
// and still right. Each copy runs beside the card's work, and the tensor's stream waits for it only at the
// swap. A write in between drops the copy.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "accounting/listener.h"
#include "heaps/miss.h"
#include "heaps/spill.h"
#include "paging/program.h"
#include "placement/block_table.h"
#include "streams/bus.h"

namespace lowtide {

// A large tensor that the pager has met.
struct Page {
  Block* block = nullptr;  // that the storage points at. Null once it has been freed
  StreamHandle stream = nullptr;
  std::unique_ptr<Storage> storage;   // null if it may never move
  Block* copy = nullptr;              // on the other side, with the same values
  driver::Event arrival = nullptr;    // of the copy, until the stream has waited for it
  Block* home = nullptr;              // its own addresses, while it is parked
  Address identity = Address::kNull;  // see Pager::identity_of
  bool keeps_address = false;
  bool is_exposed = false;
  bool is_moving = false;  // by a thread that has released the lock
  size_t holds = 0;        // of running operators
  const void* holder = nullptr;
  uint64_t taken_until = 0;  // its address is in use up to this operator
  Uses uses;

  bool is_on_host() const { return arena_of(*block).category().is_on_host(); }
};
using PageRef = std::shared_ptr<Page>;

// The device's lock is held throughout. Those that take the mutex may find, once they have it again, that the
// page has been freed or put to use, and then return false.
class Mover {
 public:
  struct Callbacks {
    // Asked again each time that the lock has been released.
    std::function<bool(const Page&)> may_leave;
    // The stream has been given a copy to wait for, so a fence must cover it.
    std::function<void(StreamHandle)> on_work;
    // Whether its handle will still be good after this call.
    std::function<bool(StreamHandle)> lasts;
  };

  Mover(Memory& memory, BlockTable& blocks, Listener* const& listener, Callbacks callbacks)
      : memory_(memory),
        blocks_(blocks),
        listener_(listener),
        callbacks_(std::move(callbacks)),
        bus_(memory.gpu, memory.fences) {}
  ~Mover();

  const std::unordered_map<const Block*, PageRef>& pages() const { return pages_; }
  PageRef add(Block* block);
  // The block is about to be freed, or the page is of no more interest.
  void remove(const Block* block) noexcept;

  bool copy_out(Mutex& mutex, Page& page) LOWTIDE_REQUIRES(mutex);
  bool park(Mutex& mutex, Page& page) LOWTIDE_REQUIRES(mutex);
  // `block` is where it goes. If that is null, a miss finds its memory. `own_holds` are the caller's.
  bool copy_in(Mutex& mutex, Page& page, Block* block, const Miss::Terms& terms, size_t own_holds)
      LOWTIDE_REQUIRES(mutex);
  bool bring_home(Mutex& mutex, Page& page, size_t own_holds) LOWTIDE_REQUIRES(mutex);
  void drop_copy(Page& page) noexcept;

  // These two are for a use on another stream. The moves are the page's own, and those of the tensors that
  // had its memory before. The second makes the host wait.
  void follow_moves(const Page& page, StreamHandle stream) noexcept;
  void await_moves(Mutex& mutex, const Page& page) noexcept LOWTIDE_REQUIRES(mutex);
  Epoch moved_in() const { return bus_.moved_in(); }
  // The block is being freed, and another stream may still use it. The program will join that stream before
  // it writes there again, but a copy must wait for a fence.
  void avoid(const Block& block);

  // Whether the last copy_out failed for want of host memory.
  bool host_is_full() const { return host_is_full_; }
  // Bytes, each way.
  const std::array<size_t, 2>& traffic() const { return traffic_; }
  WaitTimes wait_times() const { return bus_.wait_times(); }

 private:
  template <class Step>
  bool while_pinned(Mutex& mutex, Page& page, const Step& step) LOWTIDE_REQUIRES(mutex);
  bool may_swap(const Page& page, size_t own_holds) const;
  bool may_leave(const Page& page) const { return may_swap(page, 0) && callbacks_.may_leave(page); }
  bool may_overwrite(Mutex& mutex, Block& block, bool waits) LOWTIDE_REQUIRES(mutex);
  bool start_copy_out(Mutex& mutex, Page& page, bool is_urgent) LOWTIDE_REQUIRES(mutex);
  bool start_copy(Page& page, Block* to, size_t own_holds);
  void join(Page& page) noexcept;
  void swap(Page& page) noexcept;
  void release(Page& page, Block* block) noexcept;

  Memory& memory_;
  BlockTable& blocks_;
  Listener* const& listener_;
  const Callbacks callbacks_;
  Bus bus_;
  std::unordered_map<const Block*, PageRef> pages_;
  std::map<std::pair<Address, size_t>, Epoch> avoided_;
  std::array<size_t, 2> traffic_{};
  bool host_is_full_ = false;
};

}  // namespace lowtide
