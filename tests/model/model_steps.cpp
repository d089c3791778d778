#include "base/log.h"
#include "model/model.h"

namespace lowtide::testing {

// The same large requests again and again, so that they get a plan. At times something else comes between.
void Model::repeat_a_step() {
  enum class End : uint8_t { kFreed, kReadElsewhere, kRecorded };
  struct Request {
    size_t stream, bytes, lifetime, reader;
    End end;
  };
  struct Held {
    Address block;
    size_t until;
    const Request* request;
  };
  std::vector<Request> requests(3 + choose_(6));
  for (Request& each : requests) {
    each = {choose_(streams_.size()), kMiB + 1 + choose_(setup_.mib * kMiB / 8), 1 + choose_(requests.size()),
            choose_(streams_.size()), static_cast<End>(choose_(3))};
  }
  const size_t count = requests.size() * (10 + choose_(8));
  const size_t upset_at = choose_(2 * count);
  std::vector<Held> held;
  for (size_t time = 0; time < count; ++time) {
    reserved_before_ = card_.reserved();
    if (time == upset_at)
      (this->*std::array{&Model::allocate, &Model::trim, &Model::plant_fault}[choose_(3)])();
    std::erase_if(held, [&](const Held& each) {
      if (each.until != time) return false;
      StreamHandle reader = streams_[each.request->reader].handle;
      if (each.request->end == End::kRecorded) record(live_.find(each.block), reader);
      each.request->end == End::kReadElsewhere ? read_and_free(live_.find(each.block), reader)
                                               : free(live_.find(each.block));
      return true;
    });
    const Request& request = requests[time % requests.size()];
    const Address block = allocate_in({}, joined(request.stream), request.bytes);
    if (block != Address::kNull) held.push_back({block, time + request.lifetime, &request});
    LOWTIDE_CHECK_OP(lowtide_sim_hazards(), ==, 0);
  }
  for (const Held& each : held) free(live_.find(each.block));
}

}  // namespace lowtide::testing
