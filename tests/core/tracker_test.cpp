// The tracker, on made-up events.
#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <random>

#include "tracker/label_stack.h"
#include "tracker/owners.h"
#include "tracker/table.h"
#include "tracker/tracker.h"

namespace lowtide::testing {
namespace {

constexpr Label kSome{OwnerId{8}, Phase::kForward};
constexpr Label kOther{OwnerId{9}, Phase::kBackward};

class LedgerTest : public ::testing::Test {
 protected:
  Address keep(size_t bytes, Label label = kSome) {
    const Address address{tickets.empty() ? 1 : bits(tickets.rbegin()->first) + 1};
    tickets[address] = tracker.on_allocate({address, round_up(bytes, 512)}, label);
    return address;
  }
  void free(Address address) {
    if (const auto entry = tickets.extract(address)) tracker.on_free(entry.mapped());
  }

  void run(int steps, const std::function<void(int)>& body) {
    for (int end = step + steps; step < end; ++step) {
      clock.on_call();
      call({.model = kSome.owner, .shape = shape});
      body(step);
      clock.on_optimizer_step();
      ledger().on_step(/*by_optimizer=*/true);
    }
  }

  Ledger& ledger() { return tracker.ledger(); }
  void call(const Conditions& conditions) { ledger().on_call(conditions, nullptr); }
  Survey survey() { return take_survey(ledger(), tracker.blocks(), clock.read()); }

  std::vector<Leak> leaks() {
    std::vector<Leak> found = survey().leaks;
    std::erase_if(found, [](const Leak& leak) { return leak.confidence <= Confidence::kSuspect; });
    return found;
  }

  Clock clock;
  std::map<Address, Tracker::Ticket> tickets;
  Tracker tracker{&clock, [this](Address address) { return tickets.at(address); }};
  std::mt19937 random{0};
  int step = 0;
  Shape shape;
};

TEST_F(LedgerTest, KnowsOwnersNowAndAtThePeak) {
  const Address passing = keep(8 * kMiB);
  keep(2 * kMiB, kOther);
  free(passing);
  keep(kMiB);
  const std::vector<Usage> usage = survey().usage;
  ASSERT_EQ(usage.size(), 2);
  EXPECT_EQ(usage[0].label.owner, kOther.owner);
  EXPECT_EQ(usage[0].at_peak.bytes, 2 * kMiB);
  EXPECT_EQ(usage[1].now.bytes, kMiB);
  EXPECT_EQ(usage[1].at_peak.bytes, 8 * kMiB);
  ledger().reset_peak();
  EXPECT_EQ(survey().usage[1].at_peak.bytes, kMiB);
}

TEST_F(LedgerTest, DatesEachEventAsItHappensHoweverLateItIsRead) {
  constexpr uint64_t kSteps = 1000;  // many batches, whose tickets are reused
  std::vector<Address> kept;
  for (uint64_t born = 0; born < kSteps; ++born) {
    free(keep(kMiB, kOther));
    kept.push_back(keep(512));
    clock.on_optimizer_step();
    ledger().on_step(/*by_optimizer=*/true);
  }
  for (uint64_t born = 0; born < kSteps; ++born) ASSERT_EQ(tracker.find(kept[born])->tag.born.step, born);
  EXPECT_EQ(ledger().tally().total(), kSteps * 512);
  EXPECT_EQ(ledger().tally_at_peak().total(), (kSteps - 1) * 512 + kMiB);
}

TEST_F(LedgerTest, KnowsLinesAtTheHighestPeak) {
  const auto at = [](uint16_t site) { return Label{.owner = kSome.owner, .site = SiteId{site}}; };
  const Address passing = keep(8 * kMiB, at(1));
  keep(2 * kMiB, at(2));
  free(passing);
  ledger().reset_peak();
  keep(kMiB, at(2));
  EXPECT_EQ(ledger().at_highest(ledger().sites().at(1)).bytes, 8 * kMiB);
  EXPECT_EQ(ledger().at_highest(ledger().sites().at(2)).bytes, 2 * kMiB);
  EXPECT_EQ(ledger().sites().at(2).now.bytes, 3 * kMiB);
}

TEST_F(LedgerTest, RemembersTheLargestBlockOfPassesThatFitted) {
  const Label line{.owner = kSome.owner, .phase = kSome.phase, .site = SiteId{1}};
  const Label new_line{.owner = kSome.owner, .phase = kSome.phase, .site = SiteId{2}};
  run(3, [&](int step) { free(keep((3 - step) * kMiB, line)), free(keep(5 * kMiB)); });
  run(1, [&](int) { free(keep(50 * kMiB, line)), ledger().on_refusal(), free(keep(60 * kMiB, line)); });
  call({.model = kSome.owner});
  keep(40 * kMiB, line);
  EXPECT_EQ(ledger().largest_before(line), 3 * kMiB);
  EXPECT_EQ(ledger().largest_before(new_line), 5 * kMiB);  // its module's
  EXPECT_EQ(ledger().largest_before(kOther), 0);
}

TEST_F(LedgerTest, DatesAndMeasuresALeakAmongOneOffs) {
  run(300, [&](int step) {
    if (step == 0 || step == 20 || step == 250) keep(500 * kMiB);
    if (step >= 200) keep(kMiB);
  });
  ASSERT_EQ(leaks().size(), 1);
  const Leak leak = leaks().front();
  EXPECT_EQ(leak.confidence, Confidence::kLasting);
  EXPECT_EQ(leak.first_step, 200);
  EXPECT_EQ(leak.last_step, 299);
  EXPECT_EQ(leak.bytes_per_step, kMiB);
  EXPECT_EQ(leak.holding.bytes, 100 * kMiB);
}

TEST_F(LedgerTest, DroppingWhatSetUpMadeHidesNoLeak) {
  std::vector<Address> early;
  run(3, [&](int) { early.push_back(keep(kKiB)); });
  run(500, [](int) {});
  for (const Address block : early) free(block);
  run(100, [&](int) { keep(kMiB); });
  EXPECT_EQ(leaks().size(), 1);
}

TEST_F(LedgerTest, WithdrawsAVerdictWhenGrowthStops) {
  run(100, [&](int) { keep(kMiB); });
  EXPECT_EQ(leaks().size(), 1);
  run(20, [](int) {});
  EXPECT_TRUE(leaks().empty());
  EXPECT_EQ(survey().overage, 95 * kMiB);
}

TEST_F(LedgerTest, FindsARareLeakAndOneInBursts) {
  run(2000, [&](int step) {
    if (random() % 20 == 0) keep(kMiB);
    if (step % 100 >= 90) keep(kMiB, kOther);
  });
  ASSERT_EQ(leaks().size(), 2);
  EXPECT_EQ(leaks()[0].first_step, 90);
  EXPECT_NEAR(leaks()[0].bytes_per_step, kMiB / 10.0, kMiB / 100.0);
  EXPECT_NEAR(leaks()[1].bytes_per_step, kMiB / 20.0, kMiB / 100.0);
}

TEST_F(LedgerTest, FindsALeakBehindAQueueOfTheSameOwner) {
  std::deque<Address> queue;
  run(400, [&](int) {
    keep(kKiB);
    queue.push_back(keep(8 * kMiB));
    if (queue.size() <= 50) return;
    free(queue.front());
    queue.pop_front();
  });
  ASSERT_EQ(leaks().size(), 1);
  EXPECT_EQ(leaks()[0].bytes_per_step, kKiB);
}

TEST_F(LedgerTest, ATensorThatIsSeldomReplacedHidesNoLeak) {
  Address replaced = Address::kNull;
  run(3000, [&](int step) {
    if (step % 500 == 10) free(std::exchange(replaced, keep(4 * kMiB)));
  });
  run(100, [&](int) { keep(kMiB); });
  ASSERT_EQ(leaks().size(), 1);
  EXPECT_EQ(leaks()[0].bytes_per_step, kMiB);
}

TEST_F(LedgerTest, AccusesNoBoundedContainerOnceItHasShownItself) {
  std::vector<Address> epoch;
  std::array<Address, 40> reservoir{};
  std::array<Address, 30> cache{};
  Address growing = Address::kNull;
  run(1000, [&](int step) {
    epoch.push_back(keep(kMiB, {OwnerId{2}}));
    if (step == 120 || (step > 120 && epoch.size() > 80 + random() % 400)) {
      for (const Address block : std::exchange(epoch, {})) free(block);
    }
    if (const size_t slot = step < 40 ? step : random() % step; slot < reservoir.size()) {
      free(std::exchange(reservoir.at(slot), keep(kMiB, {OwnerId{3}})));
    }
    if (Address& slot = cache.at(random() % cache.size()); slot == Address::kNull)
      slot = keep(kMiB, {OwnerId{4}});
    free(std::exchange(growing, keep((1 + step) * kMiB, {.owner = OwnerId{5}, .is_in_model = true})));
    keep(kMiB, {OwnerId{6}, Phase::kOther, /*may_grow=*/true});
    if (step > 130) {
      ASSERT_TRUE(leaks().empty()) << "owner " << static_cast<int>(leaks()[0].label.owner) << " at step "
                                   << step;
    }
  });
}

TEST_F(LedgerTest, FindsATensorThatGrowsUnlessItFollowsTheInput) {
  Address joined = Address::kNull;
  const auto lengthen = [&](int step) { free(std::exchange(joined, keep((1 + step) * kMiB))); };
  run(100, lengthen);
  ASSERT_EQ(leaks().size(), 1);
  EXPECT_TRUE(leaks()[0].grows_by_replacing);
  EXPECT_EQ(leaks()[0].bytes_per_step, kMiB);
  EXPECT_EQ(leaks()[0].some_blocks, std::vector{joined});
  run(20, [&](int) { lengthen(99); });
  EXPECT_TRUE(leaks().empty());
  run(100, [&](int step) {
    shape = {{step}, 1};
    lengthen(step);
  });
  EXPECT_TRUE(leaks().empty());
}

TEST_F(LedgerTest, FindsAListThatGrowsThoughItIsPrunedAtRandom) {
  std::vector<Address> list;
  run(400, [&](int) {
    list.insert(list.end(), {keep(kMiB), keep(kMiB)});
    free(std::exchange(list[random() % list.size()], list.back()));
    list.pop_back();
  });
  ASSERT_EQ(leaks().size(), 1);
  EXPECT_NEAR(leaks()[0].bytes_per_step, kMiB, 0.1 * kMiB);
}

TEST_F(LedgerTest, FindsALeakUnderScopesThatAreNeverUsedAgain) {
  run(100, [&](int step) { keep(kMiB, {.owner = static_cast<OwnerId>(10 + step), .is_scoped = true}); });
  ASSERT_EQ(leaks().size(), 1);
  EXPECT_EQ(leaks()[0].label.owner, OwnerId::kScopes);
}

TEST_F(LedgerTest, AKindThatIsLearntLateHoldsForThePeakToo) {
  const Address before = keep(2 * kMiB, kOther);
  free(keep(8 * kMiB));
  const Address after = keep(kMiB, kOther);
  for (TaggedBlock* block : {tracker.find(before), tracker.find(after)})
    ledger().relabel(block->tag, {.owner = kSome.owner, .kind = Kind::kGradients}, block->size);
  EXPECT_EQ(ledger().tally().of(Kind::kGradients), 3 * kMiB);
  EXPECT_EQ(ledger().tally_at_peak().of(Kind::kGradients), 2 * kMiB);
  EXPECT_EQ(ledger().tally_at_peak().of(Kind::kActivations), 8 * kMiB);
  EXPECT_EQ(ledger().at_peak(*ledger().find({kSome.owner})).bytes, 2 * kMiB);
  EXPECT_EQ(ledger().at_peak(*ledger().find(kOther)).bytes, 0);
}

TEST_F(LedgerTest, KeepsABoundedNumberOfPassesAndAlwaysTheHighest) {
  run(5000, [&](int step) {
    shape = {{1 + static_cast<int64_t>(random() % 1000), 1 + static_cast<int64_t>(random() % 1000)}, 2};
    if (step == 7) shape = {{5000, 5000}, 2};
    free(keep(step == 8 ? 64 * kMiB : kMiB));
  });
  const std::vector<Pass> passes = ledger().passes().fitted();
  EXPECT_LE(passes.size(), Passes::kMost);
  EXPECT_EQ(passes.front().step, 8);
  EXPECT_EQ(passes.front().at_peak.young(), 64 * kMiB);
}

TEST_F(LedgerTest, CallsCountInALongEvaluationAndUntilTheNextStep) {
  run(50, [](int) {});
  for (int calls = 0; calls < 100; ++calls) {
    clock.on_call();
    call({.model = kSome.owner});
    keep(kMiB);
    EXPECT_EQ(clock.read().number(), calls < 32 ? 50 : 50 + calls);
  }
  ASSERT_EQ(leaks().size(), 1);
  EXPECT_EQ(leaks()[0].first_step, 51);
  clock.on_optimizer_step();
  EXPECT_EQ(clock.read().number(), 51);
}

TEST(ClockTest, TheUsersCountReplacesTheAutomaticOne) {
  Clock clock;
  for (int step = 0; step < 3; ++step) {
    clock.on_call();
    clock.on_optimizer_step();
    clock.on_manual_step(std::nullopt);
  }
  EXPECT_EQ(clock.read().number(), 3);
  for (const int64_t number : {5'000'000, 5'000'010, 7}) {
    clock.on_manual_step(number);
    EXPECT_EQ(clock.read().number(), number);
  }
}

TEST(OwnersTest, ReusesOnlyTheIdsThatNothingRefersTo) {
  OwnerId with_memory = OwnerId::kNone;
  Owners owners([&](OwnerId owner) { return owner != with_memory; });
  const OwnerId held = owners.acquire("held");
  owners.release(with_memory = owners.acquire("has memory"));
  for (int name = 0; name < 100'000; ++name) owners.release(owners.acquire(std::to_string(name)));
  EXPECT_LT(owners.size(), 2000);
  EXPECT_EQ(owners.name_of(held), "held");
  EXPECT_EQ(owners.name_of(with_memory), "has memory");
  for (size_t name = 0; name < Owners::kCapacity; ++name) owners.acquire("kept " + std::to_string(name));
  EXPECT_EQ(owners.acquire("one too many"), OwnerId::kOthers);
}

TEST(TableTest, SumsRepeatedLayersAndThenTheRest) {
  std::vector<Row> rows;
  for (int layer = 0; layer < 99; ++layer) {
    for (const char* part : {".up", ".down2"})
      rows.push_back({"Net.layers." + std::to_string(layer) + part, Phase::kForward, {10, 1}, 1});
  }
  for (int scope = 0; scope < 500; ++scope) rows.push_back({std::to_string(scope), Phase::kForward, {1, 1}});
  rows = abridged(rows, 80);
  ASSERT_EQ(rows.size(), 161);
  EXPECT_EQ(rows[79].owner, "Net.layers.39.down2");
  EXPECT_EQ(rows[80].owner, "Net.layers.*.up");
  EXPECT_EQ(rows[81].owner, "Net.layers.*.down2");
  EXPECT_EQ(rows[81].holding.bytes, 590);
  EXPECT_EQ(rows[81].overage, 59);
  EXPECT_EQ(rows[82].owner, "0");
  EXPECT_EQ(rows.back().owner, "(others)");
  EXPECT_EQ(rows.back().holding.blocks, 500 - 78);
}

TEST(LabelStackTest, EntriesMayBeLeftOutOfOrder) {
  using label_stack::Inside;
  label_stack::push(Inside::kGrowingScope, OwnerId{2});
  label_stack::push(Inside::kModule, OwnerId{3});
  label_stack::push(Inside::kModule, OwnerId{4});
  EXPECT_TRUE(label_stack::current().may_grow);
  label_stack::pop(Inside::kGrowingScope, OwnerId{2});
  label_stack::pop(Inside::kScope, OwnerId{9});
  EXPECT_FALSE(label_stack::current().may_grow);
  EXPECT_EQ(label_stack::current().owner, OwnerId{4});
  label_stack::pop(Inside::kModule, OwnerId{3});
  EXPECT_EQ(label_stack::current().owner, OwnerId{4});
  label_stack::pop(Inside::kModule, OwnerId{4});
  EXPECT_EQ(label_stack::current().owner, OwnerId::kNone);
  EXPECT_EQ(label_stack::current().phase, Phase::kOther);
}

}  // namespace
}  // namespace lowtide::testing
