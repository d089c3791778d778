// Programs that empty the cache on every step, and the long chunks that they get.
#include <gmock/gmock.h>

#include "driver/error.h"
#include "fixture.h"
#include "model/receiver.h"

namespace lowtide::testing {
namespace {

using TrimHabitTest = OnSimulator;

const CardSetup kRoomy{.mib = 81'920};
constexpr size_t kStep = 160 * kMiB;
constexpr size_t kUsualChunks = kStep / Tuning{}.large_chunk;

// Returns the number of chunks that the step created.
size_t step(Card& card) {
  const size_t before = lowtide_sim_calls("cuMemCreate");
  EXPECT_TRUE(card->free(card.use(kStep)));
  card->trim();
  return lowtide_sim_calls("cuMemCreate") - before;
}

void form_habit(Card& card) {
  for (size_t trims = 0; trims < Tuning{}.trims_in_habit; ++trims) EXPECT_GT(step(card), 1);
}

void pause(Card& card) {
  for (size_t i = 0; i <= Tuning{}.spans_between_trims * Tuning{}.span; ++i) card->free(card->allocate({1}));
}

TEST_F(TrimHabitTest, ARequestIsOneChunkAndATrimStillGivesItBack) {
  Card card(kRoomy);
  form_habit(card);
  card->trim();  // A second one in a row changes nothing.
  EXPECT_EQ(step(card), 1);
  EXPECT_EQ(lowtide_sim_used(0), 0);
  EXPECT_EQ(lowtide_sim_peak(0), kStep);
  EXPECT_EQ(card->watermark(), kStep);
}

TEST_F(TrimHabitTest, ItEndsWhenTrimsBecomeRare) {
  Card card(kRoomy);
  form_habit(card);
  pause(card);
  EXPECT_LT(card->watermark(), kStep);
  EXPECT_EQ(step(card), kUsualChunks);
  EXPECT_EQ(step(card), kUsualChunks);
}

TEST_F(TrimHabitTest, AModelThatIsLoadedALayerAtATimeHasNone) {
  Card card(kRoomy);
  for (int layer = 0; layer < 40; ++layer) {
    const Address scratch = card.use(kStep);
    card->free(scratch);
    card.use(16 * kMiB);
    card->trim();
    EXPECT_EQ(card.reserved(), card.live());
  }
}

TEST_F(TrimHabitTest, ItEndsWithTheModelThatHadIt) {
  Card card(kRoomy);
  const Address model = card.use(kGiB);
  form_habit(card);
  card->free(model);
  card->trim();
  EXPECT_EQ(step(card), kUsualChunks);
}

TEST_F(TrimHabitTest, SearchesForAlgorithmsAreNone) {
  Card card(kRoomy);
  for (int search = 0; search < 40; ++search) {
    card->largest_available();
    EXPECT_GE(step(card), kUsualChunks);
  }
}

TEST_F(TrimHabitTest, ASpikeTakesTheRoomForAWhileOnly) {
  Card card(kRoomy);
  form_habit(card);
  card->free(card.use(78 * kGiB));
  card->trim();
  EXPECT_EQ(step(card), kUsualChunks);
  for (int steps = 0; steps < 5; ++steps) step(card);
  EXPECT_EQ(step(card), 1);
}

TEST_F(TrimHabitTest, ATightCardOrAGivenHeadroomGetsNoLongChunks) {
  const Tuning any_length{.longest_chunk_share = 1};
  for (const CardSetup& setup :
       {CardSetup{.mib = 480, .tuning = any_length},
        CardSetup{.options = {.headroom = Quantity{}}, .tuning = any_length},
        CardSetup{.options = {.limit = Quantity{.bytes = 400 * kMiB}}, .tuning = any_length}}) {
    Card card(setup);
    form_habit(card);
    EXPECT_EQ(step(card), kUsualChunks);
  }
}

TEST_F(TrimHabitTest, ASurvivorHoldsItsChunkWhichIsASmallPartOfTheCard) {
  Card card(kRoomy);
  form_habit(card);
  card->free(card.use(8 * kGiB));
  const Address survivor = card.use(4 * kMiB);
  stamp(survivor, 4 * kMiB, 1);
  card->trim();
  EXPECT_EQ(card.reserved(), 392 * kMiB);
  EXPECT_TRUE(intact(survivor, 4 * kMiB, 1));
  card->free(survivor);
  card->trim();
  EXPECT_EQ(lowtide_sim_used(0), 0);
}

TEST_F(TrimHabitTest, ItEndsWhenSurvivorsHoldMuchAndIsSlowToReturn) {
  Card card({.mib = kRoomy.mib, .tuning = {.tolerated_pinned_share = 0.001}});
  card.use(kGiB);  // Beside this, a survivor of 2 MiB is no growth.
  form_habit(card);
  card->free(card.use(kStep));
  const Address survivor = card.use(2 * kMiB);
  card->trim();
  card->free(survivor);
  card->trim();
  for (size_t trims = 0; trims < Tuning{}.back_off * Tuning{}.trims_in_habit; ++trims)
    ASSERT_EQ(step(card), kUsualChunks);
  EXPECT_EQ(step(card), 1);
}

TEST_F(TrimHabitTest, AFullCardServesARequestFromWhatIdleLongChunksHeld) {
  Card card(kRoomy);
  form_habit(card);
  const std::array blocks{card.use(96 * kMiB), card.use(16 * kMiB), card.use(96 * kMiB)};
  card->free(blocks[1]);
  card->trim();
  card->free(blocks[0]);
  card->free(blocks[2]);
  lowtide_sim_occupy(0, kRoomy.mib * kMiB - lowtide_sim_used(0));
  // The best site is the first chunk, the vacancy and a part of the other, which cannot give up its rest.
  EXPECT_NE(card.use(128 * kMiB), Address::kNull);
}

TEST_F(TrimHabitTest, ItEndsWhenMemoryRunsOut) {
  Card card(kRoomy);
  form_habit(card);
  lowtide_sim_occupy(0, kRoomy.mib * kMiB);
  EXPECT_EQ(card.use(kStep), Address::kNull);
  lowtide_sim_occupy(0, 0);
  EXPECT_EQ(step(card), kUsualChunks);
}

TEST_F(TrimHabitTest, EachDriverCallOfAnExchangeOfLongChunksFailsOnce) {
  for (const int code : {kUnknownError, kOutOfMemory}) {
    for (size_t position = 0, has_failed = 1; has_failed != 0; ++position) {
      Card card(kRoomy);
      form_habit(card);
      const std::vector<Address> kept = blocks_between_holes(card, 3);
      lowtide_sim_fail(nullptr, position, 1, code);
      succeeds([&] { card->free(card.use(kStep)); });
      has_failed = lowtide_sim_faults_fired();
      if (has_failed == 0) {
        EXPECT_EQ(card.reserved(), 192 * kMiB + kStep);  // The holes paid for it.
      }
      lowtide_sim_clear_faults();
      card->check_invariants();
      EXPECT_TRUE(all_intact(kept));
      card->trim();
      EXPECT_EQ(lowtide_sim_used(0), card.live());
      ASSERT_TRUE(card.closes_cleanly() && lowtide_sim_hazards() == 0) << "driver call " << position;
    }
  }
}

TEST_F(TrimHabitTest, ABlockOverChunksOfBothKindsCanBeShared) {
  Card card(kRoomy);
  form_habit(card);
  card->free(card.use(kStep));  // longer than a batch
  pause(card);
  const Address block = card.use(kStep + 24 * kMiB);
  stamp(block, kStep + 24 * kMiB, 7);
  EXPECT_EQ(lowtide_sim_mappings(), 1 + 3 + 1);  // The last is the pause's small chunk.
  EXPECT_TRUE(
      arrives_intact(card.gpu(), sharing::share(*card, *card->backing_of(block)), kStep + 24 * kMiB, 7));
}

TEST_F(TrimHabitTest, AReceiverNoticesThatALongChunkHasReplacedOneThatItHolds) {
  Card card(kRoomy);
  const auto ticket_of = [&](Address block) {
    return std::get<sharing::Ticket>(sharing::decode(sharing::share(*card, *card->backing_of(block)).handle));
  };
  const std::array blocks{card.use(8 * kMiB), card.use(8 * kMiB)};
  const sharing::Ticket stale = ticket_of(blocks[1]);
  const driver::ContextScope scope(card.gpu());
  sharing::Mirror mirror(stale);
  mirror.acquire(stale);
  for (const Address block : blocks) card->free(block);
  form_habit(card);
  const sharing::Ticket fresh = ticket_of(card.use(16 * kMiB));
  EXPECT_THAT([&] { mirror.acquire(fresh); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("the sender has freed")));
  mirror.release(stale.memory);
  EXPECT_TRUE(mirror.is_empty());
}

}  // namespace
}  // namespace lowtide::testing
