#include "events.h"

#include <cstring>

namespace lowtide::sim {
namespace {

constexpr CUipcEventHandle kSharedEvent{"lowtide simulated event"};
constexpr unsigned kSharedFlags = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING;

}  // namespace

CUevent Events::create(int device, unsigned flags) {
  require((flags & ~(kSharedFlags | CU_EVENT_BLOCKING_SYNC)) == 0);
  require((flags & kSharedFlags) != CU_EVENT_INTERPROCESS);
  auto* handle = reinterpret_cast<CUevent>(fresh_handle());
  events_.emplace(handle, Event{device, flags});
  return handle;
}

void Events::destroy(CUevent handle) {
  find(handle);
  events_.erase(handle);
}

void Events::record(CUevent handle, Stream& stream, unsigned flags) {
  Event& event = find_in(handle, stream.device);
  bool graph_node = flags == CU_EVENT_RECORD_EXTERNAL && captures_.of(stream.id) != nullptr;
  event.moment = graph_node ? moment_at({}) : moment_of(stream);
}

void Events::record_context(CUevent handle, int device) {
  Event& event = find_in(handle, device);
  event.moment = moment_at(streams_.fence(device));
}

void Events::make_wait(Stream& stream, CUevent handle, unsigned flags) {
  const Event& event = find(handle);
  bool graph_node = flags == CU_EVENT_WAIT_EXTERNAL && captures_.of(stream.id) != nullptr;
  if (event.moment.recorded && !graph_node) follow(stream, event.moment);
}

void Events::order(Stream& waiter, Stream& after) { follow(waiter, moment_of(after)); }

float Events::elapsed_ms(CUevent start, CUevent end) {
  for (CUevent handle : {start, end}) {
    const Event& event = find(handle);
    require(event.moment.recorded && (event.flags & CU_EVENT_DISABLE_TIMING) == 0, CUDA_ERROR_INVALID_HANDLE);
    require(query(handle), CUDA_ERROR_NOT_READY);
  }
  if (!clock_.started()) return 1;  // kernels take no time, but callers divide by the answer
  return static_cast<float>(1e3 * (find(end).moment.time - find(start).moment.time));
}

CUipcEventHandle Events::share(CUevent handle) {
  require((find(handle).flags & CU_EVENT_INTERPROCESS) != 0, CUDA_ERROR_INVALID_HANDLE);
  return kSharedEvent;
}

CUevent Events::open_shared(const CUipcEventHandle& shared, int device) {
  require(std::memcmp(shared.reserved, kSharedEvent.reserved, sizeof shared.reserved) == 0);
  return create(device, kSharedFlags);
}

Events::Event& Events::find(CUevent handle) {
  auto it = events_.find(handle);
  if (it == events_.end())
    hazards_.refuse(CUDA_ERROR_INVALID_HANDLE, "the event was destroyed, or never made");
  return it->second;
}

Events::Event& Events::find_in(CUevent handle, int device) {
  Event& event = find(handle);
  if (event.device != device)
    hazards_.refuse(CUDA_ERROR_INVALID_HANDLE, "the event belongs to another context");
  return event;
}

Events::Moment Events::moment_at(Timeline::Point point) {
  double time = timeline_.end_of(point);
  return {.recorded = true, .point = std::move(point), .time = time};
}

Events::Moment Events::moment_of(Stream& stream) {
  if (Capture* capture = captures_.of(stream.id)) {
    capture->require_valid();
    return {.recorded = true, .capture = capture->id, .nodes = capture->members[stream.id].dependencies};
  }
  return moment_at(timeline_.now(streams_.prepare(stream)));
}

void Events::follow(Stream& stream, const Moment& moment) {
  Capture* own = captures_.of(stream.id);
  if (moment.capture == 0) {
    if (own != nullptr) {
      captures_.refuse(*own, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                       "a capture cannot wait for work outside it");
    }
    timeline_.order_after(streams_.prepare(stream), moment.point);
    return;
  }
  Capture* source = captures_.with_id(moment.capture);
  if (source == nullptr) hazards_.refuse(CUDA_ERROR_CAPTURED_EVENT, "the event's capture has ended");
  if (stream.kind == Stream::Kind::kLegacy) {
    captures_.refuse(*source, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream cannot join a capture");
  }
  if (own != nullptr && own != source) {
    own->invalidated = true;
    captures_.refuse(*source, CUDA_ERROR_STREAM_CAPTURE_MERGE, "two captures cannot merge");
  }
  source->join(stream.id, stream.blocking(), moment.nodes);
}

const Timeline::Point& Events::observe(CUevent handle) {
  const Moment& moment = find(handle).moment;
  if (moment.capture != 0) {
    if (Capture* capture = captures_.with_id(moment.capture)) capture->invalidated = true;
    hazards_.refuse(CUDA_ERROR_CAPTURED_EVENT, "the event was recorded in a capture");
  }
  captures_.forbid_unsafe_call();
  return moment.point;
}

}  // namespace lowtide::sim
