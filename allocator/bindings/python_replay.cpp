// Plays a list of requests through an allocator of its own, for `lowtide replay`.
#include <map>
#include <span>

#include "bindings/answer.h"
#include "process/process.h"

namespace lowtide {
namespace {

// Laid out as in lowtide/_replay/program.py.
struct Step {
  enum class Action : uint64_t { kAllocate, kFree, kTrim, kReleasePool };
  Action action;
  uint64_t block;  // numbered from zero
  uint64_t bytes;
  uint64_t stream;  // an index
  uint64_t pool;    // zero: none
};

// Queues a kernel, so that freed memory stays busy for a while, as it does on a card.
using Launch = void (*)(int device, StreamHandle stream);

class Player {
 public:
  Player(Device& device, const StreamHandle* streams, Launch launch)
      : device_(device), streams_(streams), launch_(launch) {}

  // False if the step ran out of memory.
  bool play(const Step& step) {
    switch (step.action) {
      case Step::Action::kAllocate:
        return allocate(step);
      case Step::Action::kFree:
        if (!device_.free(blocks_.at(step.block))) throw Error("The replay freed a block that is not live.");
        break;
      case Step::Action::kTrim:
        enter(0);
        device_.trim();
        break;
      case Step::Action::kReleasePool:
        enter(0);
        for (size_t& scopes = scopes_[step.pool]; scopes > 0; --scopes) device_.release_pool({0, step.pool});
        break;
    }
    return true;
  }

 private:
  bool allocate(const Step& step) {
    enter(step.pool);
    if (step.block >= blocks_.size()) blocks_.resize(step.block + 1);
    StreamHandle stream = streams_[step.stream];
    blocks_[step.block] = device_.allocate({.bytes = step.bytes, .stream = stream}).address;
    launch_(device_.gpu().ordinal(), stream);
    return blocks_[step.block] != Address::kNull;
  }

  void enter(uint64_t pool) {
    if (pool == pool_) return;
    if (pool_ != 0) device_.end_pool_scope({0, pool_});
    pool_ = pool;
    if (pool == 0) return;
    const auto every_stream = [](auto /*stream*/) { return true; };
    device_.begin_pool_scope({0, pool}, every_stream);
    ++scopes_[pool];
  }

  Device& device_;
  const StreamHandle* streams_;
  Launch launch_;
  std::vector<Address> blocks_;
  uint64_t pool_ = 0;
  std::map<uint64_t, size_t> scopes_;  // each holds its pool until released
};

}  // namespace

// Stops at the first step that does not fit in `fraction` of device 0, and says how many were played.
extern "C" const char* lowtide_replay(const void* steps, size_t count, const StreamHandle* streams,
                                      Launch launch, double fraction) {
  return answer([&](JsonObject& object) {
    auto [options, error] = process::resolve({});
    if (!error.empty()) throw Error(error);
    if (options.mode == Mode::kOff)
      throw Error("LOWTIDE_CONF has mode:off. Remove that to replay a snapshot.");
    options.limit = Options{}.limit;
    driver::Gpu gpu(0);
    Device device(gpu, options);
    device.set_fraction(fraction);
    Player player(device, streams, launch);
    size_t played = 0;
    for (const Step& step : std::span(static_cast<const Step*>(steps), count)) {
      if (!player.play(step)) break;
      ++played;
    }
    const DeviceStatistics counted = device.statistics();
    object.add("played", played)
        .add("peak_reserved", counted.all.reserved_bytes.peak())
        .add("moves", counted.moves)
        .add("waits", counted.waits);
  });
}

}  // namespace lowtide
