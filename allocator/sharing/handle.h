// The bytes that name shared memory. They begin as PyTorch's do, with a version and a kind.
#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "driver/sharing.h"

namespace lowtide::sharing {

// A process that serves chunks. Process ids are reused, and repeat across containers, hence the nonce.
struct Sender {
  uint64_t process = 0;
  uint64_t nonce = 0;

  bool operator==(const Sender&) const = default;
};

// Names a run of whole chunks, in the sender's addresses.
struct Ticket {
  Sender sender;
  uint64_t device = 0;
  Span region;
  Span memory;
  size_t chunk_size = 0;
  uint64_t serial = 0;

  size_t places() const { return memory.size / chunk_size; }
  Address place(size_t index) const { return memory.begin + index * chunk_size; }
};

using Handle = std::variant<driver::SegmentHandle, Ticket>;

// Equal handles give equal bytes, which PyTorch uses as a key.
std::string encode(const Handle& handle);
// Throws if Lowtide cannot open what the bytes name.
Handle decode(std::string_view bytes);

}  // namespace lowtide::sharing
