#pragma once

#include "device/device.h"

namespace lowtide {

// One allocation that pooled memory could not serve. Its steps, each dearer than the last:
//  1. Use what has become safe since: deferred blocks, and other streams' holes.
//  2. Create chunks up to the watermark, and move idle ones for the rest. A program that trims on every
//     step gets it all in long chunks, while the card has room.
//  3. If only recently freed memory would do, wait for a fence first: unlocked, and never past a deadline.
//  4. If the card or the limit refuses, use everything idle: as it is, then after a fence, and only then
//     after blocking until the device is idle.
// During a stream capture, and for a private pool, it may only create. Needs the device's lock and a
// ContextScope.
class Device::Miss {
 public:
  Miss(Device& device, Lock& lock, const Request& request);

  // Null when out of memory.
  Block* serve();

 private:
  // What may be created now.
  struct Room {
    size_t at_all;     // within the card and the limit
    size_t for_speed;  // leaving some of the card to other libraries
    size_t to_watermark;
    size_t to_ceiling;
  };

  // Another thread may begin a capture whenever the lock is released, so this is asked again each time.
  bool is_capturing() const { return stream_is_capturing_ || device_.pools_.is_capturing(); }
  Lane& lane() const { return arena_.lane(stream_id_); }
  Arena& choose_arena();
  Arena& other_arena() const { return *device_.arenas_[1 - device_.scale_index(size_)]; }
  Block* take_what_became_safe();
  Room room() const;
  Plan plan(Epoch safe, const Room& room) const;
  Block* carry_out(const Plan& plan, size_t room);

  Block* grow_or_move(bool may_wait);
  std::vector<Place> exchangeable(Epoch safe, const Plan& plan, const Room& room) const;
  bool waiting_would_help(const Plan& plan, const Room& room) const;
  void wait_for_fence();
  size_t long_chunk(const Plan& plan, const Room& room) const;

  Block* grow();
  Block* borrow_segment(size_t segment_size, size_t block_size);
  Block* take_from_lenders();
  Block* last_resort();
  Block* use_everything_safe(bool device_is_idle);

  Device& device_;
  Lock& lock_;
  const size_t size_;
  const StreamHandle stream_;
  const StreamId stream_id_;
  const bool stream_is_capturing_;
  const std::shared_ptr<Pool> pool_;  // null for ordinary memory
  Arena& arena_;
};

}  // namespace lowtide
