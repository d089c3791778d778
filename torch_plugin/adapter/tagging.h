#pragma once

#include "process/accounts.h"

namespace lowtide::adapter {

// Whom an allocation on this thread belongs to: the module or scope that it is in, or, in a backward pass,
// the one whose forward pass made the running autograd node.
Label current_label();

void set_tagging(bool on);

// As the label stack's push and pop, and they note the change for the backward pass.
void enter(label_stack::Kind kind, OwnerId owner) noexcept;
void leave(label_stack::Kind kind, OwnerId owner) noexcept;
// True if the program itself calls the module, rather than another module or a backward pass.
bool enter_module(OwnerId owner) noexcept;

bool backward_has_run_since_asked();

}  // namespace lowtide::adapter
