// Copies between the card and host memory, on streams of its own, beside the program's work.
#pragma once

#include <array>
#include <deque>
#include <map>

#include "base/units.h"
#include "streams/event_pool.h"
#include "streams/fences.h"
#include "streams/wait_timer.h"

namespace lowtide {

// A copy is ordered against the program's stream at both ends, so to the rest of the allocator it is part of
// that stream's work, and the host never waits for it. But the program has ordered none of its other streams
// after a move that it never asked for, so the memory of each is remembered until a fence has covered it.
// Needs a ContextScope.
class Bus {
 public:
  enum class Direction : uint8_t { kToHost, kToCard };

  Bus(driver::Gpu& gpu, const Fences& fences) : gpu_(gpu), fences_(fences) {}
  ~Bus();

  // It begins after the work that `stream` has now. Returns the event of its end. If it throws, no part of it
  // is under way.
  driver::Event copy(Direction direction, Address to, Span from, StreamHandle stream);
  // Later work on `stream` follows the copy between these blocks. The event is then the bus's.
  void join(driver::Event copy, const std::array<Span, 2>& blocks, StreamHandle stream) noexcept;
  // A tensor has left the block, which the work that `stream` has now may still use.
  void leave(Span block, StreamHandle stream) noexcept;

  // Later work on `stream` follows the moves that touch the span, and nothing else.
  void follow_moves(Span span, StreamHandle stream);
  bool have_moves_ended(Span span);
  // When the last was joined.
  Epoch moved_in() const { return moves_.empty() ? Epoch::kNeverUsed : moves_.back().epoch; }

  // Of the joins.
  WaitTimes wait_times() const { return timer_.times(); }

 private:
  struct Move {
    std::array<Span, 2> blocks;
    driver::Event end;
    Epoch epoch;
  };

  driver::Event record(StreamHandle stream);
  void order(StreamHandle waiter, StreamHandle stream);
  void remember(const std::array<Span, 2>& blocks, driver::Event end);
  std::vector<driver::Event> ends_of_moves(Span span) const;

  driver::Gpu& gpu_;
  const Fences& fences_;
  std::deque<Move> moves_;
  // Each of the program's streams has its own, or one that is held up would hold up the others.
  std::map<std::pair<StreamHandle, Direction>, StreamHandle> streams_;
  EventPool events_;
  WaitTimer timer_;
};

}  // namespace lowtide
