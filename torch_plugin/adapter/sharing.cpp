// Tensors sent to other processes, and received from them.
#include "adapter/sharing.h"

#include <c10/cuda/CUDAFunctions.h>

#include "adapter/allocator.h"
#include "adapter/errors.h"
#include "adapter/uncached.h"

namespace lowtide::adapter {

// PyTorch keeps the block live until the receiver lets go, and makes its device current for both calls.
native::ShareableHandle Allocator::shareIpcHandle(void* pointer) {
  const std::optional<Backing> backing = process::backing_of(address_of(pointer));
  TORCH_CHECK(backing || uncached::owns(pointer), "invalid device pointer: ", pointer);
  sharing::Shared shared = translating([&] {
    return backing ? sharing::share(process::device(backing->device), *backing)
                   : sharing::share_plain(device(c10::cuda::current_device()).gpu(), address_of(pointer));
  });
  return {static_cast<ptrdiff_t>(shared.offset), std::move(shared.handle)};
}

std::shared_ptr<void> Allocator::getIpcDevPtr(std::string handle) {
  return translating([&] { return sharing::open(device(c10::cuda::current_device()).gpu(), handle); });
}

void open_imports_to(int reader, int owner) {
  translating([&] { sharing::open_to_peer(process::device(reader).gpu(), process::device(owner).gpu()); });
}

}  // namespace lowtide::adapter
