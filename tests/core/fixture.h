#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <iostream>
#include <vector>

#include "card.h"

namespace lowtide::testing {

// No test of the core may race with the card.
class OnSimulator : public ::testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(lowtide_sim_hazards(), 0) << lowtide_sim_last_hazard(); }
};

// For what is process-wide: the public API and its options, fork, and exit.
template <class Body>
void in_own_process(const char* expected_on_stderr, const Body& body, int devices = 2) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    alarm(300);  // A deadlock is a failure, not a hang.
    lowtide_sim_reset(kGiB, devices, 1000);
    body();
    // A child's assertions print nothing by themselves.
    const ::testing::TestResult& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int part = 0; part < result.total_part_count(); ++part) std::cerr << result.GetTestPartResult(part);
    std::cerr << lowtide_sim_last_hazard();
    std::exit(result.Failed() || lowtide_sim_hazards() != 0 ? 1 : 0);
  };
  EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), expected_on_stderr);
}

// Leaves `count` stamped 64 MiB blocks, each after a hole of that size which kernels may still be using.
inline std::vector<Address> blocks_between_holes(Card& card, size_t count) {
  std::vector<Address> holes;
  std::vector<Address> kept;
  for (size_t i = 0; i < count; ++i) {
    holes.push_back(card.use(64 * kMiB));
    kept.push_back(card.use(64 * kMiB));
    stamp(kept.back(), 64 * kMiB, i);
  }
  for (const Address hole : holes) card->free(hole);
  return kept;
}

inline bool all_intact(const std::vector<Address>& kept) {
  for (size_t i = 0; i < kept.size(); ++i) {
    if (!intact(kept[i], 64 * kMiB, i)) return false;
  }
  return true;
}

}  // namespace lowtide::testing
