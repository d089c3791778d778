// Plays a trace's events through the core, on the simulator.
#pragma once

#include "device/device.h"
#include "simulator/control.h"
#include "trace.h"
#include "trace_clock.h"

namespace lowtide::bench {

class Player {
 public:
  Player(const Trace& trace, driver::Gpu& gpu, Device& device)
      : gpu_(gpu), device_(device), streams_(trace.streams), blocks_(trace.slots) {
    std::generate(streams_.begin() + 1, streams_.end(),
                  [] { return static_cast<StreamHandle>(lowtide_sim_stream_create(0)); });
  }

  void play(const Event& event) {
    switch (event.kind) {
      case Event::Kind::kAllocate:
        blocks_[event.slot] = device_.allocate({event.bytes, streams_[event.stream]}).address;
        if (blocks_[event.slot] == Address::kNull) throw Error("The trace does not fit on the card.");
        lowtide_sim_work(0, streams_[event.stream], kHostSeconds, card_seconds(event.bytes));
        break;
      case Event::Kind::kFree:
        device_.free(blocks_[event.slot]);
        break;
      case Event::Kind::kRecordStream:
        device_.record_stream(blocks_[event.slot], gpu_, streams_[event.stream]);
        break;
      case Event::Kind::kEmptyCache:
        device_.trim();
        break;
      case Event::Kind::kStep:
        break;
    }
  }

 private:
  driver::Gpu& gpu_;
  Device& device_;
  std::vector<StreamHandle> streams_;
  std::vector<Address> blocks_;
};

}  // namespace lowtide::bench
