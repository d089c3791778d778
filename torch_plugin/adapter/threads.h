// An operator that began before the pager watched holds nothing, and may have any address. This tells which
// threads may still be in one.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

namespace lowtide::adapter {

class KnownThread {
 public:
  // Not under a device's lock: a thread's first call takes the loader's.
  static KnownThread& own() {
    thread_local KnownThread thread;
    return thread;
  }

  static void begin_watch() { ++watch; }

  static bool may_another_be_in_unseen_operator() {
    const std::lock_guard lock(all().mutex);
    return std::ranges::any_of(all().threads, [](const KnownThread* each) {
      return each->id_ != pthread_self() && each->clear_in_ != watch && each->is_in_kernel();
    });
  }

  // As an operator or a node begins inside none that was seen. Whether it is inside no other either.
  bool note_start() {
    // Inference mode looks like a kernel. But no operator runs this many others with an address in hand.
    constexpr uint64_t kMostNested = 64;
    const uint64_t now = watch;
    starts_ = std::exchange(counted_in_, now) == now ? starts_ + 1 : 1;
    if (!is_in_kernel() || starts_ > kMostNested) clear_in_ = now;
    return clear_in_ == now;
  }

 private:
  struct All {
    std::mutex mutex;
    std::set<const KnownThread*> threads;
  };

  static All& all() {
    static All* const instance = [] {
      pthread_atfork([] { all().mutex.lock(); }, [] { all().mutex.unlock(); },
                     [] {
                       std::erase_if(all().threads, [](auto* each) { return each->id_ != pthread_self(); });
                       all().mutex.unlock();
                     });
      return new All;
    }();
    return *instance;
  }

  KnownThread() { std::lock_guard(all().mutex), all().threads.insert(this); }
  ~KnownThread() { std::lock_guard(all().mutex), all().threads.erase(this); }

  // Inside a kernel, autograd is switched off.
  bool is_in_kernel() const {
    const c10::impl::PODLocalDispatchKeySet keys{0, __atomic_load_n(&keys_.excluded_, __ATOMIC_RELAXED)};
    return keys.excluded().has(c10::DispatchKey::AutogradFunctionality);
  }

  static inline std::atomic<uint64_t> watch{0};

  const pthread_t id_ = pthread_self();
  const c10::impl::PODLocalDispatchKeySet& keys_ = c10::impl::raw_local_dispatch_key_set;
  std::atomic<uint64_t> clear_in_{0};  // the watch in which it was last found in no unseen operator
  uint64_t counted_in_ = 0;
  uint64_t starts_ = 0;
};

}  // namespace lowtide::adapter
