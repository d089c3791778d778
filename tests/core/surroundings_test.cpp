// What PyTorch's settings and other libraries change.
#include "fixture.h"

namespace lowtide::testing {
namespace {

using SurroundingsTest = OnSimulator;

bool is_plain(Card& card, Address block) { return card->backing_of(block)->chunk_size == 0; }

Address in_graph_pool(Card& card, PoolId pool, size_t bytes) {
  card->begin_pool_scope(
      pool, [](StreamHandle) { return true; }, StreamHandle{});
  const Address block = card->allocate({bytes}).address;
  card->end_pool_scope(pool);
  return block;
}

TEST_F(SurroundingsTest, MemoryIsOfTheKindThatPyTorchsSettingPromises) {
  struct Case {
    std::optional<bool> expandable;
    bool takes_handles, ordinary_is_plain, graphs_is_plain;
  };
  for (const Case each :
       {Case{{}, false, false, true}, Case{{}, true, true, true}, Case{false, false, true, true},
        Case{true, false, false, false}, Case{true, true, false, false}}) {
    Card card;
    card->adapt_to({.torch = {.expandable = each.expandable}, .takes_handles = each.takes_handles});
    for (const size_t bytes : {kKiB, 3 * kMiB, 100 * kMiB}) {
      EXPECT_EQ(is_plain(card, card.use(bytes)), each.ordinary_is_plain);
      EXPECT_EQ(is_plain(card, in_graph_pool(card, {0, 1}, bytes)), each.graphs_is_plain);
    }
  }
}

TEST_F(SurroundingsTest, APoolStaysPlainAsItGrowsWhereALibraryMayTakeHandles) {
  for (const Surroundings& each :
       {Surroundings{.takes_handles = true}, Surroundings{.takes_pool_handles = true},
        Surroundings{.torch = {.expandable = false}}}) {
    Card card({.mib = 8192});
    card->adapt_to(each);
    for (size_t bytes = 40 * kMiB; bytes < 300 * kMiB; bytes += 20 * kMiB) {
      const Address block = in_graph_pool(card, {0, 1}, bytes);
      EXPECT_TRUE(is_plain(card, block));
      card->free(block);
    }
  }
}

TEST_F(SurroundingsTest, ChangingTheKindDoesNotDoubleTheMemory) {
  Card card({.mib = 4096});
  card->free(card.use(500 * kMiB));
  card->adapt_to({.torch = {.expandable = false}});
  const Address bucket = card.use(500 * kMiB);
  EXPECT_TRUE(is_plain(card, bucket));
  card->free(bucket);
  card->adapt_to({.torch = {.expandable = true}});
  card.use(480 * kMiB);
  EXPECT_LE(lowtide_sim_peak(0), 512 * kMiB);
  EXPECT_TRUE(card.closes_cleanly());
}

TEST_F(SurroundingsTest, APoolOfBothKindsIsCountedAndRestoredWhole) {
  constexpr PoolId kPool{0, 1};
  Card card;
  const Address plain = in_graph_pool(card, kPool, 40 * kMiB);
  card->adapt_to({.torch = {.expandable = true}});
  const Address mapped = in_graph_pool(card, kPool, 20 * kMiB);
  EXPECT_EQ(card->full_statistics().reserved_by_pool.at(kPool).all.current(), card.reserved());
  const Checkpoint checkpoint = card->checkpoint(kPool);
  for (const Address block : {plain, mapped}) card->free(block);
  card->restore(checkpoint, {});
  EXPECT_TRUE(is_plain(card, plain));
  EXPECT_FALSE(is_plain(card, mapped));
  card->check_invariants();
}

TEST_F(SurroundingsTest, WhatIsLeftOfAFullCardServesThoughItIsLessThanAChunk) {
  Card card({.mib = 1030});
  card.use(1023 * kMiB);
  EXPECT_NE(card.use(6 * kMiB), Address::kNull);
}

TEST_F(SurroundingsTest, AnOversizeSegmentIsNeverSplit) {
  Card card;
  card->adapt_to({.torch = {.expandable = false, .oversize = 64 * kMiB}});
  const Address block = card.use(100 * kMiB);
  card->free(block);
  for (const size_t mib : {30, 70}) EXPECT_NE(card.use(mib * kMiB), block) << mib;
  EXPECT_EQ(card.use(90 * kMiB), block);
  EXPECT_EQ(card.live(), 200 * kMiB);
}

TEST_F(SurroundingsTest, APoolThatCapturedKeepsItsOversizeSegments) {
  Card card;
  card->adapt_to({.torch = {.expandable = false, .oversize = 64 * kMiB}});
  card->free(in_graph_pool(card, {0, 1}, 600 * kMiB));
  card->begin_pool_scope({0, 1}, [](StreamHandle) { return true; });
  EXPECT_EQ(card.use(700 * kMiB), Address::kNull);
  EXPECT_EQ(card.reserved(), 600 * kMiB);
}

TEST_F(SurroundingsTest, IdleSegmentsGoPastTheCollectionThreshold) {
  for (const auto& [threshold, reserved] : {std::pair(0.0, 700), std::pair(0.5, 700), std::pair(0.3, 400)}) {
    Card card;
    card->set_fraction(0.9);
    card->adapt_to({.torch = {.expandable = false, .collection_threshold = threshold}});
    card->free(card.use(300 * kMiB));
    card.use(400 * kMiB);
    EXPECT_EQ(card.reserved(), reserved * kMiB) << threshold;
  }
}

TEST_F(SurroundingsTest, BesideCapturesThatCannotBeSeenNothingIsFencedOrUnmapped) {
  Card card({.mib = 4096});
  card->adapt_to({.captures_unseen = true});
  blocks_between_holes(card, 4);
  StreamHandle theirs = new_stream();
  lowtide_sim_begin_capture(0, theirs);
  EXPECT_NE(card.use(200 * kMiB), Address::kNull);
  for (size_t tick = 0; tick < 4 * Watermark::kTicks; ++tick) card->release_unneeded();
  EXPECT_EQ(lowtide_sim_end_capture(0, theirs), 0);
}

void expect_one_broken_capture(const char* platform) {
  Card card({.mib = 4096});
  lowtide_sim_set_platform(platform);
  blocks_between_holes(card, 4);
  StreamHandle theirs = new_stream();
  ::testing::internal::CaptureStderr();
  for (const bool is_first : {true, false}) {
    lowtide_sim_begin_capture(0, theirs);
    EXPECT_NE(card.use(200 * kMiB), Address::kNull);
    EXPECT_EQ(lowtide_sim_end_capture(0, theirs) != 0, is_first);
  }
  EXPECT_NE(::testing::internal::GetCapturedStderr().find("broke a graph capture"), std::string::npos);
}

TEST(UnseenCaptureTest, IsBrokenAtMostOnce) {
  for (const char* platform : {"", "no-fence"}) expect_one_broken_capture(platform);
}

TEST_F(SurroundingsTest, GrowingSizesStayPlainAndSmallBesideALibraryThatTakesHandles) {
  Card card({.mib = 80 * kKiB});
  card->adapt_to({.takes_handles = true});
  for (size_t bytes = 8 * kMiB; bytes < 480 * kMiB; bytes += 8 * kMiB) {
    const Address block = card.use(bytes);
    EXPECT_TRUE(is_plain(card, block));
    card->free(block);
  }
  EXPECT_LE(lowtide_sim_peak(0), 1000 * kMiB);
}

}  // namespace
}  // namespace lowtide::testing
