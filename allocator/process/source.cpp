#include "process/source.h"

namespace lowtide {
namespace {

thread_local Shortage own_shortage;

}  // namespace

const Shortage& Source::last_shortage() { return own_shortage; }

void Source::note_shortage() noexcept {
  own_shortage = {tracker_.ledger().tally(), tracker_.ledger().current_pass()};
}

Tally Source::padded(const Tally& (Ledger::*read)() const, size_t SourceCounters::*figure) {
  Tally tally = with_tracker([&](Tracker& tracker) { return (tracker.ledger().*read)(); });
  if (counts_untracked_bytes()) tally.pad_to(counters().*figure);
  return tally;
}

DeviceSource::DeviceSource(Device& device, const Clock* clock)
    : Source(device.gpu().ordinal(), device.mutex(), clock,
             [&device](Address block) { return device.ticket_of(block).value_or(Tracker::kNoTicket); }),
      device_(device) {
  device.set_listener(*this);
}

uint32_t DeviceSource::on_allocate(Span block, const void* context) noexcept {
  const Label label = context != nullptr ? *static_cast<const Label*>(context) : Label{};
  return tracker_.on_allocate(block, label);
}

void DeviceSource::on_free(uint32_t ticket) noexcept { tracker_.on_free(ticket); }

SourceCounters DeviceSource::counters() {
  const DeviceStatistics counted = device_.statistics();
  return {statistics_of(device_),           device_.has_been_used() ? device_.card_size() : 0,
          counted.all.live_blocks.added(),  counted.spill_reserved_bytes.current(),
          counted.all.live_bytes.highest(), counted.all.reserved_bytes.highest()};
}

Statistics statistics_of(const Device& device) {
  const DeviceStatistics counted = device.statistics();
  return {.live_bytes = counted.all.live_bytes.current(),
          .peak_live_bytes = counted.all.live_bytes.peak(),
          .reserved_bytes = counted.all.reserved_bytes.current(),
          .peak_reserved_bytes = counted.all.reserved_bytes.peak(),
          .watermark_bytes = device.watermark(),
          .moves = counted.moves,
          .waits = counted.waits,
          .ignored_errors = ignored_errors,
          .spills = counted.spills,
          .spilled_bytes = counted.spilled_bytes.current()};
}

}  // namespace lowtide
