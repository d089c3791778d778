#include "fixture.h"

namespace lowtide::testing {
namespace {

using FaultTest = OnSimulator;

TEST_F(FaultTest, FallsBackToFixedSegmentsWhereVirtualMemoryIsRefused) {
  for (const char* refused : {"cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"}) {
    Card card;
    lowtide_sim_fail(refused, 0, SIZE_MAX, kNotSupported);
    EXPECT_NE(card.use(100 * kMiB), Address::kNull) << refused;
    EXPECT_EQ(lowtide_sim_allocations(), 1) << refused;
    EXPECT_TRUE(card.closes_cleanly()) << refused;
  }
}

TEST_F(FaultTest, RetriesWithPlainerChunksAndFewerAddresses) {
  Card card;
  lowtide_sim_fail("cuMemSetAccess", 0, 1, kInvalidValue);
  lowtide_sim_fail("cuMemAddressReserve", 2, 4, kOutOfMemory);
  for (int i = 0; i < 4; ++i) EXPECT_NE(card.use(200 * kMiB), Address::kNull);
  EXPECT_EQ(lowtide_sim_allocations(), 0);
  EXPECT_EQ(lowtide_sim_faults_fired(), 5);
}

TEST_F(FaultTest, AFullCardAtFirstUseIsNotARefusal) {
  Card card;
  lowtide_sim_occupy(0, 1024 * kMiB);
  EXPECT_EQ(card.use(kMiB), Address::kNull);
  lowtide_sim_occupy(0, 0);
  EXPECT_NE(card.use(kMiB), Address::kNull);
  EXPECT_EQ(lowtide_sim_allocations(), 0);
}

TEST_F(FaultTest, AnErrorNamesTheCallAndTheCode) {
  Card card;
  card.use(7 * kMiB);
  lowtide_sim_fail("cuMemMap", 3, 1, kUnknownError);
  try {
    card.use(64 * kMiB);
    ADD_FAILURE() << "no error";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("cuMemMap returned CUDA_ERROR_UNKNOWN, 999"), std::string::npos);
  }
  EXPECT_EQ(lowtide_sim_used(0), 8 * kMiB);
  EXPECT_EQ(card.reserved(), 8 * kMiB);
}

TEST_F(FaultTest, RunningOutWhileMappingIsOutOfMemoryAndNoError) {
  for (const char* call : {"cuMemCreate", "cuMemMap", "cuMemSetAccess"}) {
    Card card;
    card.use(7 * kMiB);
    lowtide_sim_fail(call, 0, SIZE_MAX, kOutOfMemory);
    lowtide_sim_fail("cuMemAlloc", 0, SIZE_MAX, kOutOfMemory);
    EXPECT_EQ(card.use(64 * kMiB), Address::kNull) << call;
    EXPECT_EQ(lowtide_sim_used(0), 8 * kMiB) << call;
  }
}

TEST_F(FaultTest, ARefusedChunkIsMadeUpForWithoutBlocking) {
  Card card({.options = {.headroom = Quantity{.share = 1}}});
  blocks_between_holes(card, 4);
  lowtide_sim_fail("cuMemCreate", 0, SIZE_MAX, kOutOfMemory);
  EXPECT_NE(card.use(100 * kMiB), Address::kNull);
  EXPECT_EQ(lowtide_sim_calls("cuCtxSynchronize"), 0);
}

TEST_F(FaultTest, WhileFencesFailHolesAreReclaimedOnlyAsTheLastStep) {
  Card card({.mib = 656});
  lowtide_sim_fail("cuCtxRecordEvent", 0, SIZE_MAX, kUnknownError);
  const std::vector<Address> kept = blocks_between_holes(card, 4);
  const uint64_t ignored = ignored_errors;
  EXPECT_NE(card.use(128 * kMiB), Address::kNull);
  EXPECT_EQ(card.decided("grow", "no fence"), 1);
  EXPECT_EQ(ignored_errors, ignored + 1);
  EXPECT_NE(card.use(128 * kMiB), Address::kNull);
  EXPECT_EQ(card->statistics().events.retries, 1);
  EXPECT_TRUE(all_intact(kept));
}

TEST_F(FaultTest, APeerThatCouldNotBeGrantedAccessIsNoReader) {
  Card card({.devices = 2});
  lowtide_sim_set_peers(1);
  card.use(7 * kMiB);
  lowtide_sim_fail("cuMemSetAccess", 0, 1, kUnknownError);
  EXPECT_THROW(card->open_to(1), Error);
  const size_t grants = lowtide_sim_calls("cuMemSetAccess");
  const Address block = card.use(8 * kMiB);
  EXPECT_EQ(lowtide_sim_calls("cuMemSetAccess"), grants + 1);
  card->open_to(1);
  lowtide_sim_finish();
  lowtide_sim_touch(1, nullptr, pointer_to(block), 8 * kMiB, 0);
  lowtide_sim_finish();
}

TEST_F(FaultTest, ASegmentThatCouldNotBeFreedIsFreedBeforeARefusal) {
  constexpr PoolId kPool{0, 1};
  Card card;
  card->use_pool(kPool);
  card->begin_pool_scope(kPool, [](StreamHandle) { return true; });
  card->free(card.use(600 * kMiB));
  card->end_pool_scope(kPool);
  for (int use = 0; use < 2; ++use) card->release_pool(kPool);
  lowtide_sim_fail("cuMemFree", 0, 1, kUnknownError);
  card->trim();
  EXPECT_EQ(lowtide_sim_used(0), 600 * kMiB);
  EXPECT_NE(card.use(800 * kMiB), Address::kNull);
}

TEST_F(FaultTest, AFailedRollbackIsFinishedLater) {
  Card card;
  card.use(15 * kMiB);
  lowtide_sim_fail("cuMemSetAccess", 0, 1, kUnknownError);
  lowtide_sim_fail("cuMemUnmap", 0, 2, kUnknownError);
  EXPECT_THROW(card.use(64 * kMiB), Error);
  EXPECT_NE(card.use(64 * kMiB), Address::kNull);
  EXPECT_EQ(lowtide_sim_used(0), 80 * kMiB);
}

TEST_F(FaultTest, ABlockWhoseEventCannotBeRecordedWaitsForTheDevice) {
  Card card;
  StreamHandle reader = new_stream();
  const Address block = card.use(kKiB);
  card->record_stream(block, card.gpu(), reader);
  lowtide_sim_fail("cuEventCreate", 0, 1, kUnknownError);
  EXPECT_TRUE(card->free(block));
  const Address other = card.use(kKiB);
  EXPECT_NE(other, block);
  card->free(other);
  card->trim();
  EXPECT_EQ(lowtide_sim_used(0), 0);
}

TEST_F(FaultTest, AfterAStickyErrorFreesStillSucceed) {
  Card card;
  const Address block = card.use(7 * kMiB);
  card->record_stream(block, card.gpu(), new_stream());
  lowtide_sim_poison(kIllegalAddress);
  EXPECT_THROW(card.use(64 * kMiB), Error);
  EXPECT_TRUE(card->free(block));
  EXPECT_THROW(card->trim(), Error);
  card->check_invariants();
  lowtide_sim_clear_faults();
}

TEST_F(FaultTest, ADriverThatRefusesFencesIsNamedOnce) {
  Card card({.mib = 4096});
  lowtide_sim_fail("cuCtxRecordEvent", 0, SIZE_MAX, kUnknownError);
  blocks_between_holes(card, 4);
  ::testing::internal::CaptureStderr();
  for (int request = 0; request < 10; ++request) card.use(128 * kMiB);
  const std::string said = ::testing::internal::GetCapturedStderr();
  EXPECT_NE(said.find("cuCtxRecordEvent returned CUDA_ERROR_UNKNOWN"), std::string::npos);
  EXPECT_EQ(std::ranges::count(said, '\n'), 1);
}

}  // namespace
}  // namespace lowtide::testing
