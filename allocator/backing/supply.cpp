#include "backing/supply.h"

#include "base/failures.h"

namespace lowtide {

bool Supply::top_up(size_t chunk_size, size_t bytes) {
  std::vector<driver::Chunk>& hand = in_hand[chunk_size];
  hand.reserve(bytes / chunk_size);
  while (hand.size() < bytes / chunk_size) {
    const std::optional<driver::Chunk> chunk = driver::create_chunk(chunk_size, kind);
    if (!chunk) return false;
    hand.push_back(*chunk);
  }
  return true;
}

void Supply::release(size_t except_size) noexcept {
  const auto is_released = [](driver::Chunk chunk) {
    return try_twice([&] { driver::release_chunk(chunk); });
  };
  for (auto hand = in_hand.begin(); hand != in_hand.end();) {
    if (hand->first != except_size) std::erase_if(hand->second, is_released);
    hand = hand->second.empty() ? in_hand.erase(hand) : std::next(hand);
  }
}

// The free figure may only say yes. It leaves out what the driver could take back: managed pages, other
// allocators' idle pools, and the page cache where the card shares the host's memory.
bool Supply::can_create(driver::Gpu& gpu, size_t bytes) {
  if (bytes <= gpu.memory().free) return true;
  if (granularity == 0) return false;
  const Finally afterwards([&] { release(); });
  const size_t in_one_piece = round_up(bytes, granularity);
  return top_up(in_one_piece, in_one_piece);
}

}  // namespace lowtide
