// PyTorch's storages, as the pager moves them.
#pragma once

#include <c10/core/TensorImpl.h>

#include "process/paging.h"

namespace lowtide::adapter {

// Null for the host's memory, and for a subclass that only wraps other tensors.
inline c10::StorageImpl* cuda_storage_of(const c10::TensorImpl& tensor) {
  c10::StorageImpl* const storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  return storage != nullptr && storage->device_type() == c10::kCUDA ? storage : nullptr;
}

inline Address block_of(c10::StorageImpl& storage) {
  return address_of(storage._mutable_data_ptr_no_checks().get());
}

// Its values and indices, which live as long as it does.
std::vector<const c10::TensorImpl*> parts_of_sparse(const c10::TensorImpl& tensor);

using WriteHook = void (*)(c10::StorageImpl*);

std::unique_ptr<Storage> weak_storage_of(const c10::TensorImpl& tensor, WriteHook hook);

inline Whereabouts whereabouts_of(c10::StorageImpl& storage) {
  return {&storage,
          [](const void* it) { return block_of(*static_cast<c10::StorageImpl*>(const_cast<void*>(it))); }};
}

}  // namespace lowtide::adapter
