// What a receiver and a sender say to each other: one question and one answer for each connection.
#pragma once

#include <array>

#include "sharing/handle.h"

namespace lowtide::sharing {

// Chunks travel a few at a time, so neither side ever holds more descriptors than this. A batch is
// this many places of the ticket's chunk size. A long chunk fills several, and is listed at its first.
inline constexpr size_t kBatch = 16;

struct Question {
  Ticket ticket;
  size_t first = 0;                      // the batch's first place, counted from the ticket's
  std::array<uint8_t, kBatch> wanted{};  // nonzero for those where the receiver has nothing mapped
};

struct Listing {
  driver::Chunk name{};  // the sender's, of use only for comparing
  size_t size = 0;       // zero where no chunk begins

  bool operator==(const Listing&) const = default;
};

// A descriptor comes with it for each chunk that begins at a wanted place, in order.
struct Answer {
  enum class Status : uint64_t { kSent, kFreed, kBusy, kFailed };

  Status status = Status::kSent;
  std::array<Listing, kBatch> chunks{};  // wanted or not
  std::array<char, 256> failure{};
};

}  // namespace lowtide::sharing
