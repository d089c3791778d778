#include "backing/chunk_map.h"

#include <algorithm>
#include <atomic>

#include "base/log.h"
#include "driver/error.h"

namespace lowtide {
namespace {

std::atomic<uint64_t> last_serial{0};

void release(std::vector<driver::Chunk>& chunks) noexcept {
  std::erase_if(chunks, [](driver::Chunk chunk) { return succeeds([&] { driver::release_chunk(chunk); }); });
}

}  // namespace

ChunkMap::~ChunkMap() {
  for (const auto& mapping : mapped_) {
    insist([&] { driver::unmap(mapping.second.span); });
    insist([&] { driver::release_chunk(mapping.second.chunk); });
  }
  for (const Hand* hand : {&in_hand_, &spent_}) {
    for (const driver::Chunk chunk : *hand) insist([&] { driver::release_chunk(chunk); });
  }
  for (const Span reservation : reservations_) insist([&] { driver::free_addresses(reservation); });
}

std::optional<Span> ChunkMap::reserve(size_t wanted, size_t least) {
  reservations_.reserve(reservations_.size() + 1);
  for (size_t size = std::max(wanted, least);; size = std::max(size / 2, least)) {
    // One chunk to spare, since the driver need not align a range beyond its own granularity.
    const size_t padded = round_up(size, chunk_size_) + chunk_size_;
    try {
      if (const std::optional<Span> reserved = driver::reserve_addresses(padded)) {
        reservations_.push_back(*reserved);
        return inner(*reserved, chunk_size_);
      }
    } catch (const DriverError&) {
      if (size == least) throw;
    }
    if (size == least) return std::nullopt;
  }
}

bool ChunkMap::reserve_at(Span span) {
  reservations_.reserve(reservations_.size() + 1);
  const std::optional<Span> reserved = driver::reserve_addresses(span.size, span.begin);
  if (reserved == span) reservations_.push_back(span);
  if (reserved && reserved != span) driver::free_addresses(*reserved);
  return reserved == span;
}

Span ChunkMap::within(Span span) const {
  if (span.size == 0) return span;
  const Span first = mapping_at(span.begin)->second.span;
  const Span last = mapping_at(span.end() - 1)->second.span;
  return between(first.begin == span.begin ? first.begin : first.end(),
                 last.end() == span.end() ? last.end() : last.begin);
}

Span ChunkMap::around(Span span) const {
  return between(mapping_at(span.begin)->first, mapping_at(span.end() - 1)->second.span.end());
}

uint64_t ChunkMap::serial_of(Span span) const {
  uint64_t newest = 0;
  for_each_chunk(span, [&](const Mapping& mapping) { newest = std::max(newest, mapping.serial); });
  return newest;
}

bool ChunkMap::top_up(size_t bytes) {
  const size_t count = bytes / chunk_size_;
  in_hand_.reserve(count);
  while (in_hand_.size() < count) {
    const std::optional<driver::Chunk> chunk = driver::create_chunk(chunk_size_, kind_);
    if (!chunk) return false;
    in_hand_.push_back(*chunk);
  }
  return true;
}

bool ChunkMap::map(Span span) { return map_or_roll_back(span, in_hand_, chunk_size_); }

bool ChunkMap::map_one_new(Span span) {
  finish_rollback();  // It may add to the spent chunks, of which the new one must be the last.
  spent_.reserve(spent_.size() + 1);
  const std::optional<driver::Chunk> chunk = driver::create_chunk(span.size, kind_);
  if (!chunk) return false;
  spent_.push_back(*chunk);
  return map_or_roll_back(span, spent_, span.size);
}

bool ChunkMap::map_or_roll_back(Span span, Hand& hand, size_t each) {
  finish_rollback();
  if (half_mapped_.size != 0) return false;
  LOWTIDE_CHECK_OP(span.size, <=, hand.size() * each);
  try {
    if (map_and_open(span, hand, each)) return true;
  } catch (...) {
    succeeds([&] { finish_rollback(); });
    throw;
  }
  finish_rollback();
  return false;
}

bool ChunkMap::map_and_open(Span span, Hand& hand, size_t each) {
  for (half_mapped_ = {span.begin, 0}; half_mapped_.size < span.size; half_mapped_.size += each) {
    const Span place{half_mapped_.end(), each};
    if (!driver::map(place, hand.back())) return false;
    mapped_.emplace(place.begin, Mapping{place, hand.back(), ++last_serial});
    hand.pop_back();
    mapped_bytes_ += each;
    bytes_in_long_chunks_ += each > chunk_size_ ? each : 0;
  }
  for (const int reader : readers_) {
    if (!driver::grant_access(span, reader)) return false;
  }
  half_mapped_ = {};
  return true;
}

void ChunkMap::open_to(int peer) {
  if (std::find(readers_.begin(), readers_.end(), peer) == readers_.end()) readers_.push_back(peer);
  for (const auto& mapping : mapped_) {
    if (!driver::grant_access(mapping.second.span, peer)) {
      throw DriverError(
          "CUDA error: out of memory while enabling peer access "
          "(cuMemSetAccess returned CUDA_ERROR_OUT_OF_MEMORY, 2)");
    }
  }
}

void ChunkMap::unmap(Span span) {
  LOWTIDE_CHECK(around(span) == span);
  for (Hand* hand : {&in_hand_, &spent_}) hand->reserve(hand->size() + span.size / chunk_size_);
  driver::unmap(span);
  for_each_chunk(span, [&](const Mapping& mapping) {
    const bool is_long = mapping.span.size > chunk_size_;
    (is_long ? spent_ : in_hand_).push_back(mapping.chunk);
    bytes_in_long_chunks_ -= is_long ? mapping.span.size : 0;
  });
  mapped_.erase(mapped_.find(span.begin), mapped_.lower_bound(span.end()));
  mapped_bytes_ -= span.size;
}

void ChunkMap::release_spent() noexcept { release(spent_); }

void ChunkMap::release_in_hand() noexcept {
  succeeds([&] { finish_rollback(); });
  release(in_hand_);
  release_spent();
}

void ChunkMap::finish_rollback() {
  if (rollbacks_wait_) return;
  if (half_mapped_.size != 0) unmap(half_mapped_);
  half_mapped_ = {};
}

}  // namespace lowtide
