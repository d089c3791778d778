#include "tracker/label_stack.h"

#include <algorithm>
#include <array>
#include <utility>

namespace lowtide::label_stack {
namespace {

struct Entry {
  Inside what = Inside::kModule;
  OwnerId owner = OwnerId::kNone;
  Label outside;
};

// Plain data with no destructor, so it is still there for tensors freed as a thread exits.
struct Stack {
  size_t depth = 0;
  size_t beyond_capacity = 0;  // deeper entries keep the label of the last that fitted
  std::array<Entry, 128> entries;
};

constinit thread_local Stack stack;

Label inside(const Entry& entry) {
  Label label = entry.outside;
  switch (entry.what) {
    case Inside::kModel:
    case Inside::kModule:
      label.is_in_model |= entry.what == Inside::kModel;
      label.is_scoped = false;
      label.owner = entry.owner;
      label.phase = Phase::kForward;
      break;
    case Inside::kScope:
    case Inside::kGrowingScope:
      label.may_grow |= entry.what == Inside::kGrowingScope;
      label.is_scoped = true;
      label.owner = entry.owner;
      break;
    case Inside::kOptimizer:
    case Inside::kOptimizerWithClosure:
      label.phase = Phase::kOptimizer;
      break;
  }
  return label;
}

}  // namespace

constinit thread_local Label innermost;

bool is_inside(Inside what) noexcept {
  return std::any_of(stack.entries.begin(), stack.entries.begin() + stack.depth,
                     [&](const Entry& entry) { return entry.what == what; });
}

void push(Inside what, OwnerId owner) noexcept {
  if (stack.depth == stack.entries.size()) {
    ++stack.beyond_capacity;
    return;
  }
  innermost = inside(stack.entries[stack.depth++] = {what, owner, innermost});
}

bool pop(Inside what, OwnerId owner) noexcept {
  if (stack.beyond_capacity > 0) return --stack.beyond_capacity, true;
  for (size_t found = stack.depth; found-- > 0;) {
    if (stack.entries[found].what != what || stack.entries[found].owner != owner) continue;
    innermost = stack.entries[found].outside;
    const size_t depth = std::exchange(stack.depth, found);
    for (size_t inner = found + 1; inner < depth; ++inner)
      push(stack.entries[inner].what, stack.entries[inner].owner);
    return true;
  }
  return false;
}

}  // namespace lowtide::label_stack
