// How much memory a device may hold before it moves idle chunks instead of creating more.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "policy/quantity.h"
#include "policy/tuning.h"

namespace lowtide {

// The watermark is the peak of live bytes plus a little. Its governor buys time with memory while the card
// has room, because steady training must neither call the driver nor wait:
//  - Where moves keep recurring, it adds what they lacked, up to a cap that rises in steps if they go on.
//  - Where waits keep recurring, it grows instead, with no cap: streams that overlap, such as FSDP's
//    all-gathers, would otherwise be made to take turns.
// A headroom given by the user is fixed, and turns the governor off.
class Watermark {
 public:
  Watermark(const Tuning& tuning, std::optional<Quantity> headroom)
      : tuning_(tuning), fixed_headroom_(headroom) {}

  void on_allocate(size_t bytes) {
    ++clock_;
    live_ += bytes;
    tick_peak_ = std::max(tick_peak_, live_);
  }
  void on_free(size_t bytes) { live_ -= bytes; }

  uint64_t clock() const { return clock_; }
  size_t live() const { return live_; }
  size_t peak_with(size_t request) const { return std::max({earlier_peak_, tick_peak_, live_ + request}); }

  // Call first on every miss.
  void on_miss(size_t request);

  // The watermark once `request` is live too: as designed, and with what the governor has added.
  size_t base_level(size_t request = 0) const;
  size_t level(size_t request = 0) const;

  // A hole smaller than least_donor() keeps its chunks, unless the device would then hold more than
  // ceiling().
  size_t least_donor(size_t request) const;
  size_t ceiling(size_t request) const;

  // A miss needs `shortfall` bytes more than the level allows. True if that raised the level.
  bool on_shortfall(size_t request, size_t shortfall);

  // Whether a miss has had to grow instead of waiting, which is the mark of streams that overlap.
  bool streams_overlap() const { return governor_.added_for_waits > 0; }
  bool should_wait() const;
  void on_wait();
  void on_growth_instead_of_wait(size_t bytes) { governor_.added_for_waits += bytes; }

  // What growth above the base level must leave free on a card of this size.
  size_t spared(size_t card) const {
    return std::min(share_of(card, tuning_.spared_share), tuning_.most_spared);
  }

  // For release_after: forgets peaks older than a period of kTicks, and says what is still needed.
  static constexpr size_t kTicks = 4;
  struct Need {
    size_t bytes;
    bool is_idle;  // nothing was allocated in the whole period
  };
  Need tick();

  // The past no longer predicts the future: start again from what is live.
  void reset();

 private:
  struct SpanOfTime {
    bool had_shortfall = false;
    size_t waits = 0;
  };
  struct Tick {
    size_t peak = 0;
    uint64_t clock = 0;
  };
  struct Governor {
    size_t regime_peak = 0;
    size_t added_for_moves = 0;
    size_t added_for_waits = 0;
    size_t shortfalls_at_cap = 0;  // in a row
    uint64_t lifts = 0;
    std::array<SpanOfTime, 16> recent{};
  };

  size_t most_added_for_moves(size_t request) const;
  bool shortfalls_recur() const;
  SpanOfTime& current_span() { return governor_.recent[span_number_ % governor_.recent.size()]; }

  size_t live_ = 0;
  size_t tick_peak_ = 0;     // since the last tick, if there are any
  size_t earlier_peak_ = 0;  // of the period before that
  uint64_t clock_ = 0;
  uint64_t span_number_ = 0;
  std::array<Tick, kTicks> ticks_{};  // newest first
  Governor governor_;
  const Tuning tuning_;
  const std::optional<Quantity> fixed_headroom_;
};

}  // namespace lowtide
