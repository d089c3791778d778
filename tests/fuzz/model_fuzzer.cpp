// libFuzzer's bytes make the model's choices.
#include <cstdio>
#include <cstdlib>
#include <span>

#include "model/model.h"

namespace {

uint64_t operations = 0;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  return std::atexit([] { std::fprintf(stderr, "%s operations\n", std::to_string(operations).c_str()); });
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::span left(data, size);
  lowtide::testing::Model model([&](size_t below) {
    size_t choice = 0;
    for (size_t range = 1; range < below && !left.empty(); range <<= 8, left = left.subspan(1))
      choice = choice << 8 | left.front();
    return choice % below;
  });
  for (; !left.empty(); ++operations) model.step();
  model.finish();
  return 0;
}
