#include "backing/chunk_map.h"

#include <algorithm>
#include <atomic>

#include "base/log.h"
#include "driver/error.h"

namespace lowtide {
namespace {

std::atomic<uint64_t> last_serial{0};

}  // namespace

ChunkMap::~ChunkMap() {
  for (const auto& mapping : mapped_) {
    insist([&] { driver::unmap({mapping.first, chunk_size_}); });
    insist([&] { driver::release_chunk(mapping.second.chunk); });
  }
  for (const driver::Chunk chunk : in_hand_) insist([&] { driver::release_chunk(chunk); });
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

uint64_t ChunkMap::serial_of(Span span) const {
  uint64_t newest = 0;
  for (Address chunk = round_down(span.begin, chunk_size_); chunk < span.end(); chunk = chunk + chunk_size_) {
    newest = std::max(newest, mapped_.at(chunk).serial);
  }
  return newest;
}

bool ChunkMap::create(size_t count) {
  in_hand_.reserve(in_hand_.size() + count);
  for (size_t made = 0; made < count; ++made) {
    const std::optional<driver::Chunk> chunk = driver::create_chunk(chunk_size_, kind_);
    if (!chunk) return false;
    in_hand_.push_back(*chunk);
  }
  return true;
}

bool ChunkMap::map(Span span) {
  finish_rollback();
  if (half_mapped_.size != 0) return false;
  LOWTIDE_CHECK_OP(span.size, <=, in_hand_.size() * chunk_size_);
  try {
    if (map_and_open(span)) return true;
  } catch (...) {
    succeeds([&] { finish_rollback(); });
    throw;
  }
  finish_rollback();
  return false;
}

bool ChunkMap::map_and_open(Span span) {
  for (half_mapped_ = {span.begin, 0}; half_mapped_.size < span.size; half_mapped_.size += chunk_size_) {
    if (!driver::map({half_mapped_.end(), chunk_size_}, in_hand_.back())) return false;
    mapped_.emplace(half_mapped_.end(), Mapping{in_hand_.back(), ++last_serial});
    in_hand_.pop_back();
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
    if (!driver::grant_access({mapping.first, chunk_size_}, peer)) {
      throw DriverError(
          "CUDA error: out of memory while enabling peer access "
          "(cuMemSetAccess returned CUDA_ERROR_OUT_OF_MEMORY, 2)");
    }
  }
}

void ChunkMap::unmap(Span span) {
  in_hand_.reserve(in_hand_.size() + span.size / chunk_size_);
  driver::unmap(span);
  for (Address chunk = span.begin; chunk < span.end(); chunk = chunk + chunk_size_) {
    in_hand_.push_back(mapped_.extract(chunk).mapped().chunk);
  }
}

void ChunkMap::release_in_hand() noexcept {
  succeeds([&] { finish_rollback(); });
  std::erase_if(in_hand_,
                [](driver::Chunk chunk) { return succeeds([&] { driver::release_chunk(chunk); }); });
}

void ChunkMap::finish_rollback() {
  if (rollbacks_wait_) return;
  if (half_mapped_.size != 0) unmap(half_mapped_);
  half_mapped_ = {};
}

}  // namespace lowtide
