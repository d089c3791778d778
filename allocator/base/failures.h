// For steps that must happen despite a failure, and failures that have no caller to tell.
#pragma once

#include <exception>

#include "base/log.h"

namespace lowtide {

// Runs a step whose failure the caller has another answer to, such as a clean-up. False if it failed.
template <class Step>
bool succeeds(Step&& step) noexcept {
  try {
    step();
    return true;
  } catch (const std::exception& error) {
    note_ignored_error(error.what());
    return false;
  }
}

// For a clean-up that has no later chance. An error that outlasts a second try is sticky, and the program's
// next CUDA call will meet it.
template <class Step>
bool try_twice(const Step& step) noexcept {
  return succeeds(step) || succeeds(step);  // NOLINT(misc-redundant-expression)
}

// Runs a step however the scope ends.
template <class Step>
class Finally {
 public:
  explicit Finally(Step step) : step_(step) {}
  ~Finally() { step_(); }

 private:
  Step step_;
};

}  // namespace lowtide
