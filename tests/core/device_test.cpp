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
  for (const size_t bytes : {30 * kMiB, size_t{1000}}) card->free(card.use(bytes));
  const size_t calls = lowtide_sim_calls(nullptr);
  for (const size_t bytes : {size_t{1}, kMiB, kMiB + 1, 31 * kMiB}) EXPECT_TRUE(card->free(card.use(bytes)));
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

TEST_F(DeviceTest, EveryModeUsesAllIdleMemoryBeforeFailing) {
  for (const Mode mode : {Mode::kMoving, Mode::kStationary, Mode::kFixed}) {
    Card card({.mib = 520, .options = {.mode = mode}});
    const std::vector<Address> kept = blocks_between_holes(card, 4);
    EXPECT_NE(card.use((mode == Mode::kFixed    ? 264
                        : mode == Mode::kMoving ? 263
                                                : 239) *
                       kMiB),
              Address::kNull);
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
  const size_t watermark = card->watermark();
  for (const size_t bytes : {800 * kMiB, size_t{1} << 40, size_t{1} << 50, kUnlimited})
    EXPECT_EQ(card.use(bytes), Address::kNull);
  EXPECT_EQ(lowtide_sim_calls("cuMemUnmap"), 1);  // at first use
  EXPECT_EQ(lowtide_sim_peak(0), 520 * kMiB);
  EXPECT_EQ(lowtide_sim_stalls(), 0);
  EXPECT_EQ(card->watermark(), watermark);
  EXPECT_EQ(card->statistics().events.out_of_memory, 4);
}

TEST_F(DeviceTest, ARefusalHasItsReasonAndFigures) {
  Card card;
  blocks_between_holes(card, 4);
  lowtide_sim_occupy(0, 100 * kMiB);
  const Refusal refusal = *card->allocate({700 * kMiB}).refusal;
  EXPECT_EQ(refusal.reason, Reason::kCardFull);
  EXPECT_EQ(refusal.requested, 700 * kMiB);
  EXPECT_EQ(refusal.card.live, 256 * kMiB);
  EXPECT_EQ(refusal.card.idle, 232 * kMiB);
  EXPECT_EQ(refusal.card.stranded(), 32 * kMiB);
  EXPECT_EQ(refusal.card.outside(), 100 * kMiB);
  card->set_fraction(0.5);
  EXPECT_EQ(card->allocate({260 * kMiB}).refusal->reason, Reason::kLimit);
  EXPECT_EQ(card.decided("refuse", "card full"), 1);
  EXPECT_EQ(card.decided("refuse", "limit"), 1);
}

TEST_F(DeviceTest, TheDriverDecidesWhenTheCardIsFull) {
  for (const Mode mode : {Mode::kMoving, Mode::kFixed}) {
    Card card({.options = {.mode = mode}});
    lowtide_sim_occupy_evictably(0, 1024 * kMiB);
    EXPECT_EQ(card->usage().free, 0);
    for (const size_t bytes : {kKiB, 20 * kMiB, 900 * kMiB}) EXPECT_NE(card.use(bytes), Address::kNull);
    EXPECT_EQ(card->statistics().events.retries, 0);
    EXPECT_TRUE(card.closes_cleanly());
  }
}

TEST_F(DeviceTest, AMarginStaysMappedAfterEachLiveBlock) {
  Card card;
  std::vector<Address> kept = blocks_between_holes(card, 4);
  kept.push_back(card.use(160 * kMiB) + 96 * kMiB);
  for (const Address block : kept)
    lowtide_sim_touch(0, nullptr, pointer_to(block + 64 * kMiB), 128 * kKiB, 0);
  EXPECT_GT(card->statistics().moves, 0);
}

TEST_F(DeviceTest, MarginsAreGivenUpOnlyWhereThatAvoidsARefusal) {
  Card card({.mib = 520});
  const std::vector<Address> kept = blocks_between_holes(card, 4);
  EXPECT_EQ(card.use(264 * kMiB), Address::kNull);
  EXPECT_EQ(card.reserved(), (4 * 64 + 4 * 8) * kMiB);
  const Address block = card.use(263 * kMiB);
  EXPECT_TRUE(all_intact(kept));
  card->check_invariants();
  EXPECT_TRUE(card->free(block));
  card->free(kept[1]);
  card.use(100 * kMiB);
  card->check_invariants();
}

TEST_F(DeviceTest, TheLowerOfLimitAndFractionHolds) {
  Card card({.options = {.limit = Quantity{.bytes = 512 * kMiB}}});
  EXPECT_EQ(card.use(520 * kMiB), Address::kNull);
  card->set_fraction(0.25);
  EXPECT_EQ(card.use(264 * kMiB), Address::kNull);
  card.use(100 * kMiB);
  const size_t largest = card->largest_available();
  EXPECT_GT(largest, 150 * kMiB);
  EXPECT_NE(card.use(largest), Address::kNull);
  EXPECT_EQ(card.reserved(), 256 * kMiB);
}

TEST_F(DeviceTest, TrimResetsTheWatermarkAndResettingPeaksDoesNot) {
  Card card;
  card->free(card.use(800 * kMiB));
  card->reset_peaks();
  EXPECT_EQ(card->watermark(), 810 * kMiB);
  card->trim();
  EXPECT_EQ(card->watermark(), 10 * kMiB);
}

}  // namespace
}  // namespace lowtide::testing
