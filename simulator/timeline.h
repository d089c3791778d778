// What the host may assume about queued work, as vector clocks over streams.
//
// Each operation takes the next tick of one count. It finishes `lag` ticks later, or `lag_time` later, or
// when the host waits for it. Once the modelled clock has started, that clock takes the place of `lag_time`.
// Finished work is forgotten, so memory follows what is in flight.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "clock.h"
#include "meter.h"

namespace lowtide::sim {

class Timeline {
 public:
  using Tick = uint64_t;
  struct Lane;
  // One stream's queue. It outlives the stream for as long as its work runs.
  using LaneRef = std::shared_ptr<Lane>;

  struct Mark {
    LaneRef lane;
    Tick tick;
    double end;  // in modelled time
  };
  // A moment in the order of work: the newest operation of each lane that comes first, sorted by lane.
  using Point = std::vector<Mark>;

  Timeline(uint64_t lag, std::chrono::milliseconds lag_time, Clock& clock, Hazards& hazards);
  ~Timeline();

  static LaneRef new_lane(int device);
  // Changes whenever now(lane) gains something.
  static uint64_t revision(const LaneRef& lane);

  void enqueue(const LaneRef& lane, const Load& load = {});
  // The lane's newest operation reads or writes `range`.
  void access(const LaneRef& lane, Range range, bool writes);
  // `range` is about to lose its memory.
  void retire(Range range);
  void block(const LaneRef& lane);
  static void unblock(const LaneRef& lane);

  Point now(const LaneRef& lane) const;
  Point all_of(int device);
  void merge(Point& into, const Point& from) const;
  void order_after(const LaneRef& lane, const Point& point);
  // When the work before `point` will have ended, in modelled time. Never before the host's present.
  double end_of(const Point& point);

  bool poll(const Point& point);
  void wait(const Point& point);
  // As wait, but work that only other threads have blocked is really waited for. `pause` lets them run, and
  // says whether to go on waiting.
  void wait_for_other_threads(const Point& point, const std::function<bool()>& pause);
  void finish();
  size_t stalls() const { return stalls_; }

 private:
  using WallClock = std::chrono::steady_clock;
  struct Access {
    Range range;
    Mark mark;
    bool writes;
  };
  struct Deadline {
    WallClock::time_point when;
    Tick tick;
  };

  static bool held(const Lane& lane, Tick tick);
  static bool stuck(const Point& point);
  static bool stuck_by_this_thread(const Point& point);
  void end_wait(const Point& point);
  static Mark newest(const LaneRef& lane);
  bool running(const Mark& mark) const;
  bool finished(const Point& point) const;
  void keep_newest_running(Point& sorted) const;
  void list_as_busy(const LaneRef& lane);
  void forget_idle_lanes();
  void forget_finished_accesses();
  void let_time_pass();

  uint64_t lag_;
  std::chrono::milliseconds lag_time_;
  Clock& clock_;
  Hazards& hazards_;
  Tick ticks_ = 0;
  Tick horizon_ = 0;  // all work up to here has finished, unless it is blocked
  std::deque<Deadline> deadlines_;
  std::vector<LaneRef> busy_;
  size_t busy_limit_ = 0;
  std::vector<Access> accesses_;
  size_t access_limit_ = 0;
  int idle_polls_ = 0;
  size_t stalls_ = 0;
};

}  // namespace lowtide::sim
