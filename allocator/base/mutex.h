// A mutex whose contracts Clang checks, in `make lint`. A function that may release its caller's lock for a
// while takes the mutex as an argument; one that does not take it cannot.
#pragma once

#include <mutex>

#include "base/failures.h"

#ifdef __clang__
#define LOWTIDE_ANNOTATE(attribute) __attribute__((attribute))
#else
#define LOWTIDE_ANNOTATE(attribute)
#endif
#define LOWTIDE_GUARDED_BY(mutex) LOWTIDE_ANNOTATE(guarded_by(mutex))
#define LOWTIDE_REQUIRES(mutex) LOWTIDE_ANNOTATE(requires_capability(mutex))
// For fork handlers, where one function locks and another unlocks.
#define LOWTIDE_UNCHECKED LOWTIDE_ANNOTATE(no_thread_safety_analysis)

namespace lowtide {

class LOWTIDE_ANNOTATE(capability("mutex")) Mutex {
 public:
  void lock() LOWTIDE_ANNOTATE(acquire_capability()) LOWTIDE_UNCHECKED { mutex_.lock(); }
  void unlock() LOWTIDE_ANNOTATE(release_capability()) LOWTIDE_UNCHECKED { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

class LOWTIDE_ANNOTATE(scoped_lockable) Lock {
 public:
  explicit Lock(Mutex& mutex) LOWTIDE_ANNOTATE(acquire_capability(mutex)) : mutex_(mutex) { mutex.lock(); }
  ~Lock() LOWTIDE_ANNOTATE(release_capability()) { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

// Runs a step with the caller's lock released.
template <class Step>
auto unlocked(Mutex& mutex, const Step& step) LOWTIDE_REQUIRES(mutex) LOWTIDE_UNCHECKED {
  mutex.unlock();
  const Finally relock([&]() LOWTIDE_UNCHECKED { mutex.lock(); });
  return step();
}

}  // namespace lowtide
