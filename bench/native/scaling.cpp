// Hits or misses among many live blocks, for callgrind to count: it collects inside measured() alone.
// usage: scaling hit|miss LIVE_BLOCKS OPERATIONS
#include <lowtide/lowtide.h>

#include <cstdio>
#include <random>
#include <string>

#include "simulator/control.h"

namespace {

constexpr size_t kMiB = size_t{1} << 20;

void* allocated(size_t bytes) {
  void* block = lowtide::allocate(bytes, 0);
  if (block == nullptr) throw lowtide::Error("The simulated card is full.");
  return block;
}

template <class Operation>
[[gnu::noinline]] void measured(size_t times, const Operation& operation) {
  for (size_t done = 0; done < times; ++done) operation();
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 4) throw lowtide::Error("usage: scaling hit|miss LIVE_BLOCKS OPERATIONS");
  lowtide_sim_reset(4096 * kMiB, /*devices=*/1, /*lag=*/1000);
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
  if (std::string(arguments[1]) == "hit") return measured(operations, replace_one), 0;
  // Two of the largest small blocks fill a chunk, so each pair misses once, in the arena of all the others.
  measured(operations, [] { allocated(kMiB), allocated(kMiB); });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
