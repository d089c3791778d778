// The clock, the counters, the ledgers and their surveys.
#include "process/accounts.h"

#include <cmath>

#include "bindings/alarm.h"
#include "bindings/bindings.h"
#include "tracker/table.h"

namespace lowtide::bindings {
namespace {

void add_owners(py::list& list, int device, const Survey& survey, Holding Usage::*when, size_t most) {
  std::vector<Row> rows;
  for (const Usage& it : survey.usage) {
    if ((it.*when).blocks == 0) continue;
    rows.push_back({accounts::owners().name_of(it.label.owner), it.label.phase, it.*when,
                    when == &Usage::now ? it.overage : 0});
  }
  for (const Row& it : abridged(std::move(rows), most)) {
    list.append(make("Owner", "owner"_a = text_of(it.owner), "phase"_a = name_of(it.phase),
                     "device"_a = device, "bytes"_a = it.holding.bytes, "blocks"_a = it.holding.blocks,
                     "overage"_a = it.overage));
  }
}

py::object growth_of(int device, const Leak& it) {
  constexpr std::array kConfidences{"cache", "suspect", "leak", "lasting"};
  std::vector<uintptr_t> addresses(it.some_blocks.size());
  std::ranges::transform(it.some_blocks, addresses.begin(), bits);
  const py::object leak = make(
      "Leak", "owner"_a = text_of(it.label.owner), "phase"_a = name_of(it.label.phase), "device"_a = device,
      "bytes"_a = it.holding.bytes, "blocks"_a = it.holding.blocks, "first_step"_a = it.first_step,
      "last_step"_a = it.last_step, "bytes_per_step"_a = std::max(1LL, std::llround(it.bytes_per_step)),
      "site"_a = py::none(), "held_by"_a = py::none(), "fix"_a = py::none());
  return make("Growth", "leak"_a = leak, "confidence"_a = kConfidences.at(static_cast<size_t>(it.confidence)),
              "site"_a = static_cast<int>(it.label.site), "addresses"_a = py::tuple(py::cast(addresses)),
              "smallest_block"_a = it.smallest_block);
}

py::object survey_all(size_t most_owners, bool may_be_old,
                      std::optional<std::pair<uint64_t, uint64_t>> since) {
  const auto moment = since ? std::optional(Moment{since->first, since->second}) : std::nullopt;
  py::list growth, now, at_peak, at_highest;  // NOLINT(readability-isolate-declaration)
  size_t overage = 0;
  for (Source* source : accounts::sources()) {
    const int device = source->ordinal();
    const auto survey = may_be_old ? accounts::recent_survey(*source) : accounts::survey(*source, moment);
    overage += survey->overage;
    for (const Leak& leak : survey->leaks) growth.append(growth_of(device, leak));
    if (most_owners == 0) continue;
    add_owners(now, device, *survey, &Usage::now, most_owners);
    add_owners(at_peak, device, *survey, &Usage::at_peak, most_owners);
    add_owners(at_highest, device, *survey, &Usage::at_highest, most_owners);
  }
  return make("Survey", "overage"_a = overage, "growth"_a = py::tuple(growth), "owners"_a = py::tuple(now),
              "owners_at_peak"_a = py::tuple(at_peak), "owners_at_highest"_a = py::tuple(at_highest));
}

py::list used_devices() {
  py::list found;
  for (Source* source : accounts::sources()) {
    const SourceCounters it = source->counters();
    if (it.total == 0) continue;
    const auto [has_run_forward, has_run_backward] = source->with_tracker([](Tracker& tracker) {
      return std::pair(tracker.ledger().has_seen(Phase::kForward),
                       tracker.ledger().has_seen(Phase::kBackward));
    });
    found.append(make("Counters", "device"_a = source->ordinal(), "total"_a = it.total,
                      "live"_a = it.live_bytes, "reserved"_a = it.reserved_bytes,
                      "watermark"_a = it.watermark_bytes, "peak_live"_a = it.peak_live_bytes,
                      "peak_reserved"_a = it.peak_reserved_bytes, "highest_live"_a = it.highest_live,
                      "highest_reserved"_a = it.highest_reserved, "allocations"_a = it.allocations,
                      "moves"_a = it.moves, "waits"_a = it.waits, "spills"_a = it.spills,
                      "spilled"_a = it.spilled_bytes, "spill_reserved"_a = it.spill_reserved,
                      "has_run_forward"_a = has_run_forward, "has_run_backward"_a = has_run_backward));
  }
  return found;
}

py::list held_by(const std::string& pattern) {
  py::list found;
  for (Source* source : accounts::sources()) {
    if (const auto [bytes, largest] = accounts::held_by(*source, pattern); bytes != 0)
      found.append(py::make_tuple(source->ordinal(), bytes, text_of(largest)));
  }
  return found;
}

template <class Change>
void change_each_ledger(const Change& change) {
  for (Source* source : accounts::sources())
    source->with_tracker([&](Tracker& tracker) { change(tracker.ledger()); });
}

}  // namespace

void bind_accounts(py::module_& module) {
  module.def("read_clock", [] {
    const Clock::Reading it = accounts::clock().read();
    return make("Clock", "step"_a = it.number(), "step_without_calls"_a = it.number_of_step(it.now.step),
                "moment"_a = std::pair(it.now.step, it.now.call));
  });
  module.def("count_manual_step",
             [](std::optional<int64_t> number) { return accounts::on_manual_step(number), alarm.rings(); });
  module.def("used_devices", used_devices);
  module.def(
      "set_alarm", [](uint64_t tick, uint64_t snooze, double seconds) { alarm.set(tick, snooze, seconds); },
      "tick"_a = 0, "snooze"_a = 0, "seconds"_a = 0);
  module.def("set_band", [](int device, size_t fall, size_t rise) { alarm.set_band(device, fall, rise); });
  module.def("is_in_band", [](int device) { return alarm.is_in_band(device); });
  module.def("true_up", [] {
    for (Source* source : accounts::sources()) source->true_up();
  });
  module.def("survey", survey_all);
  module.def("is_steady", accounts::is_steady);
  module.def("held_by", held_by);

  module.def("forget_lifetimes", [] {
    change_each_ledger([](Ledger& ledger) { ledger.forget_lifetimes(accounts::clock().now()); });
  });
  module.def("close_ledgers", [] { change_each_ledger([](Ledger& ledger) { ledger.switch_off(); }); });
}

}  // namespace lowtide::bindings
