// What the calling thread is inside of: modules, scopes and optimizer steps. The innermost gives the label.
#pragma once

#include "tracker/tag.h"

namespace lowtide::label_stack {

enum class Inside : uint8_t {
  kModel,  // a module with parameters that the program itself called
  kModule,
  kScope,
  kGrowingScope,  // nothing inside it is called a leak, modules included
  kOptimizer,
  kOptimizerWithClosure,  // it calls training code back
};

// Every allocation reads it, so that takes no call.
extern constinit thread_local Label innermost;

inline Label current() noexcept { return innermost; }
bool is_inside(Inside what) noexcept;

void push(Inside what, OwnerId owner) noexcept;
// Removes the innermost such entry, and says whether there was one. Generators may leave scopes out of order.
bool pop(Inside what, OwnerId owner) noexcept;

}  // namespace lowtide::label_stack
