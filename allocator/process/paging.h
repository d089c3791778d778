// Routes what tagging and the adapter learn to the devices' pagers. Without the option `spill` there are
// none.
#pragma once

#include "device/device.h"
#include "process/adapter.h"

namespace lowtide::paging {

// The adapter calls it before the first allocation. A program with no adapter can only spill.
void set_program(Program& program);
void start(Device& device);
void forget_devices();

// Null if the device has none.
Pager* pager_of(int device);

// Nothing moves while the result lives. Null if there is no pager, or one may need to move something.
std::shared_ptr<void> begin_unseen_stretch();

// A failure here leaves a tensor where it is, and never stops the job.
void begin_pass(const Conditions& conditions) noexcept;
void on_step() noexcept;
void claim(const TensorFacts& tensor, Role role) noexcept;

}  // namespace lowtide::paging
