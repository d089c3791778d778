#pragma once

#include <lowtide/lowtide.h>

#include <atomic>
#include <optional>

#include "base/units.h"

namespace lowtide {

inline constexpr uintptr_t kLegacyStream = 1;     // CU_STREAM_LEGACY: another name for null
inline constexpr uintptr_t kPerThreadStream = 2;  // CU_STREAM_PER_THREAD: a different stream on each thread

// Real handles are aligned pointers, so the odd numbers given to threads' own streams clash with none.
// They are never reused, because a thread's work can outlive it.
inline StreamId this_threads_stream() {
  static std::atomic<uintptr_t> last{kLegacyStream};
  thread_local const StreamId id{last += 2};
  return id;
}

// Which stream a handle means on the calling thread.
inline StreamId identify(StreamHandle stream) {
  const auto handle = reinterpret_cast<uintptr_t>(stream);
  if (handle == kPerThreadStream) [[unlikely]] {
    return this_threads_stream();
  }
  return handle == kLegacyStream ? StreamId::kDefault : StreamId{handle};
}

// Nothing for a thread's own stream, which has no handle that means it everywhere.
inline std::optional<StreamHandle> handle_of(StreamId stream) {
  const auto id = static_cast<uintptr_t>(stream);
  return id % 2 == 0 ? std::optional(reinterpret_cast<StreamHandle>(id)) : std::nullopt;
}

}  // namespace lowtide
