#pragma once

#include "accounting/owners.h"
#include "accounting/survey.h"
#include "device/device.h"

namespace lowtide {

// What follows PyTorch's own sentences in an out-of-memory error: how the card is divided, the largest
// owners, any leak, and the likely cause.
std::string explain(const Refusal& refusal, const Survey& survey, const Owners& owners);

}  // namespace lowtide
