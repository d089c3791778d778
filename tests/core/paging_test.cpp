// The pager, under a made-up program. Each of its kernels checks the values that it reads.
#include <barrier>
#include <thread>

#include "fixture.h"
#include "paged_job.h"

namespace lowtide::testing {
namespace {

class PagingTest : public OnSimulator {
 protected:
  using TensorRef = MadeUpProgram::TensorRef;
  using Tensors = std::vector<TensorRef>;
  using Phase = Operator::Phase;
  static constexpr size_t kCard = 512 * kMiB;
  static constexpr size_t kSize = 32 * kMiB;
  static constexpr size_t kTwice = 2 * kCard / kSize;

  explicit PagingTest(bool has_write_hook = true, const Options& options = {.spill = 4 * kGiB})
      : card({.mib = kCard / kMiB, .options = options, .tuning = {.asks_the_host = false}}),
        program(card, has_write_hook) {
    program.make(kKiB);
    program.begin_pass(1);
  }

  void TearDown() override {
    OnSimulator::TearDown();
    card->check_invariants();
    card->trim();
    EXPECT_EQ(card.reserved() + lowtide_sim_host_used(), 0);
    EXPECT_TRUE(card.closes_cleanly());
  }

  TensorRef activation(StreamHandle stream = nullptr) {
    return program.run({.result = kSize, .phase = Phase::kRecorded, .stream = stream});
  }
  Tensors activations(size_t count, StreamHandle stream = nullptr) {
    Tensors made(count);
    for (TensorRef& each : made) each = activation(stream);
    return made;
  }
  // Backward will need it later than any activation that is made afterwards.
  TensorRef used_weight(size_t bytes = kSize) {
    TensorRef weight = program.make_weight(bytes);
    program.run({.reads = {weight}, .phase = Phase::kRecorded});
    return weight;
  }
  // Adds activations until it is so.
  void press_until(Tensors& others, const std::function<bool()>& is_so) {
    while (!is_so() && others.size() < 2 * kTwice) others.push_back(activation()), read(others.back());
    ASSERT_TRUE(is_so());
  }
  Tensors park(const TensorRef& tensor) {
    Tensors others;
    press_until(others, [&] { return tensor->is_on_host(); });
    return others;
  }
  // Leaves it on the card, with a copy in host memory.
  void park_and_fetch(const TensorRef& tensor) {
    park(tensor);
    read(tensor);
    ASSERT_FALSE(tensor->is_on_host());
  }
  void read(const TensorRef& tensor) { program.run({.reads = {tensor}, .stream = tensor->stream}); }
  // Enough operators for the pager to look ahead.
  void idle() {
    for (int count = 0; count < 64; ++count) program.run({});
  }

  static size_t copies() { return lowtide_sim_calls("cuMemcpyAsync"); }
  static size_t count_on_host(const Tensors& tensors) {
    return std::ranges::count_if(tensors, [](const TensorRef& each) { return each->is_on_host(); });
  }
  static bool are_whole(const Tensors& tensors) {
    return std::ranges::all_of(tensors, [](const TensorRef& each) { return each->is_whole(); });
  }
  size_t on_host() const { return card->statistics().spilled_bytes.current(); }

  Card card;
  MadeUpProgram program;
};

// Before PyTorch 2.13 there is no write hook.
class PagingHookTest : public PagingTest, public ::testing::WithParamInterface<bool> {
 protected:
  PagingHookTest() : PagingTest(GetParam()) {}
};
INSTANTIATE_TEST_SUITE_P(Hook, PagingHookTest, ::testing::Bool());

TEST_P(PagingHookTest, TheOldestActivationsAreParkedAndComeBackWhole) {
  Tensors saved = activations(kTwice);
  const size_t parked = count_on_host(saved);
  EXPECT_GE(parked, kTwice / 2);
  EXPECT_LE(parked, kTwice / 2 + 3);
  EXPECT_EQ(count_on_host({saved.begin(), saved.begin() + kTwice / 2}), kTwice / 2);
  EXPECT_EQ(program.pager().summary().on_host[static_cast<size_t>(Role::kActivation)], parked * kSize);
  for (; !saved.empty(); saved.pop_back()) {
    program.begin_node(static_cast<int64_t>(saved.size()) - 1);
    program.run({.reads = {saved.back()}, .phase = Phase::kBackward});
    EXPECT_FALSE(saved.back()->is_on_host());
  }
}

TEST_P(PagingHookTest, AJobOfTwiceTheCardTrainsWithItsWeightsAtTheirOwnAddresses) {
  PagedJob job(program, 6, 24 * kMiB, /*is_trained=*/true);
  std::map<TensorRef, Address> homes;
  for (const TensorRef& each : job.kept()) homes[each] = each->address();
  for (int step = 0; step < 4; ++step) ASSERT_TRUE(job.step(104 * kMiB));
  size_t moves = 0;
  for (const auto& [tensor, home] : homes) {
    read(tensor);
    EXPECT_EQ(tensor->address(), home);
    moves += tensor->cell->moves;
  }
  EXPECT_GT(moves, homes.size());
  EXPECT_EQ(program.pager().summary().on_host[0], 0) << "the last resort";
}

TEST_P(PagingHookTest, EverythingGoesHomeOnceThereIsRoom) {
  PagedJob job(program, 6, 24 * kMiB, /*is_trained=*/false);
  const TensorRef unused = program.make_weight(kSize);
  for (int step = 0; step < 8; ++step) ASSERT_TRUE(job.step(140 * kMiB));
  ASSERT_TRUE(unused->is_on_host());
  for (int step = 0; step < 80; ++step) ASSERT_TRUE(job.step(2 * kMiB));
  EXPECT_EQ(on_host(), 0);
  EXPECT_TRUE(unused->is_whole());
  EXPECT_FALSE(program.is_watched());
  for (size_t tick = 0; tick <= Watermark::kTicks + 1; ++tick)
    card->release_spilled_if_idle(), lowtide_sim_finish();
  EXPECT_EQ(lowtide_sim_host_used(), 0);
}

TEST_P(PagingHookTest, AWriteInPlaceCancelsTheCopy) {
  const TensorRef tensor = activation();
  park_and_fetch(tensor);
  program.run({.writes = {tensor}});
  park(tensor);
  EXPECT_TRUE(tensor->is_whole());
}

TEST_F(PagingTest, AWriteThroughItsAddressCancelsTheCopy) {
  const TensorRef weight = used_weight();
  park_and_fetch(weight);
  program.write(*weight, program.take_address(*weight), nullptr);
  park(weight);
  EXPECT_TRUE(weight->is_whole());
}

TEST_F(PagingTest, AWriteThatTheOperatorDidNotDeclareCancelsTheCopy) {
  const TensorRef tensor = activation();
  park_and_fetch(tensor);
  Pager::Holds holds;
  program.pager().begin_operator({}, std::array{Operand{tensor.get(), tensor->address()}}, holds);
  program.write(*tensor, program.take_address(*tensor, &holds), nullptr);
  program.pager().end_holds(holds);
  park(tensor);
  EXPECT_TRUE(tensor->is_whole());
}

TEST_F(PagingTest, AnOptimizersStepCancelsTheCopiesOfTrainedWeights) {
  const TensorRef weight = used_weight();
  program.claim(weight, Role::kWeight, /*is_trained=*/true);
  park_and_fetch(weight);
  program.pager().on_step();
  program.write(*weight, weight->address(), nullptr);  // an address that it kept
  park(weight);
  EXPECT_TRUE(weight->is_whole());
}

TEST_F(PagingTest, AFrozenWeightIsCopiedOutOnlyOnce) {
  Tensors weights;
  for (size_t count = 0; count < kTwice; ++count)
    weights.push_back(program.make_weight(kSize)), read(weights.back());
  for (int pass = 0; pass < 4; ++pass) {
    program.begin_pass(1, /*has_gradients=*/false);
    for (const TensorRef& each : weights) read(each);
  }
  size_t fetches = 0;
  for (const TensorRef& each : weights) fetches += each->cell->moves / 2;
  EXPECT_GT(fetches, kTwice);
  EXPECT_LE(copies(), fetches + kTwice + 3);  // A few are on their way back.
}

TEST_F(PagingTest, AParkedWeightGivesItsMemoryButNotItsAddresses) {
  const TensorRef weight = used_weight(8 * kSize);
  const Span home{weight->address(), weight->bytes};
  Tensors others = park(weight);
  others.clear();
  for (size_t count = 0; count < kTwice / 2 - 3; ++count) {
    others.push_back(program.make(kSize));
    EXPECT_EQ(common(home, {others.back()->address(), kSize}).size, 0);
  }
  EXPECT_EQ(count_on_host(others), 0);
  others.clear();
  read(weight);
  EXPECT_EQ(weight->address(), home.begin);
}

TEST_F(PagingTest, AnAddressThatWasTakenStaysGoodUntilTheLaunchAndIsReturnedTo) {
  const TensorRef tensor = activation();
  Tensors others = park(tensor);
  const Address address = program.take_address(*tensor);
  EXPECT_FALSE(tensor->is_on_host());
  for (int count = 0; count < 8; ++count) others.push_back(activation());
  program.write(*tensor, address, nullptr);
  press_until(others, [&] { return tensor->is_on_host(); });
  read(tensor);
  EXPECT_EQ(tensor->address(), address);
}

TEST_F(PagingTest, WhatIsInUseOrKeptElsewhereNeverMoves) {
  StreamHandle side = new_stream();
  const Tensors fixed = activations(9);
  Pager::Holds of_node;
  program.begin_node(-1, &of_node);  // fixed[0] has the number after its own
  const MadeUpProgram::Running running(program, {.reads = {fixed[1]}});
  fixed[2]->cell->is_held_by_autograd_alone = false;
  program.pager().expose(fixed[3]->address(), nullptr);
  program.pager().keep_in_place(fixed[4]->address());
  card->record_stream(fixed[5]->address(), card.gpu(), side);
  lowtide_sim_order(0, side, nullptr);
  program.run({.reads = {fixed[6]}, .stream = side});
  lowtide_sim_order(0, nullptr, side);
  program.pager().before_free(fixed[7]->where());
  const TensorRef small = program.run({.result = kMiB, .phase = Phase::kRecorded});
  const TensorRef of_no_role = program.run({.result = kSize});

  const Tensors others = activations(kTwice);
  for (size_t index = 0; index < 8; ++index) EXPECT_EQ(fixed[index]->cell->moves, 0) << index;
  EXPECT_EQ(small->cell->moves + of_no_role->cell->moves, 0);
  EXPECT_TRUE(fixed[8]->is_on_host());
  EXPECT_GE(program.pager().summary().left_alone, 6 * kSize);
  program.pager().end_holds(of_node);
}

TEST_F(PagingTest, AnOpaqueNodeFindsWhatItSavedOnTheCard) {
  const TensorRef saved = activation();
  const Tensors others = park(saved);
  Pager::Holds holds;
  program.begin_node(0, &holds);
  EXPECT_FALSE(saved->is_on_host());
  MadeUpProgram::read(*saved, saved->address(), nullptr);
  program.pager().end_holds(holds);
}

TEST_F(PagingTest, ASecondStreamWaitsForTheFetchOfWhatItReads) {
  StreamHandle side = new_stream();
  const TensorRef tensor = activation();
  const Tensors others = park(tensor);
  lowtide_sim_order(0, side, nullptr);
  program.run({.reads = {tensor}, .stream = side});
  lowtide_sim_order(0, nullptr, side);
  EXPECT_FALSE(tensor->is_on_host());
}

TEST_F(PagingTest, ASecondStreamWaitsForTheKernelsOfTheTensorThatHadItsBlock) {
  StreamHandle side = new_stream();
  const TensorRef tensor = activation();
  park_and_fetch(tensor);  // It has a copy, so it can leave at once.
  lowtide_sim_finish();
  read(tensor);
  const Span left{tensor->address(), kSize};
  std::vector<Address> blocks;
  while (!tensor->is_on_host()) blocks.push_back(card->allocate({kSize}).address);
  ASSERT_NE(common(left, {blocks.back(), kSize}).size, 0);
  program.pager().on_address_taken({nullptr, blocks.back()}, side, nullptr);
  lowtide_sim_touch(0, side, pointer_to(blocks.back()), kSize, 1);
  EXPECT_EQ(lowtide_sim_hazards(), 0);
  for (const Address each : blocks) card->free(each);
}

TEST_F(PagingTest, NoFetchOverwritesAFreedBlockThatASecondStreamStillReads) {
  StreamHandle side = new_stream();
  const TensorRef tensor = activation();
  const Tensors others = park(tensor);
  TensorRef scratch = program.run({.result = kSize});
  lowtide_sim_order(0, side, nullptr);
  program.run({.reads = {scratch}, .stream = side});
  scratch.reset();
  read(tensor);
  EXPECT_FALSE(tensor->is_on_host());
  EXPECT_EQ(lowtide_sim_hazards(), 0);
}

TEST_F(PagingTest, NoFetchOverwritesAFreedBlockThatAReplayStillReads) {
  constexpr PoolId kPool{0, 1};
  StreamHandle side = new_stream();
  TensorRef input = program.make(kSize);
  card->begin_pool_scope(
      kPool, [](StreamHandle) { return true; }, side);
  card->end_pool_scope(kPool);
  const TensorRef tensor = activation();
  const Tensors others = park(tensor);
  lowtide_sim_order(0, side, nullptr);
  MadeUpProgram::read(*input, input->address(), side);
  input.reset();
  read(tensor);
  EXPECT_FALSE(tensor->is_on_host());
  EXPECT_EQ(lowtide_sim_hazards(), 0);
  card->release_pool(kPool);
}

TEST_F(PagingTest, AStreamThatIsHeldUpDoesNotHoldUpAnothersCopies) {
  const std::array streams{new_stream(), new_stream()};
  const Tensors ends{program.make(kSize), program.make(kSize), program.make(kSize), program.make(kSize)};
  lowtide_sim_finish();
  const driver::ContextScope scope(card.gpu());
  Captures captures;
  const Fences fences(card.gpu(), captures, std::chrono::seconds(1));
  Bus bus(card.gpu(), fences);
  lowtide_sim_block(streams[0]);
  for (const size_t each : {0, 1}) {
    const Span from{ends[each]->address(), kSize};
    const Span to{ends[2 + each]->address(), kSize};
    bus.join(bus.copy(Bus::Direction::kToHost, to.begin, from, streams[each]), {from, to}, streams[each]);
  }
  lowtide_sim_finish();
  EXPECT_FALSE(bus.have_moves_ended({ends[0]->address(), kSize}));
  EXPECT_TRUE(bus.have_moves_ended({ends[1]->address(), kSize}));
  lowtide_sim_unblock(streams[0]);
}

// While one stream has all the work, a fence is an event on that stream alone.
TEST_F(PagingTest, FencesCoverTheMovesOfAnIdleStreamsTensors) {
  Tensors busy = activations(kTwice);
  busy.clear();
  const Tensors idle_ones = activations(8, new_stream());
  for (const TensorRef& each : idle_ones) each->cell->is_held_by_autograd_alone = false;
  busy = activations(kTwice / 2);
  for (const TensorRef& each : idle_ones) each->cell->is_held_by_autograd_alone = true;
  press_until(busy, [&] { return count_on_host(idle_ones) == idle_ones.size(); });
  EXPECT_TRUE(are_whole(idle_ones));
}

TEST_F(PagingTest, FencesCoverAKernelThatAnotherThreadLaunchesLate) {
  Tensors busy = activations(kTwice);
  TensorRef tensor;
  std::optional<MadeUpProgram::Running> late;
  std::jthread([&] {
    tensor = program.run({.result = 4 * kSize, .stream = new_stream()});
    late.emplace(program, MadeUpProgram::Call{.writes = {tensor}, .stream = tensor->stream});
  }).join();
  for (int count = 0; count < 4; ++count) busy.push_back(activation()), lowtide_sim_finish();
  const size_t over_the_context = lowtide_sim_calls("cuCtxRecordEvent");
  busy.push_back(activation());
  EXPECT_GT(lowtide_sim_calls("cuCtxRecordEvent"), over_the_context);
  late->finish();
  late.reset(), tensor.reset();
  EXPECT_TRUE(are_whole(activations(8)));
}

TEST_F(PagingTest, ACaptureFindsWeightsOnTheCardAndKeepsThemThere) {
  constexpr PoolId kPool{0, 1};
  StreamHandle capturing = new_stream();
  const TensorRef weight = used_weight();
  park(weight);
  card->begin_pool_scope(
      kPool, [](StreamHandle) { return true; }, capturing);
  card->end_pool_scope(kPool);
  const size_t moves = weight->cell->moves;
  const Tensors others = activations(kTwice);
  EXPECT_FALSE(weight->is_on_host());
  EXPECT_EQ(weight->cell->moves, moves);
  card->release_pool(kPool);
}

TEST_F(PagingTest, AReserveIsLeftForKernelsToLoad) {
  PagedJob job(program, 6, 24 * kMiB, /*is_trained=*/true);
  for (int step = 0; step < 3; ++step) ASSERT_TRUE(job.step(100 * kMiB));
  EXPECT_LE(lowtide_sim_peak(0), kCard - Tuning::kernel_reserve(kCard));
  EXPECT_GT(lowtide_sim_peak(0), kCard - 3 * Tuning::kernel_reserve(kCard));
}

TEST_F(PagingTest, WhatTheLastResortPutInHostMemoryComesToTheCard) {
  Tensors ballast{program.make(kCard - kSize)};
  const TensorRef tensor = activation();
  ASSERT_TRUE(tensor->is_on_host());
  ballast.clear();
  idle(), idle();
  read(tensor);
  EXPECT_FALSE(tensor->is_on_host());
}

TEST_F(PagingTest, TensorsMayBeFreedAtAnyPointOfAMove) {
  for (const bool are_weights : {false, true}) {
    for (size_t steps_back = 0; steps_back < kTwice; steps_back += 3) {
      program.begin_pass(1);
      const int64_t first = program.next_node();
      Tensors saved;
      for (size_t count = 0; count < kTwice; ++count) {
        saved.push_back(are_weights ? used_weight() : activation());
      }
      for (; saved.size() > kTwice - steps_back; saved.pop_back()) {
        program.begin_node(first + static_cast<int64_t>(saved.size()) - 1);
        program.run({.reads = {saved.back()}, .phase = Phase::kBackward});
      }
      saved.clear();  // Some have a copy on its way out, or on its way back.
      EXPECT_FALSE(program.make(kCard - kSize)->is_on_host());
    }
  }
}

TEST_F(PagingTest, ATensorMayBeFreedWhileThePagerHasReleasedTheLock) {
  TensorRef tensor = activation();
  program.interrupt_with([&] { tensor.reset(); });
  Tensors others;
  press_until(others, [&] { return tensor == nullptr; });
  EXPECT_TRUE(are_whole(others));
}

TEST_F(PagingTest, NoCopyBeginsOfATensorWhoseAddressAnotherThreadHasJustTaken) {
  Tensors others = activations(kTwice);
  others.clear();
  const TensorRef tensor = activation();
  Address address = Address::kNull;
  program.interrupt_with([&] { address = program.take_address(*tensor); });
  press_until(others, [&] { return address != Address::kNull; });
  activations(kTwice);  // This thread's operators do not show that the other has launched its kernel.
  ASSERT_EQ(tensor->cell->moves, 0);
  program.write(*tensor, address, nullptr);
  for (int quiet = 0; quiet <= 1 << 14; ++quiet) program.run({});
  press_until(others, [&] { return tensor->is_on_host(); });
  EXPECT_TRUE(tensor->is_whole());
}

TEST_F(PagingTest, NoFetchBeginsOfATensorThatAnotherThreadIsAboutToWrite) {
  const TensorRef tensor = program.run({.result = 4 * kSize, .phase = Phase::kRecorded});
  const Tensors others = activations(kTwice);
  std::optional<MadeUpProgram::Running> writer;
  program.interrupt_with([&] { writer.emplace(program, MadeUpProgram::Call{.writes = {tensor}}); });
  // The fetch has to make room first.
  Pager::Holds holds;
  program.pager().begin_operator({.is_nested = true}, std::array{Operand{tensor.get(), tensor->address()}},
                                 holds);
  program.pager().end_holds(holds);
  ASSERT_TRUE(writer);
  writer->finish();
  writer.reset();
  read(tensor);
}

TEST_F(PagingTest, AnOperandMayMoveWhileItsOperatorWaitsForTheLock) {
  const TensorRef tensor = activation();
  const std::array operands{Operand{tensor.get(), tensor->where()}};
  Tensors others = park(tensor);
  Pager::Holds holds;
  program.pager().begin_operator({}, operands, holds);
  others = activations(kTwice);
  EXPECT_FALSE(tensor->is_on_host());
  program.pager().end_holds(holds);
}

TEST_F(PagingTest, NoMoveChangesATensorsIdentityOrGivesItToAnother) {
  Tensors tensors = activations(kTwice);
  tensors.push_back(used_weight());
  const auto identities = [&] {
    std::vector<Address> found;
    for (const TensorRef& each : tensors) found.push_back(program.pager().identity_of(each->where()));
    return found;
  };
  const std::vector<Address> before = identities();
  EXPECT_EQ(std::set(before.begin(), before.end()).size(), tensors.size());
  for (const TensorRef& each : tensors) read(each);
  EXPECT_EQ(identities(), before);
}

TEST_F(PagingTest, AnOperatorThatIsCountedLateMayWriteToAnyTensor) {
  const TensorRef weight = used_weight();
  park_and_fetch(weight);
  ++program.pager().unseen_operators;
  program.pager().on_unseen_operator();
  program.write(*weight, weight->address(), nullptr);
  --program.pager().unseen_operators;
  const Tensors others = park(weight);
  EXPECT_TRUE(weight->is_whole());
}

TEST_F(PagingTest, NothingIsParkedOnceAnotherThreadHasEndedTheWatch) {
  const TensorRef weight = program.make_weight(12 * kSize);
  for (int pass = 0; pass < 3; ++pass) program.begin_pass(1), program.run({});
  ASSERT_FALSE(program.is_watched());
  program.make(8 * kSize);  // The shortage begins a watch.
  program.run({});
  ASSERT_TRUE(program.is_watched());
  program.interrupt_with([&] {
    for (int pass = 0; pass < 100; ++pass) program.begin_pass(1);
    EXPECT_FALSE(program.is_watched());
  });
  program.make(8 * kSize);
  EXPECT_FALSE(program.awaits_interruption());
  EXPECT_EQ(weight->cell->moves, 0);
}

TEST_P(PagingHookTest, ThreadsPageOutEachOthersTensors) {
  const std::array<StreamHandle, 3> streams{nullptr, nullptr, new_stream()};
  std::barrier all_made(streams.size());
  const auto work = [&](StreamHandle stream) {
    const TensorRef weight = program.run({.result = kSize, .stream = stream});
    program.claim(weight, Role::kWeight);
    for (int round = 0; round < 6; ++round) {
      program.run({.writes = {weight}, .phase = Phase::kRecorded, .stream = stream});
      Tensors saved = activations(kTwice / streams.size(), stream);
      all_made.arrive_and_wait();
      for (; !saved.empty(); saved.pop_back()) {
        program.run({.reads = {saved.back()}, .writes = {saved.front()}, .stream = stream});
        read(saved.front());
      }
      read(weight);
      if (round % 2 == 0) card->trim();
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(streams.size());
  for (StreamHandle stream : streams) threads.emplace_back(work, stream);
  threads.clear();
  EXPECT_GT(copies(), kTwice);
}

class PagingWithinLimitsTest : public PagingTest {
 protected:
  static constexpr size_t kHost = 5 * kSize;
  PagingWithinLimitsTest() : PagingTest(true, {.limit = Quantity{.share = 0.5}, .spill = kHost}) {}
};

TEST_F(PagingWithinLimitsTest, ARequestIsRefusedOnlyWhenCardAndHostAreBothFull) {
  Tensors saved;
  while (TensorRef next = activation()) saved.push_back(std::move(next));
  EXPECT_GE(saved.size(), (kCard / 2 + kHost) / kSize - 1);
  EXPECT_LE(lowtide_sim_host_peak(), kHost);
  EXPECT_LE(lowtide_sim_peak(0), kCard / 2);
  for (const TensorRef& each : saved) read(each);
}

TEST_F(PagingTest, NothingIsLostWhenTheHostRefusesToPin) {
  lowtide_sim_fail("cuMemHostAlloc", 2, SIZE_MAX, kOutOfMemory);
  Tensors saved;
  while (TensorRef next = activation()) saved.push_back(std::move(next));
  EXPECT_GE(count_on_host(saved), 2);
  EXPECT_TRUE(are_whole(saved));
}

TEST_F(PagingTest, APassThatFitsMakesNoCopyAndSoonNoDriverCall) {
  PagedJob job(program, 6, 12 * kMiB, /*is_trained=*/true);
  for (int step = 0; step < 4; ++step) ASSERT_TRUE(job.step(12 * kMiB));
  const size_t calls = lowtide_sim_calls(nullptr);
  for (int step = 0; step < 4; ++step) ASSERT_TRUE(job.step(12 * kMiB));
  EXPECT_EQ(lowtide_sim_calls(nullptr), calls);
  EXPECT_FALSE(program.is_watched());
  EXPECT_EQ(copies() + lowtide_sim_host_peak() + lowtide_sim_calls("cuStreamCreate"), 0);
}

}  // namespace
}  // namespace lowtide::testing
