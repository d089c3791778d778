#include <lowtide/lowtide.h>

#include "fixture.h"

namespace lowtide::testing {
namespace {

TEST(PublicApiTest, UsesOnlyTheDeviceThatIsNamed) {
  in_own_process("^$", [] {
    void* block = allocate(100 * kMiB, 1);
    record_stream(block, 1, new_stream(1));
    EXPECT_EQ(statistics(1).live_bytes, 100 * kMiB);
    EXPECT_EQ(statistics(0).reserved_bytes, 0);
    EXPECT_TRUE(lowtide::free(block));
    trim();
    EXPECT_EQ(lowtide_sim_used(1), 0);
    EXPECT_EQ(statistics(1).peak_reserved_bytes, 104 * kMiB);
    EXPECT_EQ(lowtide_sim_has_context(0), 0);
  });
}

TEST(PublicApiTest, ScopesOwnBlocksAndStepsAgeThem) {
  in_own_process("^$", [] {
    for (int iteration = 0; iteration < 10; ++iteration) {
      const Scope scope("cache");
      EXPECT_NE(allocate(kMiB, 0), nullptr);
      step();
    }
    EXPECT_NE(allocate(1, 0), nullptr);
    const std::vector<Owner> found = owners(0);
    ASSERT_EQ(found.size(), 2);
    EXPECT_EQ(std::tie(found[0].name, found[0].phase, found[1].name), std::tuple("cache", "other", "(none)"));
    EXPECT_EQ(std::tuple(found[0].bytes, found[0].blocks, found[0].overage),
              std::tuple(10 * kMiB, 10, 4 * kMiB));
  });
}

TEST(PublicApiTest, OptionsAreSetOnce) {
  in_own_process("^$", [] {
    EXPECT_THROW(configure("limit:lots"), Error);
    configure("limit:64MiB");
    configure("LIMIT = 64 m");
    EXPECT_THROW(configure("limit:1GiB"), Error);
    EXPECT_EQ(allocate(65 * kMiB, 0), nullptr);
  });
}

TEST(PublicApiTest, SaysOnceThatVirtualMemoryWasRefused) {
  in_own_process("^lowtide: CUDA virtual memory was refused: [^\n]*cuMemCreate[^\n]*\n$", [] {
    lowtide_sim_fail("cuMemCreate", 0, SIZE_MAX, kNotSupported);
    for (const int device : {0, 1, 0}) EXPECT_NE(allocate(30 * kMiB, device), nullptr);
  });
}

}  // namespace
}  // namespace lowtide::testing
