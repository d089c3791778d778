// Mistakes made through the public API. Each is reported, and changes nothing.
#include <gmock/gmock.h>
#include <lowtide/lowtide.h>

#include <thread>

#include "fixture.h"
#include "process/process.h"

namespace lowtide::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// `misuse` is given a live block, which must come through unharmed, as must the counts.
template <class Misuse>
void expect_no_harm(const char* expected_on_stderr, const Misuse& misuse) {
  in_own_process(expected_on_stderr, [&] {
    auto* kept = static_cast<char*>(allocate(kMiB, 0));
    stamp(address_of(kept), kMiB, 7);
    misuse(kept);
    EXPECT_TRUE(intact(address_of(kept), kMiB, 7));
    EXPECT_EQ(statistics(0).live_bytes, kMiB);
    process::device(0).check_invariants();
    EXPECT_TRUE(lowtide::free(kept));
    trim();
    EXPECT_EQ(lowtide_sim_used(0), 0);
  });
}

constexpr const char* kIgnoredFree =
    "ignored a free of 0x[0-9a-f]+, which was freed before or is not Lowtide's";

TEST(MisuseTest, ADoubleFree) {
  expect_no_harm(kIgnoredFree, [](char*) {
    for (const bool awaits_a_reader : {false, true}) {
      void* block = allocate(kMiB, 0);
      if (awaits_a_reader) record_stream(block, 0, new_stream());
      EXPECT_TRUE(lowtide::free(block));
      EXPECT_FALSE(lowtide::free(block));
      EXPECT_THROW(record_stream(block, 0, nullptr), Error);
    }
  });
}

TEST(MisuseTest, AForeignPointer) {
  expect_no_harm(kIgnoredFree, [](char* kept) {
    int on_host = 0;
    for (void* wrong :
         std::array<void*, 4>{kept + 512, kept + 1, &on_host, pointer_to(Address{UINTPTR_MAX})}) {
      EXPECT_FALSE(lowtide::free(wrong));
      EXPECT_THAT([&] { record_stream(wrong, 0, nullptr); },
                  ThrowsMessage<Error>(HasSubstr("not a live block")));
    }
  });
}

TEST(MisuseTest, ABadDevice) {
  expect_no_harm("^$", [](char* kept) {
    for (const int device : {-1, 2, 1 << 30}) {
      const auto is_named = ThrowsMessage<Error>(HasSubstr("no CUDA device " + std::to_string(device)));
      EXPECT_THAT([&] { (void)allocate(1, device); }, is_named);
      EXPECT_THAT([&] { (void)allocate(0, device); }, is_named);
      EXPECT_THAT([&] { record_stream(kept, device, nullptr); }, is_named);
      EXPECT_THAT([&] { statistics(device); }, is_named);
      EXPECT_THAT([&] { owners(device); }, is_named);
    }
  });
}

TEST(MisuseTest, AnAbsurdSize) {
  expect_no_harm("^$", [](char*) {
    for (const size_t bytes : {kUnlimited, kUnlimited - kAlignment, size_t{1} << 63, size_t{1} << 48})
      EXPECT_THAT([&] { (void)allocate(bytes, 0); }, ThrowsMessage<Error>(HasSubstr("negative size")));
    for (const size_t bytes : {kGiB, (size_t{1} << 48) - 1}) EXPECT_EQ(allocate(bytes, 0), nullptr);
  });
}

TEST(MisuseTest, NothingIsNoMistake) {
  expect_no_harm("^$", [](char*) {
    EXPECT_EQ(allocate(0, 0), nullptr);
    EXPECT_TRUE(lowtide::free(nullptr));
    record_stream(nullptr, 0, nullptr);
  });
}

TEST(MisuseTest, AScopeThatEndsOnAnotherThread) {
  expect_no_harm("^$", [](char*) {
    std::unique_ptr<Scope> scope;
    std::thread([&] { scope = std::make_unique<Scope>("elsewhere"); }).join();
    const Scope outer("here");
    scope.reset();
    void* block = allocate(2 * kMiB, 0);
    EXPECT_EQ(owners(0).at(0).name, "here");
    lowtide::free(block);
  });
}

}  // namespace
}  // namespace lowtide::testing
