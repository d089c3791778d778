// The program as the pager sees it. The adapter implements this for PyTorch, and tests for made-up programs.
#pragma once

#include <lowtide/lowtide.h>

#include <memory>

#include "base/units.h"
#include "prediction/next_use.h"

namespace lowtide {

// What every view of a tensor takes its address from. It does not keep the tensor alive.
class Storage {
 public:
  virtual ~Storage() = default;

  // Keeps it alive while the result lives, or is null. Both ends may take the GIL, so no lock is held.
  virtual std::shared_ptr<void> pin() = 0;

  // The device's lock is held during the rest.
  virtual bool points_at(Address block) const = 0;
  virtual void point_at(Address block) noexcept = 0;  // while it is pinned
  virtual void add_view(const void* tensor) = 0;
  virtual void forget_views() noexcept = 0;
  virtual bool is_held_by_autograd_alone() const = 0;
  // The next time that its address is taken for writing, Pager::on_address_taken is called. False if that
  // cannot be arranged.
  virtual bool watch() noexcept = 0;
  virtual bool is_watched() const noexcept = 0;
  virtual void unwatch() noexcept = 0;
};

class Program {
 public:
  // Another library may destroy a stream of its own as soon as no thread has it as the current one.
  enum class StreamLife : uint8_t { kUnknown, kCurrent, kLasting };

  // The device's lock is held during all.
  virtual std::unique_ptr<Storage> storage_of(const void* tensor) = 0;
  // Whether another library's native code is under way on this thread, and may have taken addresses unseen.
  virtual bool is_in_extension() const = 0;
  // A capture on another device may have forked to this one, or have used its tensors as a peer.
  virtual bool has_graph_elsewhere(int device) const = 0;
  virtual StreamLife life_of(int device, StreamHandle stream) const = 0;
  // While a pager watches, it is told of operators. From the first call on, the others are counted for it.
  virtual void set_watched(int device, bool is_watched) noexcept = 0;

 protected:
  ~Program() = default;
};

// Where a storage is. Another thread may move it until the device's lock is held, so it is read only then.
class Whereabouts {
 public:
  Whereabouts(Address fixed = Address::kNull) : fixed_(fixed) {}  // NOLINT(google-explicit-constructor)
  Whereabouts(const void* storage, Address (*read)(const void*)) : storage_(storage), read_(read) {}

  Address address() const { return read_ != nullptr ? read_(storage_) : fixed_; }

 private:
  Address fixed_ = Address::kNull;
  const void* storage_ = nullptr;
  Address (*read_)(const void*) = nullptr;
};

struct Operand {
  enum class Access : uint8_t {
    kRead,
    kWrite,
    kTake,    // by code that may write, and may keep the address
    kExpose,  // to something that keeps the address and is never seen again, such as a collective
  };

  const void* tensor = nullptr;
  Whereabouts block;
  Access access = Access::kRead;
};

struct Operator {
  enum class Phase : uint8_t { kPlain, kRecorded, kBackward, kOptimizer };  // recorded by autograd

  StreamHandle stream = nullptr;
  Phase phase = Phase::kPlain;
  int64_t node = 0;  // the number that autograd's next node gets
  bool is_nested = false;
};

}  // namespace lowtide
