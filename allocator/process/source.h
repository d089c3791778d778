// One device's allocator as accounting sees it: Lowtide's own, or PyTorch's under mode:observe.
#pragma once

#include <lowtide/lowtide.h>

#include "device/device.h"
#include "tracker/tracker.h"

namespace lowtide {

struct SourceCounters : Statistics {
  size_t total = 0;  // of the card. Zero until the device has been used
  uint64_t allocations = 0;
  size_t spill_reserved = 0;
  // Of the whole run, whatever has been reset.
  size_t highest_live = 0;
  size_t highest_reserved = 0;
};

// The accounts at the moment when the card could not serve a request. Other threads go on afterwards.
struct Shortage {
  Tally tally;
  Pass pass;
};

// Thread-safe, and never destroyed.
class Source {
 public:
  int ordinal() const { return ordinal_; }

  // Calls `use` with the lock held under which events come. It must not call the functions below.
  template <class Use>
  auto with_tracker(const Use& use) {
    const Lock lock(mutex_);
    catch_up();
    return use(tracker_);
  }

  size_t live() {
    return with_tracker([](Tracker& tracker) { return tracker.ledger().tally().total(); });
  }
  // Each adds up to the allocator's own figure.
  Tally tally() { return padded(&Ledger::tally, &SourceCounters::live_bytes); }
  Tally tally_at_peak() { return padded(&Ledger::tally_at_peak, &SourceCounters::peak_live_bytes); }
  Tally tally_at_highest() { return padded(&Ledger::tally_at_highest, &SourceCounters::highest_live); }

  // Of the calling thread.
  static const Shortage& last_shortage();

  virtual SourceCounters counters() = 0;
  // Corrects the counters from the allocator's own. That may wait for the card, as the program's own question
  // would, so only the program's calls lead here.
  virtual void true_up() {}
  // It asks the driver.
  virtual CardUsage usage() = 0;
  // Whether its counters include bytes that no event tells of, as PyTorch's do with the unsplit rest of a
  // hole.
  virtual bool counts_untracked_bytes() const = 0;

 protected:
  Source(int ordinal, Mutex& mutex, const Clock* clock, Tracker::Index index)
      : tracker_(clock, std::move(index)), ordinal_(ordinal), mutex_(mutex) {}
  ~Source() = default;

  // Gives the tracker any events that have been held back. The lock is held.
  virtual void catch_up() noexcept {}
  void note_shortage() noexcept;

  Tracker tracker_;

 private:
  Tally padded(const Tally& (Ledger::*read)() const, size_t SourceCounters::*figure);

  const int ordinal_;
  Mutex& mutex_;
};

// Lowtide's own. A request's context is its Label, or null.
class DeviceSource final : public Source, Listener {
 public:
  // Make it before the device's first allocation.
  DeviceSource(Device& device, const Clock* clock);

  SourceCounters counters() override;
  CardUsage usage() override { return device_.usage(); }
  bool counts_untracked_bytes() const override { return false; }

 private:
  uint32_t on_allocate(Span block, const void* context) noexcept override;
  void on_free(uint32_t ticket) noexcept override;
  void on_move(uint32_t ticket, Address to, bool is_on_host, size_t all_on_host) noexcept override {
    tracker_.on_move(ticket, to, is_on_host, all_on_host);
  }
  void on_shortage() noexcept override { note_shortage(); }
  void on_refusal() noexcept override { tracker_.ledger().on_refusal(); }

  Device& device_;
};

Statistics statistics_of(const Device& device);

}  // namespace lowtide
