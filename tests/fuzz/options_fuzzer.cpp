#include "model/options_model.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lowtide::testing::check_options({reinterpret_cast<const char*>(data), size});
  return 0;
}
