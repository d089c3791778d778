// Stream capture: which streams are capturing, and what that forbids.
#pragma once

#include <list>
#include <map>
#include <string_view>
#include <thread>

#include "meter.h"
#include "operation.h"

namespace lowtide::sim {

using StreamId = uintptr_t;

struct Capture {
  // How many operations of each member come before some moment.
  using Progress = std::map<StreamId, size_t>;

  uint64_t id = fresh_handle();
  StreamId origin = 0;
  int device = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread = std::this_thread::get_id();
  bool has_blocking_stream = false;
  bool invalidated = false;
  std::map<StreamId, Progress> members{};
  Graph graph{};

  void require_valid() const { require(!invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED); }
  void add(StreamId stream, const Operation& operation);
  // Makes `stream` a member, if it is not one, that follows `progress`.
  void join(StreamId stream, bool blocking, const Progress& progress);
};

// Every refusal here counts a hazard and invalidates the captures concerned.
class Captures {
 public:
  explicit Captures(Hazards& hazards) : hazards_(hazards) {}

  Capture* of(StreamId stream);
  Capture* with_id(uint64_t id);

  void begin(StreamId stream, int device, bool blocking, CUstreamCaptureMode mode);
  Graph end(StreamId stream);
  void stream_destroyed(StreamId stream);

  [[noreturn]] void refuse(Capture& capture, CUresult code, std::string_view what);
  // For what cuda.h calls potentially unsafe: the thread's mode and the capture's decide.
  void forbid_unsafe_call();
  // For what conflicts with any capture on the device, in any mode.
  void forbid_on(int device);
  // The legacy stream would wait for every blocking stream.
  void forbid_legacy_stream(int device);

 private:
  template <class Predicate>
  void forbid_where(Predicate conflicts, CUresult code, std::string_view what);

  Hazards& hazards_;
  std::list<Capture> open_;
};

}  // namespace lowtide::sim
