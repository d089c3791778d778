#include <thread>

#include "fixture.h"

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
  Card card({.options = {.headroom = Quantity{.share = 1}}});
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
  Card card({.mib = 4096, .tuning = {.wait_deadline_seconds = 0.01}});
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
  Card card({.mib = 4096, .tuning = {.wait_deadline_seconds = 600}});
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

TEST_F(StreamsTest, OverlappingStreamsStopWaitingWhereThereIsRoom) {
  Card card({.mib = 4096});
  StreamHandle side = new_stream();
  take_turns(card, side, 40);
  const size_t calls = lowtide_sim_calls(nullptr);
  take_turns(card, side, 1000);
  EXPECT_EQ(lowtide_sim_calls(nullptr), calls);
  EXPECT_LE(card.reserved(), 1216 * kMiB);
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

TEST_F(StreamsTest, AMissOnACapturingStreamTakesNoFence) {
  Card card;
  blocks_between_holes(card, 4);
  StreamHandle capturing = new_stream();
  lowtide_sim_begin_capture(0, capturing);
  EXPECT_NE(card->allocate({100 * kMiB, capturing}), Address::kNull);
  EXPECT_EQ(card->allocate({600 * kMiB, capturing}), Address::kNull);
  EXPECT_EQ(lowtide_sim_end_capture(0, capturing), 0);
}

}  // namespace
}  // namespace lowtide::testing
