// Streams, the default streams, and the order that CUDA implies between them.
#pragma once

#include <array>
#include <unordered_map>
#include <unordered_set>

#include "capture.h"
#include "timeline.h"

namespace lowtide::sim {

struct Stream {
  enum class Kind { kLegacy, kBlocking, kNonBlocking };

  StreamId id;
  int device;
  Kind kind;
  int priority;
  Timeline::LaneRef lane;
  uint64_t legacy_revision = 0;  // how much of the legacy stream a blocking stream already follows

  bool blocking() const { return kind == Kind::kBlocking; }
};

inline bool is_default_stream(CUstream handle) {
  return handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
}

class Streams {
 public:
  Streams(Timeline& timeline, Captures& captures, Hazards& hazards);

  CUstream create(int device, unsigned flags, int priority = 0);
  void destroy(CUstream handle);
  bool exists(CUstream handle) const { return streams_.contains(address_of(handle)); }
  // `device` matters only for the default streams.
  Stream& find(CUstream handle, int device);

  // The lane of a stream that is not capturing, placed after whatever its next operation implicitly follows.
  const Timeline::LaneRef& prepare(Stream& stream);

  bool query(Stream& stream) { return timeline_.poll(observe(stream)); }
  void synchronize(Stream& stream) { timeline_.wait(observe(stream)); }
  // All work in the device's context, on destroyed streams too.
  Timeline::Point fence(int device);

  void begin_capture(const Stream& stream, CUstreamCaptureMode mode);
  CUstreamCaptureStatus capture_status(const Stream& stream, cuuint64_t* id = nullptr);

 private:
  // Work on blocking streams that the legacy stream does not follow yet.
  struct Unjoined {
    std::unordered_set<Timeline::LaneRef> lanes;
    Timeline::Point of_destroyed;
  };

  Stream& existing(StreamId id);
  Timeline::Point observe(Stream& stream);

  Timeline& timeline_;
  Captures& captures_;
  Hazards& hazards_;
  std::vector<Stream> legacy_;
  std::array<Unjoined, kMaxDevices> unjoined_;
  std::unordered_map<StreamId, Stream> streams_;
};

// Arranges for the calling thread's CU_STREAM_PER_THREAD streams to go when it ends.
void destroy_own_streams_at_thread_exit();

}  // namespace lowtide::sim
