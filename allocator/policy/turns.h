// How a program's streams take turns at allocating large blocks. Time is counted in bytes allocated.
#pragma once

#include <array>

#include "base/units.h"

namespace lowtide {

class Turns {
 public:
  void on_allocate(StreamId stream, size_t bytes) {
    if (now_ == 0) home_stream_ = stream_ = stream;
    if (stream != stream_) [[unlikely]] {
      const uint64_t length = now_ - began_at_;
      usual_length_ = usual_length_ - usual_length_ / 4 + length / 4;
      stream_ = stream;
      began_at_ = now_;
    }
    now_ += bytes;
    Share& share = share_of(stream);
    share.peak = std::max(share.peak, share.live += bytes);
  }
  void on_free(StreamId stream, size_t bytes) { share_of(stream).live -= bytes; }

  bool have_changed_within(uint64_t bytes) const { return began_at_ != 0 && now_ - began_at_ < bytes; }
  // As those of a sharded job are, against this peak of live bytes.
  bool are_short(size_t peak) const { return usual_length_ < peak; }
  // As those of two models are, where each has a stream.
  bool are_long_and_large(size_t peak) const { return !are_short(peak) && others_.peak >= peak / 8; }
  // A stream ran dry and then waited for another's work, which it could have run beside.
  void on_lost_overlap() { overlap_lost_at_ = {now_, overlap_lost_at_[0]}; }
  bool have_lost_overlap_twice_within(uint64_t bytes) const {
    return overlap_lost_at_[1] != 0 && now_ - overlap_lost_at_[1] < bytes;
  }
  // About the most that the streams can save by sharing memory.
  size_t shareable_bytes() const { return std::min(home_.peak, others_.peak); }

 private:
  struct Share {
    size_t live = 0;
    size_t peak = 0;
  };
  Share& share_of(StreamId stream) { return stream == home_stream_ ? home_ : others_; }

  uint64_t now_ = 0;
  StreamId stream_ = StreamId::kDefault;
  uint64_t began_at_ = 0;
  std::array<uint64_t, 2> overlap_lost_at_{};  // newest first
  uint64_t usual_length_ = 0;
  StreamId home_stream_ = StreamId::kDefault;  // the first to allocate
  Share home_, others_;
};

}  // namespace lowtide
