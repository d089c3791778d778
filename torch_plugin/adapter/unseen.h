// Counts the running operators whose operands a pager was not told of. A shortage may come at any moment, on
// any thread, so this goes on while no pager watches. It asks for no operands, which is most of a watch's
// cost.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <bit>
#include <string_view>

#include "process/paging.h"

namespace lowtide::adapter {

// A bit for each.
inline std::atomic<uint64_t> paged_devices{0};
inline std::atomic<uint64_t> watched_devices{0};

inline uint64_t bit_of(int device) { return uint64_t{1} << device; }

template <class Visit>
void for_each_pager(uint64_t devices, const Visit& visit) {
  for (; devices != 0; devices &= devices - 1) {
    const int device = std::countr_zero(devices);
    if (Pager* pager = paging::pager_of(device)) visit(device, *pager);
  }
}

namespace unseen {

struct OfThread {
  uint64_t told = 0;  // of the operator that is beginning. The watch's callback runs first, and sets it
  uint64_t counted = 0;
  const at::RecordFunction* outermost = nullptr;  // that is counted
};
inline constinit thread_local OfThread of_thread;

// TorchScript runs these as scopes, and tells of no operands.
inline bool is_fused_kernel(std::string_view name) {
  return name.starts_with("fused_") || name == "FusionGroup";
}

// Any other scope may last a whole step.
inline bool is_operator(std::string_view name) {
  return name.find("::") != name.npos || is_fused_kernel(name);
}

inline std::unique_ptr<at::ObserverContext> on_begin(const at::RecordFunction& function) {
  OfThread& own = of_thread;
  const uint64_t devices =
      paged_devices.load(std::memory_order_relaxed) & ~std::exchange(own.told, 0) & ~own.counted;
  if (devices == 0) return nullptr;
  if (own.outermost == nullptr) {
    if (!is_operator(function.name())) return nullptr;
    own.outermost = &function;
  }
  own.counted |= devices;
  for_each_pager(devices, [](int device, Pager& pager) {
    ++pager.unseen_operators;
    if ((watched_devices & bit_of(device)) != 0) pager.on_unseen_operator();
  });
  return nullptr;
}

inline void on_end(const at::RecordFunction& function, at::ObserverContext* /*context*/) {
  OfThread& own = of_thread;
  if (own.outermost != &function) return;
  own.outermost = nullptr;
  for_each_pager(std::exchange(own.counted, 0), [](int, Pager& pager) { --pager.unseen_operators; });
}

// Autograd's threads, TorchScript's forks and Gloo's work take on their caller's state, with RecordFunction
// off. So the stretch is in that state too, and lasts while any of them may run.
struct Stretch final : c10::DebugInfoBase {
  static inline const auto kKind = c10::DebugInfoKind::TEST_INFO_2;  // which PyTorch leaves unused
  static inline std::atomic<size_t> living{0};

  ~Stretch() override { --living; }

  // One that is kept until the next would hold up paging for as long, so there the operators are counted.
  const bool is_alone = living++ == 0;
  std::shared_ptr<void> count;  // null if they are
};

// A profiler must miss nothing.
inline bool is_the_only_callback() {
  constexpr std::array kScopes{at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION,
                               at::RecordScope::USER_SCOPE};
  size_t callbacks = 0;
  for (const at::RecordScope scope : kScopes) callbacks += at::getStepCallbacks(scope).callbacks_.size();
  return callbacks == 1;
}

inline void run_as_a_stretch(const std::function<void()>& work) {
  using Infos = c10::ThreadLocalDebugInfo;
  // A profiler's state is on the same stack, and must be on top when it stops.
  if (paged_devices == 0 || Infos::get(c10::DebugInfoKind::PROFILER_STATE) != nullptr) return work();
  std::shared_ptr<Stretch> stretch;
  const std::shared_ptr<Infos> before = Infos::current();
  const bool is_ready = succeeds([&] {
    stretch = std::make_shared<Stretch>();
    if (stretch->is_alone && is_the_only_callback()) stretch->count = paging::begin_unseen_stretch();
    Infos::_push(Stretch::kKind, stretch);
  });
  if (!is_ready) return work();
  const Finally afterwards([&, own = Infos::current()] {
    Infos::current() == own ? Infos::_forceCurrentDebugInfo(before) : stretch->count.reset();
  });
  std::optional<at::DisableRecordFunctionGuard> off;
  if (stretch->count != nullptr) off.emplace();
  work();
}

inline bool is_in_a_stretch() { return Pager::unseen_stretches != 0 && !at::isRecordFunctionEnabled(); }

}  // namespace unseen
}  // namespace lowtide::adapter
