// Puts the adapter in place.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAFunctions.h>

#include "adapter/allocator.h"
#include "adapter/observer.h"
#include "adapter/operators.h"
#include "adapter/original.h"
#include "adapter/settings.h"
#include "adapter/storages.h"
#include "adapter/tagging.h"
#include "adapter/tensors.h"
#include "adapter/unseen.h"

// Declared here because its header pulls in most of ATen, which would treble the time of the first use.
namespace torch::cuda::CUDAPluggableAllocator {
[[gnu::visibility("default")]] void changeCurrentAllocator(
    const std::shared_ptr<c10::cuda::CUDACachingAllocator::CUDAAllocator>& allocator);
}

namespace lowtide::adapter {
namespace {

// A failure must leave no error for the program's next check to find.
int cleared(cudaError_t result) {
  if (result != cudaSuccess) (void)cudaGetLastError();
  return result;
}

constexpr driver::SegmentCalls kRuntime{
    .allocate = [](void** address, size_t size) { return cleared(cudaMalloc(address, size)); },
    .free = [](void* address) { return cleared(cudaFree(address)); }};

// PyTorch numbers them from one, and has no way to list them.
bool has_memory_pool(native::CUDAAllocator& allocator, c10::DeviceIndex device) {
  constexpr c10::CaptureId_t kTried = 8;
  for (c10::CaptureId_t id = 1; id <= kTried; ++id) {
    try {
      return allocator.getPoolUseCount(device, {0, id}), true;
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): there is none
    }
  }
  return false;
}

void replace_the_allocator() {
  original = native::get();
  const bool has_started = original->initialized();
  // Never destroyed: every storage keeps a pointer to it, and some outlive static destruction.
  static const auto* const allocator =
      new std::shared_ptr<native::CUDAAllocator>(std::make_shared<Allocator>());
  native::CUDAAllocator& ours = **allocator;
  driver::get_segments_from(kRuntime);
  follow_settings();
  paging::set_program(paged_program());
  native::allocator = &ours;  // or the next call would refuse to replace one that has started
  torch::cuda::CUDAPluggableAllocator::changeCurrentAllocator(*allocator);

  // torch.accelerator goes by a second table, which the call above leaves alone.
  c10::SetAllocator(c10::kCUDA, &ours, std::numeric_limits<uint8_t>::max());
  TORCH_CHECK(c10::GetAllocator(c10::kCUDA) == &ours, "PyTorch kept its own allocator for torch.accelerator");

  if (original->name() == "cudaMallocAsync") warn("Lowtide takes the place of backend:cudaMallocAsync.");
  if (!has_started) return;
  ours.init(c10::cuda::device_count());
  if (!original->isEnabled()) ours.enable(false);
  for (c10::DeviceIndex index = 0; original->name() == "native" && index < c10::cuda::device_count();
       ++index) {
    if (const double fraction = original->getMemoryFraction(index); fraction < 1)
      ours.setMemoryFraction(fraction, index);
  }
}

// PyTorch's allocator makes and runs each of these at every miss.
struct FirstMiss final : c10::FreeMemoryCallback {
  static inline std::atomic<void (*)()> notify{nullptr};

  bool Execute() override {
    if (const auto once = notify.exchange(nullptr)) once();
    return false;
  }
};

class TheAdapter final : public Adapter {
 public:
  std::string torch_release() const override {
    return C10_STRINGIZE(TORCH_VERSION_MAJOR) "." C10_STRINGIZE(TORCH_VERSION_MINOR);
  }

  bool original_is_in_use() const override {
    native::CUDAAllocator& current = *native::get();
    if (!current.initialized()) return false;
    if (current.name() != "native" || current.isHistoryEnabled()) return true;
    for (c10::DeviceIndex index = 0; index < c10::cuda::device_count(); ++index) {
      if (current.getDeviceStats(index).reserved_bytes[0].peak > 0 || has_memory_pool(current, index))
        return true;
    }
    return false;
  }

  void install() override {
    FirstMiss::notify = nullptr;
    try {
      replace_the_allocator();
    } catch (const c10::Error& error) {
      throw Error(error.what_without_backtrace());
    }
  }

  void on_first_use_of_original(void (*notify)()) override {
    FirstMiss::notify = notify;
    c10::FreeCudaMemoryCallbacksRegistry()->Register("lowtide", [] { return std::make_unique<FirstMiss>(); });
  }

  void observe() override {
    FirstMiss::notify = nullptr;
    try {
      observer::start();
    } catch (const c10::Error& error) {
      throw Error(error.what_without_backtrace());
    }
  }
  void on_peak_reset(int device) override { observer::on_peak_reset(device); }
  std::string take_explanation() override { return observer::take_explanation(); }

  void* storage_of(const void* tensor_impl) const override {
    return cuda_storage_of(*static_cast<const c10::TensorImpl*>(tensor_impl));
  }
  std::shared_ptr<void> pin_if_watched(void* storage) const noexcept override {
    using Strong = c10::intrusive_ptr<c10::StorageImpl>;
    auto* const it = static_cast<c10::StorageImpl*>(storage);
    std::shared_ptr<void> pin;
    if (it != nullptr && it->device_type() == c10::kCUDA && is_watched(*it))
      succeeds([&] { pin = std::make_shared<Strong>(Strong::reclaim_copy(it)); });
    return pin;
  }
  void on_address_taken(void* storage, const void* tensor_impl, Taker taker) noexcept override {
    auto* const it = static_cast<c10::StorageImpl*>(storage);
    if (it == nullptr || it->device_type() != c10::kCUDA) return;
    if (taker == Taker::kSwaps) return let_go_of_views(*it);
    if (taker == Taker::kFrees) return before_free(*it);
    // A peer's stream is a second one.
    succeeds([&] {
      const bool is_local =
          taker == Taker::kLaunches ||
          (taker == Taker::kLaunchesOnCurrentDevice && it->device().index() == c10::cuda::current_device());
      is_local ? adapter::on_address_taken(*it, static_cast<const c10::TensorImpl*>(tensor_impl))
               : expose(*it);
    });
  }
  Address peek_at_address(void* storage, const void* tensor_impl, bool as_identity) const override {
    auto& it = *static_cast<c10::StorageImpl*>(storage);
    const auto* const tensor = static_cast<const c10::TensorImpl*>(tensor_impl);
    const bool is_plain = tensor == nullptr || (facts_of(*tensor).device >= 0 && tensor->numel() > 0);
    if (it.device_type() != c10::kCUDA || block_of(it) == Address::kNull || !is_plain) return Address::kNull;
    Address start = block_of(it);
    if (Pager* pager = as_identity ? paging::pager_of(it.device().index()) : nullptr)
      succeeds([&] { start = pager->identity_of(whereabouts_of(it)); });
    return start + (tensor != nullptr ? tensor->storage_offset() * tensor->itemsize() : 0);
  }
  void run_as_a_stretch(const std::function<void()>& work) const override { unseen::run_as_a_stretch(work); }

  void set_tagging(bool on) override { adapter::set_tagging(on); }
  void on_label_change() noexcept override { log_label(); }
  bool is_in_backward() const override { return running_node() != nullptr; }
  bool backward_has_run_since_asked() override { return adapter::backward_has_run_since_asked(); }
  uint64_t autograd_nodes() const override { return at::sequence_number::peek(); }
  bool has_gradients() const override { return c10::GradMode::is_enabled(); }
  bool has_autocast() const override {
    return !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCUDA);
  }

  void without_torch_function(const std::function<void()>& action) const override {
    using State = at::impl::PythonTorchFunctionTLS;
    const Finally restore([before = State::get_disabled_state()] { State::set_disabled_state(before); });
    State::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
    action();
  }
  TensorFacts read_tensor(const void* tensor_impl) const override {
    return facts_of(*static_cast<const c10::TensorImpl*>(tensor_impl));
  }
  std::vector<Address> blocks_of_sparse(const void* tensor_impl) const override {
    std::vector<Address> blocks;
    for (const c10::TensorImpl* part : parts_of_sparse(*static_cast<const c10::TensorImpl*>(tensor_impl))) {
      if (c10::StorageImpl* storage = cuda_storage_of(*part)) blocks.push_back(block_of(*storage));
    }
    return blocks;
  }
  const void* gradient_of(const void* tensor_impl) const override {
    return adapter::gradient_of(*static_cast<const c10::TensorImpl*>(tensor_impl));
  }
};

}  // namespace

extern "C" [[gnu::visibility("default")]] Adapter* lowtide_adapter() {
  static auto* const instance = new TheAdapter;
  return instance;
}

}  // namespace lowtide::adapter
