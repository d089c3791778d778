#include "fixture.h"

namespace lowtide::testing {
namespace {

using DeviceTest = OnSimulator;

TEST_F(DeviceTest, MakesNoDriverCallUntilUsed) {
  Card card;
  card->trim();
  EXPECT_EQ(card.live(), 0);
  EXPECT_EQ(lowtide_sim_calls(nullptr), 0);
}

TEST_F(DeviceTest, AHitMakesNoDriverCall) {
  Card card;
  for (const size_t bytes : {size_t{1000}, 30 * kMiB}) card->free(card.use(bytes));
  const size_t calls = lowtide_sim_calls(nullptr);
  for (const size_t bytes : {size_t{1}, kMiB, kMiB + 1, 32 * kMiB}) EXPECT_TRUE(card->free(card.use(bytes)));
  EXPECT_EQ(lowtide_sim_calls(nullptr), calls);
}

TEST_F(DeviceTest, ASmallSurvivorHoldsOnlyASmallChunk) {
  Card card;
  const Address large = card.use(100 * kMiB);
  card.use(1);
  card->free(large);
  card->trim();
  EXPECT_EQ(card.live(), 512);
  EXPECT_EQ(lowtide_sim_used(0), 2 * kMiB);
}

TEST_F(DeviceTest, MovesJustTheShortfallFromHoles) {
  Card card;
  const std::vector<Address> kept = blocks_between_holes(card, 4);
  card.use(160 * kMiB);
  EXPECT_EQ(card->statistics().moves, 19);
  EXPECT_EQ(lowtide_sim_peak(0), 520 * kMiB);
  EXPECT_EQ(card->watermark(), 520 * kMiB);
  EXPECT_TRUE(all_intact(kept));
}

TEST_F(DeviceTest, LeavesCrumbsAloneWhileItCanAffordTo) {
  Card card({.mib = 4096});
  card.use(2048 * kMiB);
  std::vector<Address> crumbs;
  for (int i = 0; i < 4; ++i) {
    crumbs.push_back(card.use(16 * kMiB));
    card.use(16 * kMiB);
  }
  for (const Address crumb : crumbs) card->free(crumb);
  card.use(64 * kMiB);
  EXPECT_EQ(card->statistics().moves, 0);
  lowtide_sim_occupy(0, 4096 * kMiB - lowtide_sim_used(0));
  EXPECT_NE(card.use(64 * kMiB), Address::kNull);
  EXPECT_EQ(card->statistics().moves, 8);
}

TEST_F(DeviceTest, SmallAndLargeChunksPayForEachOther) {
  Card card;
  for (const size_t bytes : {kMiB, 100 * kMiB, kMiB}) {
    std::vector<Address> blocks;
    for (size_t held = 0; held < 400 * kMiB; held += bytes) blocks.push_back(card.use(bytes));
    for (const Address block : blocks) card->free(block);
  }
  EXPECT_LE(lowtide_sim_peak(0), 416 * kMiB);
}

TEST_F(DeviceTest, EveryModeUsesAllIdleMemoryBeforeFailing) {
  for (const Mode mode : {Mode::kMoving, Mode::kStationary, Mode::kFixed}) {
    Card card({.mib = 512, .options = {.mode = mode}});
    const std::vector<Address> kept = blocks_between_holes(card, 4);
    EXPECT_NE(card.use(256 * kMiB), Address::kNull);
    EXPECT_EQ(card.use(1), Address::kNull);
    EXPECT_EQ(card->statistics().moves > 0, mode == Mode::kMoving);
    EXPECT_TRUE(all_intact(kept));
    EXPECT_EQ(lowtide_sim_hazards(), 0);
    EXPECT_TRUE(card.closes_cleanly());
  }
}

TEST_F(DeviceTest, AHopelessRequestFailsWithoutDisturbingAnything) {
  Card card;
  blocks_between_holes(card, 4);
  const size_t calls = mapping_calls();
  const size_t watermark = card->watermark();
  for (const size_t bytes : {800 * kMiB, size_t{1} << 50, kUnlimited})
    EXPECT_EQ(card.use(bytes), Address::kNull);
  EXPECT_EQ(mapping_calls(), calls);
  EXPECT_EQ(lowtide_sim_stalls(), 0);
  EXPECT_EQ(card->watermark(), watermark);
  EXPECT_EQ(card->statistics().events.out_of_memory, 3);
}

TEST_F(DeviceTest, TheLowerOfLimitAndFractionHolds) {
  Card card({.options = {.limit = Quantity{.bytes = 512 * kMiB}}});
  EXPECT_EQ(card->largest_available(), 512 * kMiB);
  EXPECT_EQ(card.use(520 * kMiB), Address::kNull);
  card->set_fraction(0.25);
  EXPECT_EQ(card.use(264 * kMiB), Address::kNull);
  EXPECT_NE(card.use(256 * kMiB), Address::kNull);
  EXPECT_EQ(card->largest_available(), 0);
}

TEST_F(DeviceTest, TrimResetsTheWatermarkAndResettingPeaksDoesNot) {
  Card card;
  card->free(card.use(800 * kMiB));
  card->reset_peaks();
  EXPECT_EQ(card->watermark(), 808 * kMiB);
  card->trim();
  EXPECT_EQ(card->watermark(), 8 * kMiB);
}

}  // namespace
}  // namespace lowtide::testing
