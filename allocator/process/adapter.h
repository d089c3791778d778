// The PyTorch adapter, as the Python bindings see it. It is compiled later than they are, for the user's
// PyTorch.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "tracker/passes.h"

namespace lowtide {

// What can be read of a tensor without running anybody's code.
struct TensorFacts {
  const void* tensor = nullptr;  // its TensorImpl
  int device = -1;
  Address block = Address::kNull;  // null for the host's memory, and for a subclass that only wraps others
  Shape shape;
  bool is_integer = false;
  bool requires_gradient = false;
  bool is_leaf = false;
};

class Adapter {
 public:
  static constexpr const char* kEntry = "lowtide_adapter";  // a function that returns it

  virtual ~Adapter() = default;

  // Of the headers that it was compiled with, such as "2.11".
  virtual std::string torch_release() const = 0;
  // Whether PyTorch's own allocator has been used in a way that replacing it would change.
  virtual bool original_is_in_use() const = 0;
  // It makes no CUDA call. What the original has handed out stays the original's.
  virtual void install() = 0;
  // Calls it once, inside the first allocation for which PyTorch's own allocator needs memory.
  virtual void on_first_use_of_original(void (*notify)()) = 0;

  // mode:observe, in place of install(). See adapter/observer.h.
  virtual void observe() = 0;
  virtual void on_peak_reset(int device) = 0;
  virtual std::string take_explanation() = 0;

  // For paging. A storage is a StorageImpl. It, or the tensor that it came from, may be null.
  enum class Taker : uint8_t { kLaunches, kLaunchesOnCurrentDevice, kKeeps, kSwaps, kFrees };
  virtual void* storage_of(const void* tensor_impl) const = 0;
  // Keeps the storage alive while the result lives. Null unless a pager watches its device.
  virtual std::shared_ptr<void> pin_if_watched(void* storage) const noexcept = 0;
  virtual void on_address_taken(void* storage, const void* tensor_impl, Taker taker) noexcept = 0;
  // With no fetch: where it is now, or its Pager::identity_of. Null if PyTorch has to answer.
  virtual Address peek_at_address(void* storage, const void* tensor_impl, bool as_identity) const = 0;
  // Runs a backward pass or an optimizer's step, with its operators not counted if the pagers allow that.
  virtual void run_as_a_stretch(const std::function<void()>& work) const = 0;

  virtual void set_tagging(bool on) = 0;
  // Of this thread's label stack, so that the backward pass can be told whose work it undoes.
  virtual void on_label_change() noexcept = 0;
  virtual bool is_in_backward() const = 0;
  virtual bool backward_has_run_since_asked() = 0;
  // Of this thread.
  virtual uint64_t autograd_nodes() const = 0;  // made so far
  virtual bool has_gradients() const = 0;
  virtual bool has_autocast() const = 0;
  virtual void without_torch_function(const std::function<void()>& action) const = 0;
  virtual TensorFacts read_tensor(const void* tensor_impl) const = 0;
  // Of its indices and values. Empty if it is not sparse, or not on a card.
  virtual std::vector<Address> blocks_of_sparse(const void* tensor_impl) const = 0;
  // The TensorImpl of its `.grad`, or null. It needs a trainers::Right.
  virtual const void* gradient_of(const void* tensor_impl) const = 0;
};

}  // namespace lowtide
