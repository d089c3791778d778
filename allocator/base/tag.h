// What every block carries: who allocated it, in which phase, and when.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/units.h"

namespace lowtide {

// A name in Owners. Past its capacity, new names share kOthers.
enum class OwnerId : uint32_t { kNone = 0, kOthers = 1 };

enum class Phase : uint8_t { kOther, kForward, kBackward, kOptimizer };

inline constexpr std::array<std::string_view, 4> kPhaseNames = {"other", "forward", "backward", "optimizer"};

constexpr std::string_view name_of(Phase phase) { return kPhaseNames.at(static_cast<size_t>(phase)); }

// A line of the user's code. The Python package holds the text.
enum class SiteId : uint16_t { kUnknown = 0 };

struct Label {
  OwnerId owner = OwnerId::kNone;
  Phase phase = Phase::kOther;
  bool may_grow = false;  // never called a leak
  SiteId site = SiteId::kUnknown;
};

// Time is kept in both units, because which of them is the iteration is known only later. See Clock.
struct Moment {
  uint64_t step = 0;
  uint64_t call = 0;
};

struct Tag {
  Label label;
  Moment born;
};

// As much of a block as accounting sees.
struct TaggedBlock {
  Address address = Address::kNull;
  size_t size = 0;
  Tag tag = {};
};

}  // namespace lowtide
