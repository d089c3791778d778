// Lowtide's C++ interface: one caching allocator for each CUDA device of the process.
// Every function may be called from any thread, with or without a current CUDA context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

struct CUstream_st;

namespace lowtide {

// A cudaStream_t or CUstream. Null is the device's default stream.
// Synchronise a stream that has allocated before destroying it: a new stream with the same handle inherits
// its freed blocks at once.
using StreamHandle = CUstream_st*;

// A bad argument or option, or a failed driver call. Live blocks and counts are as they were.
class __attribute__((visibility("default"))) Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Statistics {
  size_t live_bytes = 0;  // in blocks that are not freed, each rounded up to 512 bytes
  size_t peak_live_bytes = 0;
  size_t reserved_bytes = 0;  // held from the driver
  size_t peak_reserved_bytes = 0;
  size_t watermark_bytes = 0;   // above this, idle memory is moved before more is created
  uint64_t moves = 0;           // chunks remapped to another address
  uint64_t waits = 0;           // times that an allocation waited for the card
  uint64_t ignored_errors = 0;  // in the whole process: failed clean-ups and fences, which `log:on` shows
  uint64_t spills = 0;          // blocks that went to host memory, under the option `spill`
  size_t spilled_bytes = 0;     // of the live ones
};

// How often misses did one thing for one reason.
struct Decision {
  std::string_view action;  // "move", "recreate", "wait", "buy", "grow", "plan", "spill" or "refuse"
  std::string_view reason;
  uint64_t count = 0;
  uint64_t bytes = 0;
};

// Sets options, written as in LOWTIDE_CONF ("limit:8GiB,headroom:2%"), which wins where both name one.
// Throws once other options are in use, so call it before anything that names a device.
void configure(std::string_view options);

// Returns memory for use on `stream`, aligned to 512 bytes; null if the device is full or `bytes` is zero.
// A size of 2^48 or more is a mistake rather than a full device, and throws.
[[nodiscard]] void* allocate(size_t bytes, int device, StreamHandle stream = nullptr);

// Gives a block back. Work already queued on its stream, or on a recorded one, may still use it.
// A pointer that is not a live block is reported on standard error and changes nothing: the result is false.
bool free(void* block) noexcept;

// Notes that `stream`, which belongs to `device`, also uses the block. The stream must outlive the free.
void record_stream(void* block, int device, StreamHandle stream);

// Waits for each device that has idle memory, gives that memory to the driver, and forgets the live peak.
void trim();

Statistics statistics(int device);
std::vector<Decision> decisions(int device);

// While this lives, blocks that its thread allocates belong to `name`. Scopes nest, and the innermost wins.
// What is allocated under `may_grow` is never called a leak.
class Scope {
 public:
  explicit Scope(std::string_view name, bool may_grow = false);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  uint32_t owner_;
  bool may_grow_;
};

// Ends an iteration.
void step();

struct Owner {
  std::string name;   // a scope's, a module's, or "(none)"
  std::string phase;  // "forward", "backward", "optimizer" or "other"
  size_t bytes = 0;
  size_t blocks = 0;
  size_t overage = 0;  // the bytes that earlier iterations left behind
};

// Who holds the device's live memory, largest first. Empty under tagging:off.
std::vector<Owner> owners(int device);

}  // namespace lowtide
