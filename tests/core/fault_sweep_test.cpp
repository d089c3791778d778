// One scenario, with something going wrong at each point of it in turn.
#include <cuda.h>
#include <gmock/gmock.h>

#include <functional>
#include <map>

#include "driver/error.h"
#include "fixture.h"
#include "sharded_job.h"

namespace lowtide::testing {
namespace {

constexpr size_t kCardMib = 320;
constexpr PoolId kGraph{0, 1};
constexpr PoolId kMemPool{0, 2};

// It grows, defers a free, moves, lends to another stream, captures, fills the card, spills, and releases.
// Each step allows for earlier ones having failed.
class Scenario {
 public:
  explicit Scenario(Mode mode)
      : card_({.mib = kCardMib, .options = {.mode = mode, .spill = 128 * kMiB}, .devices = 2}) {
    lowtide_sim_set_peers(1);
  }

  // `before` is given each step's number. Returns the number of steps that met an error or found no memory.
  size_t run(const std::function<void(size_t)>& before = [](size_t) {}) {
    const std::vector<std::function<void()>> steps{
        [&] { take("small", kKiB); },
        [&] { take("first hole", 48 * kMiB); },
        [&] { take("weights", 20 * kMiB); },
        [&] { take("second hole", 48 * kMiB); },
        [&] { take("wall", 9 * kMiB); },
        [&] { card_->open_to(1); },
        [&] { read_on_side_and_drop("first hole"); },
        [&] { drop("second hole"); },
        [&] { take("moved", 80 * kMiB); },
        [&] { drop("moved"); },
        [&] { take("lent", 70 * kMiB, side_); },
        [&] { capture(); },
        [&] { fill_mem_pool(); },
        [&] { drop("lent"), drop("in pool"), release_pools(); },
        [&] { take("nearly all", 260 * kMiB); },
        [&] { take("spilled", 100 * kMiB); },
        [&] { read_on_side_and_drop("spilled"); },
        [&] { take("spilled again", 120 * kMiB, side_), drop("spilled again"); },
        [&] { drop("nearly all"), card_->release_unneeded(); },
        [&] { card_->trim(); },
        [&] { take("again", 30 * kMiB); },
    };
    for (size_t number = 0; number < steps.size(); ++number) {
      before(number);
      try {
        steps[number]();
      } catch (const DriverError& error) {
        EXPECT_THAT(error.what(),
                    ::testing::ContainsRegex("\\(cu[A-Za-z]+ returned CUDA_ERROR_[A-Z_]+, [0-9]+\\)"));
        ++setbacks_;
      }
      card_->check_invariants();
      for (const auto& [name, block] : live_)
        EXPECT_TRUE(intact(block.begin, block.size, block.size)) << name;
    }
    return setbacks_;
  }

  // Once the trouble has passed, nearly the whole card must be there to be had, and then all must go back.
  void expect_full_recovery() {
    lowtide_sim_clear_faults();
    lowtide_sim_occupy(0, 0);
    while (!live_.empty()) drop(live_.begin()->first);
    EXPECT_TRUE(card_->free(card_.use(kCardMib * kMiB - Tuning{}.margin)));
    card_->trim();
    EXPECT_EQ(lowtide_sim_used(0), 0);
    EXPECT_TRUE(card_.closes_cleanly());
    EXPECT_EQ(lowtide_sim_hazards(), 0) << lowtide_sim_last_hazard();
  }

  uint64_t moves() const { return card_->statistics().moves; }

 private:
  void take(const std::string& name, size_t bytes, StreamHandle stream = nullptr) {
    const Address block = card_.use(bytes, stream);
    if (block == Address::kNull) return void(++setbacks_);
    stamp(block, bytes, bytes);
    live_[name] = {block, bytes};
  }

  void drop(const std::string& name) {
    const auto block = live_.extract(name);
    EXPECT_TRUE(block.empty() || card_->free(block.mapped().begin));
  }

  void read_on_side_and_drop(const std::string& name) {
    if (!live_.contains(name)) return;
    const Span block = live_[name];
    EXPECT_TRUE(card_->record_stream(block.begin, card_.gpu(), side_));
    lowtide_sim_order(0, side_, nullptr);
    lowtide_sim_touch(0, side_, pointer_to(block.begin), block.size, 0);
    drop(name);
  }

  // Runs `body` in a scope of the pool, and lets an error through only once the scope is closed.
  void in_pool(PoolId pool, bool is_capture, const std::function<void()>& body) {
    card_->begin_pool_scope(
        pool, [](StreamHandle) { return true; }, is_capture ? std::optional(side_) : std::nullopt);
    pool_uses_.push_back(pool);
    if (is_capture) lowtide_sim_begin_capture(0, side_);
    std::exception_ptr error;
    try {
      body();
    } catch (const Error&) {
      error = std::current_exception();
    }
    EXPECT_EQ(is_capture ? lowtide_sim_end_capture(0, side_) : 0, 0);
    card_->end_pool_scope(pool);
    if (error) std::rethrow_exception(error);
  }

  void capture() {
    if (live_.contains("wall")) card_->record_stream(live_["wall"].begin, card_.gpu(), side_);
    in_pool(kGraph, /*is_capture=*/true, [&] {
      drop("wall");
      for (const size_t bytes : {20 * kMiB, kKiB})
        setbacks_ += card_->free(card_->allocate({bytes, side_}).address) ? 0 : 1;
    });
  }

  void fill_mem_pool() {
    card_->use_pool(kMemPool);
    pool_uses_.push_back(kMemPool);
    in_pool(kMemPool, /*is_capture=*/false, [&] { take("in pool", 12 * kMiB); });
  }

  void release_pools() {
    for (const PoolId& pool : std::exchange(pool_uses_, {})) card_->release_pool(pool);
  }

  Card card_;
  StreamHandle side_ = new_stream();
  std::map<std::string, Span> live_;
  std::vector<PoolId> pool_uses_;
  size_t setbacks_ = 0;
};

class FaultSweepTest : public ::testing::TestWithParam<Mode> {
 protected:
  // Of the scenario when nothing goes wrong.
  size_t driver_calls() const {
    Scenario scenario(GetParam());
    const size_t setbacks = scenario.run();
    // Plain segments cannot gather nearly all of the card around the blocks that stay.
    EXPECT_LE(setbacks, GetParam() == Mode::kFixed ? 1 : 0);
    EXPECT_EQ(scenario.moves() > 0, GetParam() == Mode::kMoving);
    return lowtide_sim_calls(nullptr);
  }

  void sweep(int code, size_t times) const {
    for (size_t position = 0, calls = driver_calls(); position < calls && !HasFailure(); ++position) {
      SCOPED_TRACE("driver call " + std::to_string(position));
      Scenario scenario(GetParam());
      lowtide_sim_fail(nullptr, position, times, code);
      scenario.run();
      EXPECT_GE(lowtide_sim_faults_fired(), 1);
      if (times == 1) {
        CUcontext left_current = nullptr;
        EXPECT_TRUE(cuCtxGetCurrent(&left_current) == CUDA_SUCCESS && left_current == nullptr);
        scenario.expect_full_recovery();
      }
      EXPECT_EQ(lowtide_sim_hazards(), 0) << lowtide_sim_last_hazard();
    }
  }
};

TEST_P(FaultSweepTest, EachDriverCallFailsOnce) { sweep(kUnknownError, 1); }
TEST_P(FaultSweepTest, EachDriverCallRunsOutOfMemoryOnce) { sweep(kOutOfMemory, 1); }
// Nothing can be given back then, but frees must succeed, and the allocator's life must end.
TEST_P(FaultSweepTest, AStickyErrorBeginsAtEachDriverCall) { sweep(kIllegalAddress, SIZE_MAX); }

TEST_P(FaultSweepTest, ANeighbourTakesTheRestOfTheCardBeforeEachStep) {
  bool has_happened = true;
  size_t setbacks = 0;
  for (size_t when = 0; std::exchange(has_happened, false); ++when) {
    SCOPED_TRACE("step " + std::to_string(when));
    Scenario scenario(GetParam());
    setbacks += scenario.run([&](size_t step) {
      has_happened |= step == when;
      // It also takes whatever is given back.
      if (step >= when) lowtide_sim_occupy(0, kCardMib * kMiB - lowtide_sim_used(0));
    });
    scenario.expect_full_recovery();
  }
  EXPECT_GT(setbacks, 0);
}

// The calls of early fences, of the trial and of following the plan. A sample of them meets each kind often.
TEST(PlanFaultSweepTest, DriverCallsFailOnceWhileAStepIsPlanned) {
  const auto run = [](std::optional<size_t> position) {
    Card card({.mib = 8192, .lag = 100});
    ShardedJob job(card, 30 * kMiB);
    for (int step = 0; step < 3; ++step) job.step();
    const size_t before = lowtide_sim_calls(nullptr);
    if (position) lowtide_sim_fail(nullptr, *position, 1, *position % 2 == 0 ? kUnknownError : kOutOfMemory);
    for (int step = 0; step < 7; ++step) job.step();
    const size_t calls = lowtide_sim_calls(nullptr) - before;
    EXPECT_LE(job.failures(), position ? 1 : 0);
    EXPECT_TRUE(position || card.decided("plan", "step repeats") == 1);
    lowtide_sim_clear_faults();
    card->check_invariants();
    EXPECT_TRUE(card.closes_cleanly());
    EXPECT_EQ(lowtide_sim_hazards(), 0) << lowtide_sim_last_hazard();
    return calls;
  };
  for (size_t position = 0, calls = run(std::nullopt); position < calls && !HasFailure(); position += 61) {
    SCOPED_TRACE("driver call " + std::to_string(position));
    run(position);
  }
}

INSTANTIATE_TEST_SUITE_P(Modes, FaultSweepTest,
                         ::testing::Values(Mode::kMoving, Mode::kStationary, Mode::kFixed),
                         [](const auto& mode) { return std::string(name_of(mode.param)); });

}  // namespace
}  // namespace lowtide::testing
