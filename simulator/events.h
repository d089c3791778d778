// Events: moments on the timeline, or in a capture.
#pragma once

#include <unordered_map>

#include "streams.h"

namespace lowtide::sim {

class Events {
 public:
  Events(Timeline& timeline, const Clock& clock, Streams& streams, Captures& captures, Hazards& hazards)
      : timeline_(timeline), clock_(clock), streams_(streams), captures_(captures), hazards_(hazards) {}

  CUevent create(int device, unsigned flags);
  void destroy(CUevent handle);
  size_t count() const { return events_.size(); }

  void record(CUevent handle, Stream& stream, unsigned flags = 0);
  void record_context(CUevent handle, int device);
  void make_wait(Stream& stream, CUevent handle, unsigned flags = 0);
  // As a record on `after` and a wait on `waiter`.
  void order(Stream& waiter, Stream& after);

  bool query(CUevent handle) { return timeline_.poll(observe(handle)); }
  void synchronize(CUevent handle) { timeline_.wait(observe(handle)); }
  float elapsed_ms(CUevent start, CUevent end);

  // Timelines are private to a process, so an opened event is complete. So are the copies before it.
  CUipcEventHandle share(CUevent handle);
  CUevent open_shared(const CUipcEventHandle& shared, int device);

 private:
  struct Moment {
    bool recorded = false;
    Timeline::Point point{};
    uint64_t capture = 0;  // the id of the capture in which it was recorded, if any
    Nodes nodes{};
    double time = 0;  // modelled
  };
  struct Event {
    int device;
    unsigned flags;
    Moment moment{};
  };

  Event& find(CUevent handle);
  Event& find_in(CUevent handle, int device);
  Moment moment_at(Timeline::Point point);
  Moment moment_of(Stream& stream);
  void follow(Stream& stream, const Moment& moment);
  const Timeline::Point& observe(CUevent handle);

  Timeline& timeline_;
  const Clock& clock_;
  Streams& streams_;
  Captures& captures_;
  Hazards& hazards_;
  std::unordered_map<CUevent, Event> events_;
};

}  // namespace lowtide::sim
