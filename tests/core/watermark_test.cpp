#include "policy/watermark.h"

#include <gtest/gtest.h>

namespace lowtide {
namespace {

constexpr size_t kPeak = 10'000 * kMiB;

Watermark at_peak(std::optional<Quantity> headroom = {}) {
  Watermark watermark({}, headroom);
  watermark.on_miss(kPeak);
  watermark.on_allocate(kPeak);
  watermark.on_free(kPeak / 2);
  return watermark;
}

void pass_spans(Watermark& watermark, size_t spans) {
  for (size_t i = 0; i < spans * Tuning{}.span; ++i) watermark.on_allocate(0);
  watermark.on_miss(0);
}

void fall_short(Watermark& watermark, size_t times, size_t spans_apart) {
  for (size_t i = 0; i < times; ++i) {
    pass_spans(watermark, spans_apart);
    watermark.on_shortfall(0, 80 * kMiB);
  }
}

TEST(WatermarkTest, IsOnePercentAboveThePeakThatARequestWouldMake) {
  const Watermark watermark = at_peak();
  EXPECT_EQ(watermark.level(), 10'100 * kMiB);
  EXPECT_EQ(watermark.level(15'000 * kMiB), 20'200 * kMiB);
}

TEST(WatermarkTest, RecurringMovesRaiseItToThreePercentUntilThePeakRises) {
  Watermark watermark = at_peak();
  fall_short(watermark, 2, 1);
  EXPECT_EQ(watermark.level(), 10'100 * kMiB);
  fall_short(watermark, 1, 1);
  EXPECT_EQ(watermark.level(), 10'180 * kMiB);
  fall_short(watermark, 9, 1);
  EXPECT_EQ(watermark.level(), 10'300 * kMiB);
  watermark.on_miss(5'100 * kMiB);
  EXPECT_EQ(watermark.level(5'100 * kMiB), 10'201 * kMiB);
}

TEST(WatermarkTest, MovesThatNeverStopLiftTheCap) {
  Watermark watermark = at_peak();
  fall_short(watermark, 50, 1);
  EXPECT_EQ(watermark.level(), 10'300 * kMiB);
  fall_short(watermark, 30, 1);
  EXPECT_EQ(watermark.level(), 10'600 * kMiB);
  fall_short(watermark, 1000, 1);
  EXPECT_EQ(watermark.level(), 11'500 * kMiB);
}

TEST(WatermarkTest, RareMovesDoNotRaiseIt) {
  Watermark watermark = at_peak();
  fall_short(watermark, 10, 9);
  EXPECT_EQ(watermark.level(), 10'100 * kMiB);
}

TEST(WatermarkTest, StopsWaitingWhileWaitsRecur) {
  Watermark watermark = at_peak();
  for (int wait = 0; wait < 32; ++wait) {
    EXPECT_TRUE(watermark.should_wait());
    watermark.on_wait();
  }
  EXPECT_FALSE(watermark.should_wait());
  watermark.on_growth_instead_of_wait(kPeak);
  EXPECT_EQ(watermark.level(), 20'100 * kMiB);
  pass_spans(watermark, 16);
  EXPECT_TRUE(watermark.should_wait());
  watermark.reset();
  EXPECT_EQ(watermark.level(), 5'050 * kMiB);
}

TEST(WatermarkTest, AGivenHeadroomTurnsTheGovernorOff) {
  Watermark watermark = at_peak(Quantity{.bytes = 50 * kMiB});
  fall_short(watermark, 10, 1);
  for (int wait = 0; wait < 100; ++wait) watermark.on_wait();
  EXPECT_EQ(watermark.level(), 10'050 * kMiB);
  EXPECT_EQ(watermark.ceiling(0), 10'050 * kMiB);
  EXPECT_TRUE(watermark.should_wait());
}

}  // namespace
}  // namespace lowtide
