// A receiver's copy of one region of a sender's addresses. Each chunk has the offset here that it has there,
// so tensors that share a chunk share its mapping, and no chunk is ever at two addresses.
#pragma once

#include <map>
#include <vector>

#include "sharing/protocol.h"

namespace lowtide::sharing {

// Not thread-safe. Every call needs a ContextScope, the destructor's too.
class Mirror {
 public:
  explicit Mirror(const Ticket& ticket);
  ~Mirror();
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  bool reflects(const Ticket& ticket) const;
  bool is_empty() const { return slots_.empty(); }
  const std::vector<driver::Gpu*>& readers() const { return readers_; }

  // Lets a device reach the chunks, present and future.
  void open_to(driver::Gpu& reader);
  // Takes a reference to each of the ticket's chunks, or throws and takes none.
  Address acquire(const Ticket& ticket);
  // Unmaps the chunks that nothing else refers to, so the readers must have finished with `memory`.
  void release(Span memory) noexcept;

 private:
  struct Slot {
    driver::Chunk chunk{};
    driver::Chunk name{};  // the sender's
    size_t references = 0;
  };

  Span here(Span there) const { return {local_.begin + (there.begin - region_.begin), there.size}; }
  void acquire_batch(const Ticket& ticket, Span& held);
  driver::Chunk map(Span there, int descriptor);

  const Sender sender_;
  const Span region_;
  const size_t chunk_size_;
  const Span local_;
  std::vector<driver::Gpu*> readers_;
  std::map<Address, Slot> slots_;  // by the sender's address
};

}  // namespace lowtide::sharing
