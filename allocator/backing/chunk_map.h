// Reserved addresses, and the physical chunks that back them.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "driver/memory.h"

namespace lowtide {

// A chunk is either mapped at one address or in hand. Creating and unmapping put chunks in hand; mapping and
// releasing take them from it. A move is therefore unmap() and map(), and a failure at any point loses
// nothing. Every call needs a ContextScope, and every span is whole chunks.
//
// A long chunk has a multiple of the usual size. It is made for one place, and is never mapped again.
class ChunkMap {
 public:
  struct Mapping {
    Span span;
    driver::Chunk chunk;
    uint64_t serial;
  };

  ChunkMap(driver::ChunkKind kind, size_t chunk_size) : kind_(kind), chunk_size_(chunk_size) {}
  ~ChunkMap();
  ChunkMap(const ChunkMap&) = delete;
  ChunkMap& operator=(const ChunkMap&) = delete;

  // Reserves `wanted` bytes of addresses, aligned to the chunk size, or fewer where the platform refuses so
  // many. Nothing if it refuses even `least`.
  std::optional<Span> reserve(size_t wanted, size_t least);

  // False if those addresses are taken.
  bool reserve_at(Span span);

  // Creates chunks until those in hand would back this much. False if the card ran out of memory first.
  bool top_up(size_t bytes);
  // Backs the whole span and opens it to the device and its peers. If it throws, or returns false because the
  // card is full, the chunks are still in hand.
  [[nodiscard]] bool map(Span span);
  // The same with one new chunk, however long.
  [[nodiscard]] bool map_one_new(Span span);
  // Opens present and future mappings to another device, which enabling peer access alone does not.
  void open_to(int peer);
  // The caller knows that no queued work uses the span.
  void unmap(Span span);
  // What the driver will not take now stays in hand for the next call.
  void release_in_hand() noexcept;
  // Only the long chunks.
  void release_spent() noexcept;

  // A capture forbids unmapping, so a rollback is then put off, and until it is done nothing more is mapped.
  void put_off_rollbacks(bool put_off) { rollbacks_wait_ = put_off; }

  // These take any mapped span. The whole chunks inside it, and those that it touches:
  Span within(Span span) const;
  Span around(Span span) const;
  // The newest of its mappings.
  uint64_t serial_of(Span span) const;
  template <class Visit>
  void for_each_chunk(Span span, const Visit& visit) const {
    const auto end = mapped_.lower_bound(span.end());
    for (auto mapping = mapping_at(span.begin); mapping != end; ++mapping) visit(mapping->second);
  }

  bool empty() const { return mapped_.empty() && in_hand_.empty() && spent_.empty(); }
  size_t mapped_bytes() const { return mapped_bytes_ - half_mapped_.size; }
  size_t bytes_in_long_chunks() const { return bytes_in_long_chunks_; }

 private:
  using Hand = std::vector<driver::Chunk>;

  std::map<Address, Mapping>::const_iterator mapping_at(Address address) const {
    return std::prev(mapped_.upper_bound(address));
  }
  bool map_or_roll_back(Span span, Hand& hand, size_t each);
  bool map_and_open(Span span, Hand& hand, size_t each);
  void finish_rollback();

  const driver::ChunkKind kind_;
  const size_t chunk_size_;
  std::vector<int> readers_{kind_.device};
  std::vector<Span> reservations_;
  std::map<Address, Mapping> mapped_;
  size_t mapped_bytes_ = 0;
  size_t bytes_in_long_chunks_ = 0;
  Hand in_hand_;
  Hand spent_;        // long chunks, which can only be released
  Span half_mapped_;  // left by a map() whose rollback failed too, or was put off
  bool rollbacks_wait_ = false;
};

}  // namespace lowtide
