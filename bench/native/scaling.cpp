// Hits or misses among many live blocks, for callgrind to count: it collects inside measured() alone.
// usage: scaling hit|grow|lend LIVE_BLOCKS OPERATIONS
#include <lowtide/lowtide.h>

#include <array>
#include <cstdio>
#include <random>
#include <string>

#include "simulator/control.h"

namespace {

constexpr size_t kMiB = size_t{1} << 20;

void* allocated(size_t bytes, void* stream = nullptr) {
  void* block = lowtide::allocate(bytes, 0, static_cast<lowtide::StreamHandle>(stream));
  if (block == nullptr) throw lowtide::Error("The simulated card is full.");
  return block;
}

template <class Operation>
[[gnu::noinline]] void measured(size_t times, const Operation& operation) {
  for (size_t done = 0; done < times; ++done) operation();
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 4) throw lowtide::Error("usage: scaling hit|grow|lend LIVE_BLOCKS OPERATIONS");
  lowtide_sim_reset(4096 * kMiB, /*devices=*/1, /*lag=*/1000);
  lowtide::configure("headroom:0");  // or the governor would soon put an end to lending
  std::minstd_rand random;
  const auto some_block = [&] { return allocated(512 * (1 + random() % 8)); };
  std::vector<void*> blocks(std::stoul(arguments[2]));
  const auto replace_one = [&] {
    void*& block = blocks[random() % blocks.size()];
    lowtide::free(block);
    block = some_block();
  };
  // Replacing each block once, on average, leaves holes all over, as a long run does.
  for (void*& block : blocks) block = some_block();
  for (size_t done = 0; done < blocks.size(); ++done) replace_one();

  const size_t operations = std::stoul(arguments[3]);
  const std::string kind = arguments[1];
  if (kind == "hit") measured(operations, replace_one);
  // Two of the largest small blocks fill a chunk, so each pair misses once, in the arena of all the others.
  if (kind == "grow") measured(operations, [] { allocated(kMiB), allocated(kMiB); });
  if (kind != "lend") return 0;
  // Streams take turns with the same memory, so each misses, waits for a fence and takes the other's holes.
  const std::array streams{lowtide_sim_stream_create(0), lowtide_sim_stream_create(0)};
  size_t turn = 0;
  measured(operations, [&] {
    void* stream = streams.at(++turn % 2);
    for (void* block : {allocated(kMiB, stream), allocated(kMiB, stream)}) lowtide::free(block);
    lowtide_sim_launch(0, stream);
  });
  if (lowtide::statistics(0).waits < operations / 2) throw lowtide::Error("The streams did not lend.");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
