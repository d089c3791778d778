// Tells the pagers of operators and autograd nodes, for as long as any of them is watching.
#pragma once

#include <c10/core/StorageImpl.h>

#include "process/paging.h"

namespace lowtide::adapter {

Program& paged_program();
// After a capture has begun on it, or a pool has been released.
void note_graphs(const Device& device, int index);
bool is_watched(const c10::StorageImpl& storage);  // its device

// For code that may write through the address, and for code that will keep it. The tensor may be null.
void on_address_taken(c10::StorageImpl& storage, const c10::TensorImpl* tensor);
void expose(c10::StorageImpl& storage);
void before_free(c10::StorageImpl& storage);
// Of the pager's weak references to its tensors.
void let_go_of_views(c10::StorageImpl& storage);

}  // namespace lowtide::adapter
