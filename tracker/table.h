// Memory by owner, in a bounded number of rows that still add up.
#pragma once

#include <string>
#include <vector>

#include "tracker/tally.h"

namespace lowtide {

struct Row {
  std::string owner;
  Phase phase = Phase::kOther;
  Holding holding;
  size_t overage = 0;
};

// The `most` largest. Of the rest, repeated layers are summed under names like `layers.*.mlp`, and the `most`
// largest of those follow. The last row is then all that is left.
std::vector<Row> abridged(std::vector<Row> rows, size_t most);

}  // namespace lowtide
