// One piece of work on a stream, as data, so that a graph can hold it and run it again.
#pragma once

#include "common.h"

namespace lowtide::sim {

struct Operation {
  enum class Kind { kKernel, kCopy, kFill };
  enum class Side {
    kHost,      // not checked
    kDevice,    // must be accessible to the stream's device
    kAtItsHome  // must be accessible to the device that owns it: the driver stages the copy
  };
  struct Operand {
    Range range;
    Side side = Side::kHost;
  };

  Kind kind = Kind::kKernel;
  Operand source{};
  Operand target{};
  unsigned char fill = 0;
  double seconds = 0;  // on the card, in modelled time
};

inline Operation fill(Address target, size_t size, int value) {
  return {.kind = Operation::Kind::kFill,
          .target = {{target, size}, Operation::Side::kDevice},
          .fill = static_cast<unsigned char>(value)};
}

inline Operation copy(Address target, Operation::Side target_side, Address source,
                      Operation::Side source_side, size_t size) {
  return {Operation::Kind::kCopy, {{source, size}, source_side}, {{target, size}, target_side}};
}

}  // namespace lowtide::sim
