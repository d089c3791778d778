#include <thread>

#include "fixture.h"
#include "sharded_job.h"

namespace lowtide::testing {
namespace {

using StreamsTest = OnSimulator;

const auto kPerThread = reinterpret_cast<StreamHandle>(kPerThreadStream);

void read(Address block, size_t bytes, StreamHandle reader, StreamHandle after = nullptr) {
  lowtide_sim_order(0, reader, after);
  lowtide_sim_touch(0, reader, pointer_to(block), bytes, 0);
}

// A hit never asks the driver whether a recorded block has come free. A miss does.
void miss(Card& card) { card.use(8 * kMiB); }

void take_turns(Card& card, StreamHandle side, int steps) {
  for (int turn = 0; turn < 2 * steps; ++turn) {
    const size_t bytes = (turn % 2 == 0 ? 60 : 40) * kMiB;
    std::vector<Address> blocks;
    for (size_t held = 0; held < 600 * kMiB; held += bytes)
      blocks.push_back(card.use(bytes, turn % 2 == 0 ? side : nullptr));
    for (const Address block : blocks) ASSERT_TRUE(card->free(block));
  }
}

TEST_F(StreamsTest, ABlockReturnsAtOnceToItsOwnStream) {
  Card card;
  const Address block = card.use(64 * kMiB);
  card->free(block);
  EXPECT_EQ(card.use(64 * kMiB, reinterpret_cast<StreamHandle>(kLegacyStream)), block);
  EXPECT_EQ(lowtide_sim_stalls(), 0);
}

TEST_F(StreamsTest, ARecordedBlockWaitsForWorkQueuedUntilTheFree) {
  Card card;
  StreamHandle reader = new_stream();
  const Address block = card.use(kKiB);
  card->record_stream(block, card.gpu(), reader);
  lowtide_sim_finish();
  read(block, kKiB, reader);
  card->free(block);
  miss(card);
  EXPECT_NE(card.use(kKiB), block);
  EXPECT_EQ(card->statistics().all.active_blocks.current(), 3);
  lowtide_sim_finish();
  miss(card);
  EXPECT_EQ(card.use(kKiB), block);
}

TEST_F(StreamsTest, RecordedBlocksComeBackWithoutAMiss) {
  Card card({.lag = 10});
  StreamHandle reader = new_stream();
  for (int batch = 0; batch < 1000; ++batch) {
    const Address block = card.use(kKiB);
    read(block, kKiB, reader);
    card->record_stream(block, card.gpu(), reader);
    card->free(block);
  }
  EXPECT_LE(card->statistics().all.active_blocks.peak(), 10);
  EXPECT_LE(lowtide_sim_events(), 10);
}

TEST_F(StreamsTest, LendingWaitsForReadersThatWereNeverRecorded) {
  Card card;
  StreamHandle reader = new_stream();
  const Address block = card.use(200 * kMiB);
  lowtide_sim_finish();
  read(block, 200 * kMiB, reader);
  card->free(block);
  EXPECT_EQ(card.use(200 * kMiB, new_stream()), block);
  EXPECT_EQ(card->statistics().waits, 1);
}

TEST_F(StreamsTest, ADestroyedStreamsHandleIsNeverUsed) {
  Card card;
  StreamHandle owner = new_stream();
  StreamHandle reader = new_stream();
  const Address block = card.use(200 * kMiB, owner);
  read(block, 200 * kMiB, reader, owner);
  card->record_stream(block, card.gpu(), reader);
  card->free(block);
  lowtide_sim_stream_destroy(owner);
  lowtide_sim_stream_destroy(reader);
  EXPECT_EQ(card.use(200 * kMiB), block);
}

TEST_F(StreamsTest, ThePerThreadHandleIsADifferentStreamOnEachThread) {
  Card card({.options = {.headroom = Quantity{.bytes = 100 * kMiB}}});
  const Address block = card.use(8 * kMiB, kPerThread);
  card->free(block);
  std::thread([&] { EXPECT_NE(card.use(8 * kMiB, kPerThread), block); }).join();

  const Address shared = card.use(kKiB);
  std::thread([&] {
    read(shared, kKiB, kPerThread);
    card->record_stream(shared, card.gpu(), kPerThread);
  }).join();
  card->free(shared);
  miss(card);
  EXPECT_NE(card.use(kKiB), shared);
}

TEST_F(StreamsTest, AStreamOfAnotherDeviceIsAwaitedInItsOwnContext) {
  Card card({.devices = 2});
  driver::Gpu other(1);
  StreamHandle reader = new_stream(1);
  const Address block = card.use(kKiB);
  lowtide_sim_block(reader);
  card->record_stream(block, other, reader);
  card->free(block);
  lowtide_sim_finish();
  miss(card);
  EXPECT_NE(card.use(kKiB), block);
  lowtide_sim_unblock(reader);
  lowtide_sim_finish();
  miss(card);
  EXPECT_EQ(card.use(kKiB), block);
  EXPECT_TRUE(card.closes_cleanly());
}

TEST_F(StreamsTest, WaitsOnceForAPeerAndThenGrows) {
  Card card({.mib = 4096, .tuning = {.deadline = std::chrono::milliseconds(10)}});
  StreamHandle receiver = new_stream();
  blocks_between_holes(card, 4);
  lowtide_sim_block(receiver);
  for (int i = 0; i < 10; ++i) EXPECT_NE(card.use(100 * kMiB), Address::kNull);
  EXPECT_EQ(card->statistics().waits, 1);
  EXPECT_EQ(card->statistics().moves, 0);
  lowtide_sim_unblock(receiver);
  lowtide_sim_finish();
  card.use(100 * kMiB);
  EXPECT_GT(card->statistics().moves, 0);
}

TEST_F(StreamsTest, OtherThreadsAllocateWhileOneWaits) {
  Card card({.mib = 4096, .tuning = {.deadline = std::chrono::minutes(10)}});
  StreamHandle receiver = new_stream();
  blocks_between_holes(card, 4);
  lowtide_sim_block(receiver);
  std::thread waiter([&] { EXPECT_NE(card.use(100 * kMiB), Address::kNull); });
  while (card->statistics().waits == 0) std::this_thread::yield();
  EXPECT_NE(card.use(64 * kMiB), Address::kNull);
  lowtide_sim_unblock(receiver);
  waiter.join();
  card->check_invariants();
}

TEST_F(StreamsTest, OtherThreadsCarryOnWhileOneBlocksForTheCard) {
  static Card* blocked = nullptr;
  static size_t visits = 0;
  for (const Mode mode : {Mode::kMoving, Mode::kFixed}) {
    Card card({.options = {.mode = mode}});
    blocked = &card;
    card.use(kKiB);
    const Address hole = card.use(100 * kMiB);
    card->free(card.use(200 * kMiB));
    card->free(hole);
    lowtide_sim_observe([](const char* call) {
      if (call != std::string_view("cuCtxSynchronize") && call != std::string_view("cuMemFree")) return;
      std::thread([] { EXPECT_TRUE((*blocked)->free(blocked->use(kKiB))); }).join();
      ++visits;
    });
    card->trim();
    EXPECT_EQ(card.reserved(), 2 * kMiB);
    lowtide_sim_observe(nullptr);
  }
  EXPECT_EQ(visits, 4);
}

TEST_F(StreamsTest, ATrimReleasesAHoleThatAnotherThreadFreesBeside) {
  static Card* blocked = nullptr;
  static Address neighbour;
  Card card;
  blocked = &card;
  neighbour = card.use(20 * kMiB);
  card->free(card.use(200 * kMiB));
  lowtide_sim_observe([](const char* call) {
    if (call == std::string_view("cuCtxSynchronize")) (*blocked)->free(neighbour);
  });
  card->trim();
  lowtide_sim_observe(nullptr);
  EXPECT_LE(card.reserved(), 32 * kMiB);
}

TEST_F(StreamsTest, ABlockingCallHoldsCapturesBack) {
  Mutex mutex;
  Captures captures;
  std::atomic<bool> has_asked{false};
  std::atomic<bool> has_begun{false};
  std::jthread capturer;
  const Lock lock(mutex);
  captures.block_in(mutex, [&] {
    capturer = std::jthread([&] {
      const Lock its_own(mutex);
      has_asked = true;
      captures.begin(mutex);
      has_begun = true;
    });
    while (!has_asked) std::this_thread::yield();
    const Lock looking(mutex);  // which the other thread has let go of, to wait or having begun
    EXPECT_FALSE(captures.any_open());
    EXPECT_FALSE(has_begun);
  });
  unlocked(mutex, [&] { capturer.join(); });
  EXPECT_TRUE(has_begun);
}

TEST_F(StreamsTest, ASmallDeferredBlockDoesNotMakeALargeMissWait) {
  Card card;
  StreamHandle reader = new_stream();
  const Address block = card.use(kKiB);
  card.use(kKiB);
  read(block, kKiB, reader);
  card->record_stream(block, card.gpu(), reader);
  card->free(block);
  card.use(100 * kMiB);
  EXPECT_EQ(card->statistics().waits, 0);
}

TEST_F(StreamsTest, AFenceThatHasPassedCostsNoWaitAndNoGrowth) {
  Card card({.mib = 4096});
  for (int epoch = 0; epoch < 100; ++epoch) {
    card->free(card.use(200 * kMiB, new_stream()));
    lowtide_sim_finish();
  }
  EXPECT_EQ(card->statistics().waits, 0);
  EXPECT_EQ(lowtide_sim_peak(0), 208 * kMiB);
}

TEST_F(StreamsTest, OverlappingStreamsStopWaitingWhereThereIsRoom) {
  Card card({.mib = 4096});
  StreamHandle side = new_stream();
  take_turns(card, side, 80);
  const size_t calls = lowtide_sim_calls(nullptr);
  take_turns(card, side, 1000);
  EXPECT_EQ(lowtide_sim_calls(nullptr), calls);
  EXPECT_LE(card.reserved(), 1216 * kMiB);
}

TEST_F(StreamsTest, GrowthForSpeedMayTakeThePageCacheOfUnifiedMemory) {
  Card card({.mib = 2048});
  lowtide_sim_set_platform("unified");
  StreamHandle side = new_stream();
  take_turns(card, side, 100);
  const size_t stalls = lowtide_sim_stalls();
  take_turns(card, side, 100);
  EXPECT_EQ(lowtide_sim_stalls(), stalls);
}

TEST_F(StreamsTest, GrowthForSpeedLeavesSomeOfTheCard) {
  Card card({.mib = 1000});
  take_turns(card, new_stream(), 60);
  EXPECT_LE(lowtide_sim_peak(0), 950 * kMiB);
}

TEST_F(StreamsTest, AMissBesideAnotherStreamsCaptureTakesNoFence) {
  Card card;
  blocks_between_holes(card, 4);
  StreamHandle capturing = new_stream();
  card->mark_capture(true);
  lowtide_sim_begin_capture(0, capturing);
  EXPECT_NE(card.use(100 * kMiB, new_stream()), Address::kNull);
  EXPECT_EQ(lowtide_sim_end_capture(0, capturing), 0);
}

TEST_F(StreamsTest, ACaptureThatEndsBesideAnotherTakesNoFence) {
  Card card;
  const std::array streams{new_stream(), new_stream()};
  const Address block = card.use(kKiB);
  card->record_stream(block, card.gpu(), streams[1]);
  for (const unsigned pool : {1, 2})
    card->begin_pool_scope(
        {0, pool}, [](StreamHandle) { return false; }, streams.at(pool - 1));
  lowtide_sim_begin_capture(0, streams[0]);
  card->free(block);
  card->end_pool_scope({0, 2}, streams[1]);
  EXPECT_EQ(lowtide_sim_end_capture(0, streams[0]), 0);
}

TEST_F(StreamsTest, ADeferredBlockServesTheNextRequestOfItsSizeOnceItsReaderHasFinished) {
  Card card;
  StreamHandle reader = new_stream();
  const Address block = card.use(kKiB);
  lowtide_sim_block(reader);
  card->record_stream(block, card.gpu(), reader);
  card->free(block);
  EXPECT_NE(card.use(kKiB), block);
  lowtide_sim_unblock(reader);
  lowtide_sim_finish();
  EXPECT_EQ(card.use(kKiB), block);
}

TEST_F(StreamsTest, AUseInsideAGraphEndsWithTheCaptureOrWhereTheStreamsJoin) {
  constexpr PoolId kPool{0, 1};
  for (const bool reuses : {false, true}) {
    Card card;
    card->adapt_to({.torch = {.reuses_in_capture = reuses}});
    StreamHandle own = new_stream();
    StreamHandle reader = new_stream();
    card->begin_pool_scope(
        kPool, [](StreamHandle) { return true; }, own);
    lowtide_sim_begin_capture(0, own);
    const Address block = card.use(16 * kMiB, own);
    lowtide_sim_order(0, reader, own);
    lowtide_sim_touch(0, reader, pointer_to(block), 16 * kMiB, 0);
    card->record_stream(block, card.gpu(), reader);
    card->free(block);
    EXPECT_NE(card.use(12 * kMiB, own), block);
    lowtide_sim_order(0, own, reader);
    EXPECT_EQ(card.use(12 * kMiB, own) == block, reuses);
    EXPECT_EQ(lowtide_sim_end_capture(0, own), 0);
    card->end_pool_scope(kPool, own);
    EXPECT_EQ(card->statistics().all.active_bytes.current(), card.live());
    EXPECT_EQ(lowtide_sim_calls("cuCtxRecordEvent"), 0);
  }
}

TEST_F(StreamsTest, AUseFromBeforeACaptureOutlastsIt) {
  constexpr PoolId kPool{0, 1};
  Card card;
  card->adapt_to({.torch = {.reuses_in_capture = true}});
  StreamHandle own = new_stream();
  StreamHandle reader = new_stream();
  card->begin_pool_scope(kPool, [](StreamHandle) { return true; });
  const Address block = card.use(16 * kMiB, own);
  card->end_pool_scope(kPool);
  lowtide_sim_block(reader);
  card->record_stream(block, card.gpu(), reader);

  card->begin_pool_scope(
      kPool, [](StreamHandle) { return true; }, own);
  lowtide_sim_begin_capture(0, own);
  lowtide_sim_order(0, reader, own);
  card->record_stream(block, card.gpu(), reader);
  card->free(block);
  lowtide_sim_order(0, own, reader);
  EXPECT_NE(card.use(16 * kMiB, own), block);
  EXPECT_EQ(lowtide_sim_end_capture(0, own), 0);
  card->end_pool_scope(kPool, own);
  EXPECT_EQ(card->statistics().all.active_bytes.current(), 32 * kMiB);
  lowtide_sim_unblock(reader);
}

TEST_F(StreamsTest, AMissOnACapturingStreamTakesNoFence) {
  Card card;
  blocks_between_holes(card, 4);
  StreamHandle capturing = new_stream();
  lowtide_sim_begin_capture(0, capturing);
  EXPECT_NE(card->allocate({100 * kMiB, capturing}).address, Address::kNull);
  EXPECT_EQ(card->allocate({600 * kMiB, capturing}).address, Address::kNull);
  EXPECT_EQ(lowtide_sim_end_capture(0, capturing), 0);
}

TEST_F(StreamsTest, TwoThreadsThatAddSegmentsKeepToTheLimitTogether) {
  static Card* limited = nullptr;
  Card card({.options = {.limit = Quantity{.bytes = 300 * kMiB}}});
  card->adapt_to({.torch = {.expandable = false, .unlocks_for_segments = true}});
  limited = &card;
  lowtide_sim_observe([](const char* call) {
    if (call != std::string_view("cuMemAlloc")) return;
    lowtide_sim_observe(nullptr);
    std::thread([] { EXPECT_EQ(limited->use(200 * kMiB), Address::kNull); }).join();
  });
  EXPECT_NE(card.use(200 * kMiB), Address::kNull);
  EXPECT_EQ(lowtide_sim_peak(0), 200 * kMiB);
}

TEST_F(StreamsTest, APoolsDeferredBlockDoesNotMakeAnOrdinaryMissWait) {
  Card card;
  StreamHandle reader = new_stream();
  card->use_pool({0, 1});
  card->begin_pool_scope({0, 1}, [](StreamHandle) { return true; });
  const Address block = card.use(200 * kMiB);
  card->end_pool_scope({0, 1});
  card.use(3 * kMiB);
  read(block, 200 * kMiB, reader);
  card->record_stream(block, card.gpu(), reader);
  card->free(block);
  card.use(20 * kMiB);
  card.use(20 * kMiB);
  EXPECT_EQ(card->statistics().waits, 0);
}

TEST_F(StreamsTest, AnotherThreadAllocatesWhileAStepIsPlannedAndFollowed) {
  Card card({.mib = 16 * kKiB, .lag = 100});
  std::atomic<int> steps{0};
  std::jthread other([&](const std::stop_token& stop) {
    StreamHandle stream = new_stream();
    while (!stop.stop_requested()) {
      card->free(card.use(steps % 12 < 10 ? kKiB : 20 * kMiB, stream));
      std::this_thread::yield();
    }
  });
  ShardedJob job(card, 30 * kMiB);
  for (; steps < 36; ++steps) job.step();
  EXPECT_EQ(job.failures(), 0);
  EXPECT_GT(card.decided("plan", "step repeats"), 0);
  card->check_invariants();
}

}  // namespace
}  // namespace lowtide::testing
