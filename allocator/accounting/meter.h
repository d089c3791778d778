// Keeps a device's counters, and tells its tracer what happens.
#pragma once

#include <map>

#include "accounting/statistics.h"
#include "accounting/trace.h"
#include "base/failures.h"

namespace lowtide {

// Snapshots show spilled blocks as in this pool, which no program can name.
inline constexpr PoolId kSpillPool{0, uint64_t{1} << 62};

// How an arena's memory is counted.
struct Category {
  Scale scale = Scale::kSmall;
  PoolId pool = {};
  bool is_plain = false;  // segments, not mapped chunks

  bool is_on_host() const { return pool == kSpillPool; }
};

struct Meter {
  void trace(TraceEvent::Action action, const Category& category, Span span, StreamId stream) const noexcept {
    if (tracer != nullptr) [[unlikely]] {
      tracer->on_event({action, span, stream, category.pool});
    }
  }

  // An arena has gained the span's memory, or is giving it up.
  void on_backing(bool gained, const Category& category, Span span, StreamId stream) noexcept {
    const auto change = [&](Counter& counter, size_t by) { gained ? counter.add(by) : counter.remove(by); };
    ++(gained ? statistics.events.growths : statistics.events.shrinks);
    if (category.is_on_host()) {
      change(statistics.spill_reserved_bytes, span.size);
    } else {
      statistics.update(category.scale, [&](Counters& counters) {
        change(counters.reserved_bytes, span.size);
        change(counters.fixed_segments, category.is_plain ? 1 : 0);
      });
    }
    if (category.pool != PoolId{} && !category.is_on_host()) {
      succeeds([&] {
        ScaledCounter& of_pool = reserved_by_pool[category.pool];
        change(of_pool.all, span.size);
        change(of_pool.by_scale[static_cast<size_t>(category.scale)], span.size);
      });
    }
    using enum TraceEvent::Action;
    trace(category.is_plain ? (gained ? kSegmentAllocate : kSegmentFree) : (gained ? kMap : kUnmap), category,
          span, stream);
  }

  template <class Visit>
  void for_each(const Visit& visit) {
    for (Counters* each : {&statistics.all, &statistics.by_scale[0], &statistics.by_scale[1]}) {
      for (const auto counter : Counters::kAll) visit(each->*counter);
    }
    const auto visit_scales = [&](ScaledCounter& scaled) {
      for (Counter* counter : {&scaled.all, &scaled.by_scale[0], &scaled.by_scale[1]}) visit(*counter);
    };
    visit_scales(split_blocks);
    visit_scales(split_bytes);
    for (auto& entry : reserved_by_pool) visit_scales(entry.second);
  }
  void reset_totals() {
    for_each([](Counter& counter) { counter.reset_totals(); });
    statistics.events = {};
  }

  // On the card.
  size_t live() const { return statistics.all.live_bytes.current() - statistics.spilled_bytes.current(); }
  size_t reserved() const { return statistics.all.reserved_bytes.current(); }

  DeviceStatistics statistics;
  Tracer* tracer = nullptr;
  std::map<PoolId, ScaledCounter> reserved_by_pool;
  // Free blocks in fixed segments that are partly in use. They are counted when asked for.
  ScaledCounter split_blocks;
  ScaledCounter split_bytes;
};

}  // namespace lowtide
