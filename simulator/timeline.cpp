#include "timeline.h"

#include <algorithm>

namespace lowtide::sim {
namespace {

// Polling on and on, with no work queued between, is a wait.
constexpr int kPollsInAWait = 32;

// Lists are swept when they have doubled, which keeps the cost per operation constant.
size_t next_sweep(size_t size) { return 2 * size + 16; }

// Unlike std::thread::id, never given to a later thread.
uintptr_t thread_serial() {
  thread_local uintptr_t serial = fresh_handle();
  return serial;
}

bool lane_order(const Timeline::Mark& a, const Timeline::Mark& b) {
  return a.lane != b.lane ? a.lane < b.lane : a.tick > b.tick;
}

}  // namespace

struct Timeline::Lane {
  // Work from `first` on cannot finish while the gate, which belongs to a blocked lane, exists.
  struct Gate {
    uintptr_t thread = thread_serial();
  };
  struct Hold {
    std::weak_ptr<Gate> gate;
    Tick first;
  };

  int device = 0;
  Tick newest = 0;
  double newest_end = 0;
  double ready = 0;  // when all that the next operation follows will have ended
  Tick awaited = 0;  // the host has waited for everything up to here
  uint64_t revision = 0;
  Point after;  // work on other lanes that the next operation follows
  std::shared_ptr<Gate> gate;
  std::vector<Hold> holds;
  bool listed = false;

  void hold(const std::weak_ptr<Gate>& by, Tick first) {
    std::erase_if(holds, [](const Hold& old) { return old.gate.expired(); });
    auto same = [&](const Hold& old) { return old.gate.lock() == by.lock(); };
    if (std::none_of(holds.begin(), holds.end(), same)) holds.push_back({by, first});
  }

  bool follows(const Mark& mark) const {
    if (mark.lane.get() == this) return true;
    auto it =
        std::partition_point(after.begin(), after.end(), [&](const Mark& m) { return m.lane < mark.lane; });
    return it != after.end() && it->lane == mark.lane && it->tick >= mark.tick;
  }
};

Timeline::Timeline(uint64_t lag, std::chrono::milliseconds lag_time, Clock& clock, Hazards& hazards)
    : lag_(lag), lag_time_(lag_time), clock_(clock), hazards_(hazards) {}

// Lanes that waited for each other own each other.
Timeline::~Timeline() {
  for (const LaneRef& lane : busy_) lane->after.clear();
}

Timeline::LaneRef Timeline::new_lane(int device) {
  auto lane = std::make_shared<Lane>();
  lane->device = device;
  return lane;
}

uint64_t Timeline::revision(const LaneRef& lane) { return lane->revision; }

void Timeline::enqueue(const LaneRef& lane, const Load& load) {
  lane->newest = ++ticks_;
  lane->ready = lane->newest_end = clock_.schedule(lane->device, lane->ready, load);
  ++lane->revision;
  idle_polls_ = 0;
  if (ticks_ > lag_) horizon_ = std::max(horizon_, ticks_ - lag_);
  list_as_busy(lane);
  if (lag_time_.count() == 0 || clock_.started()) return;

  auto wall = WallClock::now();
  WallClock::time_point when = std::chrono::ceil<std::chrono::milliseconds>(wall) + lag_time_;
  if (deadlines_.empty() || deadlines_.back().when != when) {
    let_time_pass();
    deadlines_.push_back({when, ticks_});
  }
  deadlines_.back().tick = ticks_;
}

void Timeline::access(const LaneRef& lane, Range range, bool writes) {
  if (accesses_.size() >= access_limit_) forget_finished_accesses();
  auto races = [&](const Access& other) {
    return other.range.overlaps(range) && (writes || other.writes) && !lane->follows(other.mark) &&
           running(other.mark);
  };
  if (std::any_of(accesses_.begin(), accesses_.end(), races)) {
    hazards_.report(
        writes ? "a write races with work on another stream" : "a read races with a write on another stream",
        range);
  }
  accesses_.push_back({range, newest(lane), writes});
}

void Timeline::retire(Range range) {
  let_time_pass();
  auto in_use = [&](const Access& other) { return other.range.overlaps(range) && running(other.mark); };
  if (std::any_of(accesses_.begin(), accesses_.end(), in_use)) {
    hazards_.report("memory was taken from under work in flight", range);
  }
}

void Timeline::block(const LaneRef& lane) {
  enqueue(lane);
  if (lane->gate == nullptr) lane->gate = std::make_shared<Lane::Gate>();
  lane->hold(lane->gate, ticks_);
}

void Timeline::unblock(const LaneRef& lane) { lane->gate.reset(); }

Timeline::Point Timeline::now(const LaneRef& lane) const {
  Point point = lane->after;
  Mark own = newest(lane);
  point.insert(std::lower_bound(point.begin(), point.end(), own, lane_order), own);
  keep_newest_running(point);
  return point;
}

Timeline::Point Timeline::all_of(int device) {
  forget_idle_lanes();
  Point all;
  for (const LaneRef& lane : busy_) {
    if (lane->device != device) continue;
    all.push_back(newest(lane));
    for (const Mark& mark : lane->after) {
      if (mark.lane->device != device) all.push_back(mark);
    }
  }
  std::sort(all.begin(), all.end(), lane_order);
  keep_newest_running(all);
  return all;
}

void Timeline::merge(Point& into, const Point& from) const {
  auto middle = into.insert(into.end(), from.begin(), from.end());
  std::inplace_merge(into.begin(), middle, into.end(), lane_order);
  keep_newest_running(into);
}

void Timeline::order_after(const LaneRef& lane, const Point& point) {
  for (const Mark& mark : point) {
    if (mark.lane == lane) continue;
    lane->ready = std::max(lane->ready, mark.end);
    for (const Lane::Hold& hold : mark.lane->holds) {
      if (mark.tick >= hold.first && !hold.gate.expired()) lane->hold(hold.gate, ticks_ + 1);
    }
  }
  merge(lane->after, point);
  ++lane->revision;
  list_as_busy(lane);
}

double Timeline::end_of(const Point& point) {
  clock_.follow_wall_clock();
  double end = clock_.host();
  for (const Mark& mark : point) end = std::max(end, mark.end);
  return end;
}

bool Timeline::poll(const Point& point) {
  let_time_pass();
  if (finished(point)) return true;
  if (clock_.keeps_pace()) return false;
  if (stuck(point) || ++idle_polls_ < kPollsInAWait) return false;
  wait(point);
  return true;
}

void Timeline::wait(const Point& point) {
  let_time_pass();
  if (finished(point)) return;
  ++stalls_;
  end_wait(point);
}

void Timeline::wait_for_other_threads(const Point& point, const std::function<bool()>& pause) {
  if (!stuck(point) || stuck_by_this_thread(point)) return wait(point);
  ++stalls_;
  while (stuck(point) && pause()) {
  }
  end_wait(point);
}

void Timeline::finish() {
  horizon_ = ticks_;
  clock_.wait_for_everything();
}

void Timeline::end_wait(const Point& point) {
  if (stuck(point)) hazards_.report("the host waits for blocked work, and would never return");
  idle_polls_ = 0;
  clock_.wait_until(end_of(point));
  for (const Mark& mark : point) mark.lane->awaited = std::max(mark.lane->awaited, mark.tick);
}

bool Timeline::held(const Lane& lane, Tick tick) {
  return std::any_of(lane.holds.begin(), lane.holds.end(),
                     [&](const Lane::Hold& hold) { return tick >= hold.first && !hold.gate.expired(); });
}

bool Timeline::stuck(const Point& point) {
  return std::any_of(point.begin(), point.end(),
                     [](const Mark& mark) { return held(*mark.lane, mark.tick); });
}

bool Timeline::stuck_by_this_thread(const Point& point) {
  for (const Mark& mark : point) {
    for (const Lane::Hold& hold : mark.lane->holds) {
      std::shared_ptr<Lane::Gate> gate = hold.gate.lock();
      if (gate != nullptr && mark.tick >= hold.first && gate->thread == thread_serial()) return true;
    }
  }
  return false;
}

Timeline::Mark Timeline::newest(const LaneRef& lane) { return {lane, lane->newest, lane->newest_end}; }

// Work with no duration runs until the host's time moves on, so that its races are still seen.
bool Timeline::running(const Mark& mark) const {
  return (mark.tick > horizon_ && mark.tick > mark.lane->awaited && mark.end >= clock_.host()) ||
         held(*mark.lane, mark.tick);
}

bool Timeline::finished(const Point& point) const {
  return std::none_of(point.begin(), point.end(), [&](const Mark& mark) { return running(mark); });
}

void Timeline::keep_newest_running(Point& sorted) const {
  auto same_lane = [](const Mark& a, const Mark& b) { return a.lane == b.lane; };
  sorted.erase(std::unique(sorted.begin(), sorted.end(), same_lane), sorted.end());
  std::erase_if(sorted, [&](const Mark& mark) { return !running(mark); });
}

void Timeline::list_as_busy(const LaneRef& lane) {
  if (lane->listed) return;
  if (busy_.size() >= busy_limit_) forget_idle_lanes();
  lane->listed = true;
  busy_.push_back(lane);
}

void Timeline::forget_idle_lanes() {
  for (const LaneRef& lane : busy_) {
    keep_newest_running(lane->after);
    lane->listed = running(newest(lane)) || !lane->after.empty();
  }
  std::erase_if(busy_, [](const LaneRef& lane) { return !lane->listed; });
  busy_limit_ = next_sweep(busy_.size());
}

void Timeline::forget_finished_accesses() {
  std::erase_if(accesses_, [&](const Access& access) { return !running(access.mark); });
  access_limit_ = next_sweep(accesses_.size());
}

void Timeline::let_time_pass() {
  clock_.follow_wall_clock();
  if (deadlines_.empty()) return;
  auto wall = WallClock::now();
  for (; !deadlines_.empty() && deadlines_.front().when <= wall; deadlines_.pop_front()) {
    horizon_ = std::max(horizon_, deadlines_.front().tick);
  }
}

}  // namespace lowtide::sim
