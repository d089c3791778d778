#pragma once

namespace lowtide {

// Starts the thread behind the release_after option, once. An idle notebook makes no calls to do the work in.
void start_idle_release(double period_seconds);

}  // namespace lowtide
