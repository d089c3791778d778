// The policy's price list, which `make gpu-check` compares with a card's.
#include "bridge/answer.h"

namespace lowtide {
namespace {

// Microseconds. From published figures for one handle: unmap, map and grant; those with release and create.
constexpr uint64_t kMove = 74;
constexpr uint64_t kRecreate = 290;
constexpr uint64_t kWait = 1000;

}  // namespace

extern "C" const char* lowtide_prices() {
  return answer([](JsonObject& object) {
    object.add("move_us", kMove).add("recreate_us", kRecreate).add("wait_us", kWait);
  });
}

}  // namespace lowtide
