#include "fixture.h"

namespace lowtide::testing {
namespace {

using PoolsTest = OnSimulator;
using Action = TraceEvent::Action;

constexpr PoolId kPool{0, 1};

bool any_stream(StreamHandle /*stream*/) { return true; }

// Notes how much the driver still held at each event.
struct Recorder final : Tracer {
  void on_event(const TraceEvent& event) noexcept override {
    events.emplace_back(event.action, lowtide_sim_used(0));
  }
  std::vector<std::pair<Action, size_t>> events;
};

// Lends addresses with nothing on the card behind them, as an engine that sleeps does.
struct Lender final : SegmentSource {
  Address allocate(size_t /*size*/, StreamHandle /*stream*/) override {
    return lent == Address::kNull ? lent = Address{kGiB} : Address::kNull;
  }
  void free(Address /*segment*/) override { lent = Address::kNull; }
  Address lent = Address::kNull;
};

TEST_F(PoolsTest, OnlyMemoryThatCannotMoveIsAnnouncedAsASegment) {
  Card card;
  Recorder recorder;
  card->set_tracer(&recorder);
  card.use(7 * kMiB);
  card->use_pool(kPool);
  card->begin_pool_scope(kPool, any_stream);
  card->free(card.use(30 * kMiB));
  card->end_pool_scope(kPool);
  card->release_pool(kPool);
  card->release_pool(kPool);
  card->trim(kPool);
  card->set_tracer(nullptr);
  std::erase_if(recorder.events, [](const auto& event) { return event.first <= Action::kPooled; });
  const decltype(recorder.events) expected = {
      {Action::kMap, 8 * kMiB}, {Action::kSegmentAllocate, 38 * kMiB}, {Action::kSegmentFree, 38 * kMiB}};
  EXPECT_EQ(recorder.events, expected);
  EXPECT_EQ(lowtide_sim_used(0), 8 * kMiB);
}

TEST_F(PoolsTest, AReleasedPoolWaitsForItsLastReplay) {
  Card card({.mib = 512});
  card->begin_pool_scope(kPool, any_stream, StreamHandle{});
  const Address scratch = card->allocate({400 * kMiB}).address;
  card->free(scratch);
  card->end_pool_scope(kPool);
  card->trim();
  EXPECT_EQ(card.use(200 * kMiB), Address::kNull);
  lowtide_sim_touch(0, new_stream(), pointer_to(scratch), 400 * kMiB, 1);
  card->release_pool(kPool);
  EXPECT_NE(card.use(200 * kMiB), Address::kNull);
}

TEST_F(PoolsTest, ABorrowedSegmentGoesBackThoughAnotherPoolsReleaseFails) {
  Card card;
  const auto lender = std::make_shared<Lender>();
  for (const PoolId& pool : {kPool, PoolId{0, 2}}) {
    card->use_pool(pool, pool == kPool ? lender : nullptr);
    card->begin_pool_scope(pool, any_stream);
    card->free(card->allocate({30 * kMiB}).address);
    card->end_pool_scope(pool);
    card->release_pool(pool);
    card->release_pool(pool);
  }
  lowtide_sim_fail("cuMemFree", 0, 1, kUnknownError);
  card->trim();
  EXPECT_EQ(lender->lent, Address::kNull);
  EXPECT_EQ(lowtide_sim_used(0), 30 * kMiB);
  card->trim();
  EXPECT_EQ(lowtide_sim_used(0), 0);
}

TEST_F(PoolsTest, MemoryThatIsNotOnTheCardDoesNotCountAgainstIt) {
  Card card;
  card->use_pool(kPool, std::make_shared<Lender>());
  card->begin_pool_scope(kPool, any_stream);
  EXPECT_NE(card->allocate({4 * kGiB}).address, Address::kNull);
  EXPECT_EQ(card->allocate({kKiB}).refusal->reason, Reason::kSubAllocator);
  card->end_pool_scope(kPool);
  EXPECT_NE(card.use(1000 * kMiB), Address::kNull);
}

TEST_F(PoolsTest, TheFreeBlocksOfAStreamThatCapturedStayPutWhileTheGraphLives) {
  for (const bool joins_later : {false, true}) {
    Card card({.options = {.headroom = Quantity{}}});
    StreamHandle side = new_stream();
    const Address workspace = card.use(64 * kMiB, side);
    card.use(8 * kMiB, side);
    card->begin_pool_scope(kPool, any_stream, joins_later ? new_stream() : side);
    if (joins_later) card->free(card->allocate({kKiB, side}).address);
    card->end_pool_scope(kPool);
    card->free(workspace);
    lowtide_sim_finish();
    for (const size_t bytes : {32 * kMiB, 100 * kMiB}) EXPECT_GT(card.use(bytes), workspace + 64 * kMiB);
    for (size_t tick = 0; tick < 4 * Watermark::kTicks; ++tick)
      card->release_unneeded(), lowtide_sim_finish();
    EXPECT_EQ(card.use(64 * kMiB, side), workspace);
    card->free(workspace);
    card->free(card.use(200 * kMiB));
    card.use(210 * kMiB, new_stream());                               // so that a fence passes
    lowtide_sim_touch(0, side, pointer_to(workspace), 64 * kMiB, 1);  // the last replay
    card->release_pool(kPool);
    EXPECT_EQ(card.use(64 * kMiB), workspace);
    EXPECT_EQ(lowtide_sim_hazards(), 0);
  }
}

TEST_F(PoolsTest, AStreamThatCapturedBorrowsOnlyWhatItNeeds) {
  Card card({.mib = 4096});
  StreamHandle side = new_stream();
  card->begin_pool_scope(kPool, any_stream, side);
  card->end_pool_scope(kPool);
  card->free(card.use(1000 * kMiB));
  card->free(card.use(30 * kMiB, side));
  card.use(900 * kMiB);
  EXPECT_EQ(lowtide_sim_peak(0), 1008 * kMiB);
}

TEST_F(PoolsTest, MisuseIsAnError) {
  Card card;
  EXPECT_THROW(card->release_pool(kPool), Error);
  EXPECT_THROW(card->use_pool({}), Error);
  card->begin_pool_scope(kPool, any_stream);
  EXPECT_THROW(card->begin_pool_scope(kPool, any_stream), Error);
  card->end_pool_scope(kPool);
  EXPECT_THROW(card->end_pool_scope(kPool), Error);
  EXPECT_EQ(card->pool_uses(kPool), 1);
}

TEST_F(PoolsTest, ALayoutIsRebuiltAtItsOldAddresses) {
  Card earlier;
  earlier.use(20 * kMiB);
  const Address block = earlier.use(10 * kMiB);
  const SegmentView saved = earlier->segments().front();
  ASSERT_TRUE(earlier.closes_cleanly());

  Card card;
  card->restore_region({}, Scale::kLarge, saved.region, {saved.span}, nullptr);
  EXPECT_THROW(card->restore_region({}, Scale::kLarge, saved.region, {saved.span}, nullptr), Error);
  EXPECT_EQ(card->allocate_at(block, {10 * kMiB}).address, block);
  EXPECT_THROW(card->allocate_at(block + kMiB, {10 * kMiB}).address, Error);
  EXPECT_EQ(card->allocate_at(block + 100 * kMiB, {10 * kMiB}).address, block + 100 * kMiB);
  card->check_invariants();
  EXPECT_TRUE(card.closes_cleanly());
}

TEST_F(PoolsTest, ReleaseAfterKeepsWhatIsNeededAndReturnsTheRest) {
  Card card;
  const auto tick = [&](size_t needed) {
    if (needed > 0) card->free(card.use(needed));
    card->release_unneeded();
    lowtide_sim_finish();
  };
  tick(800 * kMiB);
  for (int ticks = 0; ticks < 3; ++ticks) tick(100 * kMiB);
  EXPECT_EQ(card.reserved(), 808 * kMiB);
  for (int ticks = 0; ticks < 8; ++ticks) tick(100 * kMiB);
  EXPECT_LE(card.reserved(), 112 * kMiB);
  const size_t calls = mapping_calls();
  for (int ticks = 0; ticks < 8; ++ticks) tick(100 * kMiB);
  EXPECT_EQ(mapping_calls(), calls);
  for (int ticks = 0; ticks < 7; ++ticks) tick(0);
  EXPECT_EQ(card.reserved(), 0);
  EXPECT_EQ(lowtide_sim_stalls(), 0);
}

TEST_F(PoolsTest, GrowingSizesHoldLittleMoreThanTheLargest) {
  for (const bool is_graphs : {false, true}) {
    Card card({.mib = 8192});
    if (!is_graphs) card->use_pool(kPool);
    for (size_t bytes = 8 * kMiB; bytes < 480 * kMiB; bytes += 8 * kMiB) {
      card->begin_pool_scope(kPool, any_stream, is_graphs ? std::optional(StreamHandle{}) : std::nullopt);
      ASSERT_TRUE(card->free(card->allocate({bytes}).address));
      card->end_pool_scope(kPool);
    }
    EXPECT_LE(card.reserved(), 540 * kMiB);
  }
}

TEST_F(PoolsTest, AMemPoolGivesUpTheSegmentsThatItOutgrewBeforeOutOfMemory) {
  Card card;
  card->use_pool(kPool);
  card->begin_pool_scope(kPool, any_stream);
  for (const size_t mib : {400, 500, 1000}) EXPECT_TRUE(card->free(card.use(mib * kMiB))) << mib;
}

// Forty blocks of one size, then forty a tenth larger.
size_t peak_after_two_sizes(bool is_mem_pool) {
  Card card({.mib = 16 * kKiB});
  if (is_mem_pool) card->use_pool(kPool);
  for (const size_t mib : {100, 110}) {
    card->begin_pool_scope(kPool, any_stream, is_mem_pool ? std::nullopt : std::optional(StreamHandle{}));
    std::vector<Address> blocks(40);
    for (Address& block : blocks) block = card->allocate({mib * kMiB}).address;
    for (const Address block : blocks) card->free(block);
    card->end_pool_scope(kPool);
  }
  return lowtide_sim_peak(0) / kMiB;
}

TEST_F(PoolsTest, ALargePoolIsNotHeldTwiceWhenSizesGrowOnce) {
  EXPECT_LE(peak_after_two_sizes(/*is_mem_pool=*/true), 4420);
  EXPECT_LE(peak_after_two_sizes(/*is_mem_pool=*/false), 4920);
}

TEST_F(PoolsTest, AMemPoolThatAGraphUsesKeepsWhatItHasOutgrown) {
  Card card;
  card->use_pool(kPool);
  card->begin_pool_scope(kPool, any_stream, new_stream());
  card->free(card->allocate({400 * kMiB}).address);
  card->end_pool_scope(kPool);
  card->begin_pool_scope(kPool, any_stream);
  EXPECT_EQ(card.use(700 * kMiB), Address::kNull);
  EXPECT_EQ(card.reserved(), 400 * kMiB);
}

}  // namespace
}  // namespace lowtide::testing
