#include <cuda_runtime_api.h>

#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "fixture.h"
#include "simulator/prices.h"

namespace {

namespace price = lowtide::sim::price;

constexpr double kRounding = 1e-9;
constexpr double kAges = 1e6;  // seconds of work that no test outlasts at the wall clock's pace

// The bus carries a page in a second.
class SimClock : public Simulator {
 protected:
  void SetUp() override {
    reset();
    lowtide_sim_start_clock(kPage);
  }

  void reset() { Simulator::SetUp(); }
  static void work(CUstream stream, double seconds) { lowtide_sim_work(0, stream, 0, seconds); }
  static CUdeviceptr pinned(size_t size = kPage) {
    void* pointer = nullptr;
    EXPECT_OK(cuMemHostAlloc(&pointer, size, 0));
    return reinterpret_cast<CUdeviceptr>(pointer);
  }
  // What the host has spent since this was last asked.
  double spent() {
    double before = std::exchange(host_, lowtide_sim_host_seconds());
    return host_ - before;
  }
  double backlog() const { return lowtide_sim_seconds(0) - host_; }

 private:
  double host_ = 0;
};

TEST_F(SimClock, AResetStopsIt) {
  lowtide_sim_keep_pace(1);
  lowtide_sim_work(0, nullptr, 1, 2);
  reset();
  map();
  lowtide_sim_work(0, nullptr, 1, kAges);
  EXPECT_EQ(lowtide_sim_seconds(0), 0);
  EXPECT_EQ(cuStreamQuery(nullptr), CUDA_ERROR_NOT_READY);
  let_lag_pass();
  EXPECT_OK(cuStreamQuery(nullptr));
  EXPECT_EQ(lowtide_sim_host_seconds(), 0);
}

TEST_F(SimClock, AStreamTakesTurnsAndStreamsRunSideBySide) {
  CUstream a = new_stream(), b = new_stream();
  lowtide_sim_work(0, a, 1, 4);
  lowtide_sim_work(0, a, 1, 4);
  lowtide_sim_work(0, b, 1, 5);
  lowtide_sim_work(1, nullptr, 0, 20);
  EXPECT_EQ(lowtide_sim_host_seconds(), 3);
  EXPECT_EQ(lowtide_sim_seconds(0), 9);
  EXPECT_EQ(lowtide_sim_seconds(1), 23);
  lowtide_sim_finish();
  EXPECT_EQ(lowtide_sim_host_seconds(), 23);
}

TEST_F(SimClock, AnEventOrdersOnlyTheWorkBeforeIt) {
  CUstream a = new_stream(), b = new_stream(), c = new_stream();
  work(a, 2);
  EXPECT_OK(cuStreamWaitEvent(b, event_on(a), 0));
  work(a, 10);
  lowtide_sim_order(0, c, b);
  work(c, 3);
  EXPECT_OK(cuStreamSynchronize(c));
  EXPECT_EQ(lowtide_sim_host_seconds(), 5);
  EXPECT_EQ(cuStreamQuery(a), CUDA_ERROR_NOT_READY);
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_EQ(lowtide_sim_host_seconds(), 12);
  EXPECT_EQ(lowtide_sim_stalls(), 2);
}

TEST_F(SimClock, WorkEndsWhenTheHostHasPassedIt) {
  CUstream other = new_stream();
  work(nullptr, 2);
  lowtide_sim_work(0, other, 1.5, 0);
  EXPECT_EQ(cuStreamQuery(nullptr), CUDA_ERROR_NOT_READY);
  lowtide_sim_work(0, other, 1, 0);
  EXPECT_OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(lowtide_sim_host_seconds(), 2.5);
  EXPECT_EQ(lowtide_sim_stalls(), 0);
}

TEST_F(SimClock, AFullQueueHoldsTheHostBack) {
  for (size_t i = 0; i < kLag; ++i) work(nullptr, 1);
  EXPECT_EQ(lowtide_sim_host_seconds(), 0);
  for (size_t i = 0; i < 7; ++i) work(nullptr, 1);
  EXPECT_EQ(lowtide_sim_host_seconds(), 7);
  EXPECT_EQ(lowtide_sim_seconds(0), kLag + 7);
}

TEST_F(SimClock, EachDirectionOfTheBusCarriesOneCopyAtATime) {
  CUdeviceptr card = allocate(3 * kPage), memory = pinned(3 * kPage);
  spent();
  EXPECT_OK(cuMemcpyAsync(card, memory, kPage, new_stream()));
  EXPECT_OK(cuMemcpyAsync(memory + kPage, card + kPage, kPage, new_stream()));
  EXPECT_NEAR(backlog(), 1 + 2 * price::kQueueCopy, kRounding);
  EXPECT_OK(cuMemcpyAsync(card + 2 * kPage, memory + 2 * kPage, kPage, new_stream()));
  EXPECT_NEAR(backlog(), 2 + price::kQueueCopy, kRounding);
  EXPECT_NEAR(spent(), 3 * price::kQueueCopy, kRounding);
}

TEST_F(SimClock, ACopyWithinTheCardLeavesTheBusAlone) {
  CUdeviceptr card = allocate(2 * kPage);
  EXPECT_OK(cuMemcpyAsync(card, card + kPage, kPage, nullptr));
  EXPECT_EQ(lowtide_sim_seconds(0), lowtide_sim_host_seconds());
}

TEST_F(SimClock, PageableMemoryIsSlowerAndALargeCopyHoldsTheHost) {
  CUdeviceptr card = allocate();
  std::vector<char> memory(kPage);
  spent();
  EXPECT_EQ(cudaMemcpyAsync(host(card), memory.data(), kPage / 4, cudaMemcpyHostToDevice), cudaSuccess);
  EXPECT_NEAR(spent(), price::kQueueCopy, kRounding);
  EXPECT_EQ(cudaMemcpyAsync(host(card), memory.data(), kPage, cudaMemcpyHostToDevice), cudaSuccess);
  EXPECT_NEAR(spent(), 0.5 + 2, kRounding);
}

TEST_F(SimClock, ACallOverARangeIsChargedForEachHandle) {
  CUdeviceptr address = reserve(2 * kPage);
  CUmemGenericAllocationHandle first = create(), second = create();
  EXPECT_NEAR(spent(), 2 * price::kCreate, kRounding);
  EXPECT_OK(cuMemMap(address, kPage, 0, first, 0));
  EXPECT_OK(cuMemMap(address + kPage, kPage, 0, second, 0));
  EXPECT_NEAR(spent(), 2 * price::kMap, kRounding);
  EXPECT_OK(grant(address, 0, 2 * kPage));
  EXPECT_NEAR(spent(), 2 * price::kSetAccess, kRounding);
  EXPECT_OK(cuMemUnmap(address, 2 * kPage));
  EXPECT_NEAR(spent(), 2 * price::kUnmap, kRounding);
  EXPECT_OK(cuMemRelease(first));
  EXPECT_NEAR(spent(), price::kRelease, kRounding);
  EXPECT_NE(cuMemRelease(first), CUDA_SUCCESS);
  EXPECT_EQ(spent(), 0);
}

TEST_F(SimClock, PlainMemoryHasItsPricesAndFreeingWaits) {
  pinned();
  EXPECT_NEAR(spent(), kPage * price::kPinByte, kRounding);
  CUdeviceptr block = allocate(4 * kPage);
  EXPECT_NEAR(spent(), price::kAllocate, kRounding);
  work(new_stream(), 3);
  EXPECT_OK(cuMemFree(block));
  EXPECT_NEAR(spent(), 3 + price::kFree, kRounding);
}

TEST_F(SimClock, EventsMeasureModelledTime) {
  CUevent start = nullptr, end = nullptr;
  EXPECT_OK(cuEventCreate(&start, 0));
  EXPECT_OK(cuEventCreate(&end, 0));
  work(nullptr, 1);
  EXPECT_OK(cuEventRecord(start, nullptr));
  lowtide_sim_work(0, nullptr, 1.5, 0.25);  // the card idles for half a second
  EXPECT_OK(cuEventRecord(end, nullptr));
  float ms = 0;
  EXPECT_EQ(cuEventElapsedTime(&ms, start, end), CUDA_ERROR_NOT_READY);
  EXPECT_OK(cuEventSynchronize(end));
  EXPECT_OK(cuEventElapsedTime(&ms, start, end));
  EXPECT_EQ(ms, 750);
}

TEST_F(SimClock, CapturedWorkTakesTheCardAtEachReplayAndTheHostOnce) {
  CUstream stream = new_stream();
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  lowtide_sim_begin_capture(0, stream);
  lowtide_sim_work(0, stream, 1, 2);
  EXPECT_OK(cuStreamEndCapture(stream, &graph));
  EXPECT_EQ(lowtide_sim_seconds(0), 1);
  EXPECT_OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  EXPECT_OK(cuGraphLaunch(executable, stream));
  EXPECT_OK(cuGraphLaunch(executable, stream));
  EXPECT_EQ(lowtide_sim_host_seconds(), 1);
  EXPECT_EQ(lowtide_sim_seconds(0), 5);
}

TEST_F(SimClock, HazardsLastAsLongAsTheWork) {
  Mapped early = map(), late = map();
  CUstream stream = new_stream();
  writes(stream, early.address);
  reads(new_stream(), early.address);
  expect_hazard("races");
  work(stream, 3);
  writes(stream, late.address);
  lowtide_sim_work(0, new_stream(), 1, 0);
  EXPECT_OK(cuMemUnmap(early.address, kPage));
  EXPECT_OK(cuMemUnmap(late.address, kPage));
  expect_hazard("from under work in flight");
}

TEST_F(SimClock, BlockedWorkOutlastsAnyTime) {
  CUstream receiver = new_stream();
  lowtide_sim_block(receiver);
  lowtide_sim_work(0, nullptr, kAges, 0);
  EXPECT_EQ(cuStreamQuery(receiver), CUDA_ERROR_NOT_READY);
  lowtide_sim_unblock(receiver);
  EXPECT_OK(cuStreamQuery(receiver));
}

TEST_F(SimClock, SpinningSkipsAheadUnlessItKeepsPace) {
  work(nullptr, kAges);
  lowtide_sim_keep_pace(1);
  for (int i = 0; i < 1000; ++i) ASSERT_EQ(cuStreamQuery(nullptr), CUDA_ERROR_NOT_READY);
  lowtide_sim_keep_pace(0);
  while (cuStreamQuery(nullptr) == CUDA_ERROR_NOT_READY) {
  }
  EXPECT_EQ(lowtide_sim_host_seconds(), kAges);
  EXPECT_EQ(lowtide_sim_stalls(), 1);
}

TEST_F(SimClock, AtAPaceWorkEndsWhileTheHostSleepsOrPolls) {
  work(nullptr, 3);
  CUevent first = event_on(nullptr);
  work(nullptr, 10);
  lowtide_sim_keep_pace(1000);
  std::this_thread::sleep_for(std::chrono::milliseconds(4));
  EXPECT_OK(cuEventQuery(first));
  while (cuStreamQuery(nullptr) == CUDA_ERROR_NOT_READY) {
  }
  EXPECT_GE(lowtide_sim_host_seconds(), 13);
  EXPECT_EQ(lowtide_sim_stalls(), 0);
}

TEST_F(SimClock, AtAPaceSynchronisingStillSkipsAhead) {
  lowtide_sim_keep_pace(1);
  work(nullptr, kAges);
  EXPECT_OK(cuCtxSynchronize());
  EXPECT_GE(lowtide_sim_host_seconds(), kAges);
  EXPECT_EQ(lowtide_sim_stalls(), 1);
}

TEST_F(SimClock, MisuseEndsTheTest) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(lowtide_sim_start_clock(0), "above zero");
  EXPECT_DEATH(work(nullptr, -1), "zero or more");
  reset();
  EXPECT_DEATH(lowtide_sim_keep_pace(1), "start the clock first");
}

}  // namespace
