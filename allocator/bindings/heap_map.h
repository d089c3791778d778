// Which objects can lead to a block, and which only a dead cycle keeps.
#pragma once

#include <unordered_set>

#include "bindings/finalisers.h"

namespace lowtide::bindings {

// Spares the search for holders the objects that lead to nothing wanted. It maps outward from each object
// that it is asked about, and each object once. Unless it is thorough, it samples long containers, and takes
// at most about 0.1 s and 16 MiB in all.
class HeapMap {
 public:
  HeapMap(py::tuple classes, std::unordered_set<uintptr_t> ids, bool is_thorough)
      : classes_(std::move(classes)), ids_(std::move(ids)), is_thorough_(is_thorough) {}

  bool leads_nowhere(py::handle object) {
    if (!is_tracked(object.ptr()) || is_wanted(object.ptr())) return false;
    uint32_t number = numbers_.find(object.ptr());
    if (number == kNone && (is_thorough_ || (numbers_.size() < kMostObjects && work_ < kMostWork)))
      number = explore(object.ptr());
    return number != kNone && !leads_[number];
  }

  // Whether it may have ruled out a container by a sample.
  bool has_sampled() const { return has_sampled_; }

  // What only a cycle keeps, and leads to something wanted. Empty unless a wanted object itself is dead.
  // Unless it is thorough, it sees only cycles among the newest objects, and fewer after a search, which
  // has used most of the look's time.
  py::list dead() {
    ObjectNumbers newest;
    const size_t most = is_thorough_ ? SIZE_MAX : work_ == 0 ? kMostObjects : kMostObjects / 4;
    for_newest_objects([&](PyObject* object) { return newest.add(object) < most; });
    const std::vector<bool> alive = alive_among(newest);
    std::vector<py::object> found;
    bool has_wanted = false;
    for (uint32_t number = 0; number < newest.size() && !has_wanted; ++number)
      has_wanted = !alive[number] && is_wanted(newest[number]);
    for (uint32_t number = 0; number < newest.size() && has_wanted; ++number) {
      if (!alive[number] && !leads_nowhere(newest[number]))
        found.push_back(py::reinterpret_borrow<py::object>(newest[number]));
    }
    return py::cast(found);
  }

  // Leaves only the dead among the newest objects young, so that a young collection frees them however large
  // the heap is. Call lowtide_bring_young_objects_back after it. Returns their Finalisers, and those that are
  // wanted.
  py::tuple renew_dead(bool looks_far) const {
    ObjectNumbers newest;
    const size_t most = looks_far ? kMostObjects : lowtide_count_young_objects(kMostObjects) + kNearObjects;
    for_newest_objects([&](PyObject* object) { return newest.add(object) < most; });
    const std::vector<bool> alive = alive_among(newest);
    lowtide_set_young_objects_aside();
    std::vector<PyObject*> dead;
    for (uint32_t number = 0; number < newest.size(); ++number) {
      if (!alive[number]) dead.push_back(newest[number]);
    }
    for (PyObject* object : dead) PyObject_GC_UnTrack(object), PyObject_GC_Track(object);
    const auto is_dead = [&](PyObject* object) {
      const uint32_t number = newest.find(object);
      return number != kNone && !alive[number];
    };
    std::vector<py::handle> wanted;
    std::ranges::copy_if(dead, std::back_inserter(wanted), [&](PyObject* each) { return is_wanted(each); });
    return py::make_tuple(finalisers_of(std::move(dead), is_dead), wanted);
  }

 private:
  static constexpr uint32_t kNone = ObjectNumbers::kNone;
  static constexpr uint32_t kMostObjects = 400'000;   // Importing PyTorch makes under half as many.
  static constexpr uint32_t kNearObjects = 20'000;    // about what the middle generation holds
  static constexpr size_t kMostWork = 3'000'000;      // references followed
  static constexpr size_t kMostWorkAtOnce = 200'000;  // so that one large structure leaves some for the rest
  static constexpr size_t kSample = 4096;             // more than a module has names

  bool is_wanted(PyObject* object) const {
    return is_instance(object, classes_) ||
           (!ids_.empty() && ids_.contains(reinterpret_cast<uintptr_t>(object)));
  }

  uint32_t explore(PyObject* start) {
    const uint32_t first = numbers_.add(start);
    const size_t most_work = work_ + kMostWorkAtOnce;
    std::vector<std::pair<uint32_t, uint32_t>> edges;  // to and from, among the objects that are new
    std::vector<uint32_t> leading;
    for (uint32_t from = first; from < numbers_.size(); ++from) {
      PyObject* const object = numbers_[from];
      bool leads = work_ >= most_work || is_wanted(object);  // What is not explored may lead anywhere.
      const auto follow = [&](PyObject* referent, double /*stands_for*/) {
        ++work_;
        if (leads || !is_tracked(referent) || is_way_into_a_module(object, referent)) return;
        const uint32_t to = numbers_.find(referent);
        if (to < first) {
          leads = leads_[to];
        } else {
          edges.emplace_back(to != kNone ? to : numbers_.add(referent), from);
        }
      };
      if (!leads && !for_sampled_referents(object, kSample, follow)) {
        const bool may_be_sampled = !is_thorough_ && length_of(object) > 0;
        (may_be_sampled ? has_sampled_ : leads) = true;
      }
      leads_.push_back(leads);
      if (leads) leading.push_back(from);
    }
    if (!leading.empty()) std::ranges::sort(edges);
    while (!leading.empty()) {
      const uint32_t to = leading.back();
      leading.pop_back();
      for (auto edge = std::ranges::lower_bound(edges, std::pair(to, 0U));
           edge != edges.end() && edge->first == to; ++edge) {
        if (!leads_[edge->second]) leads_[edge->second] = true, leading.push_back(edge->second);
      }
    }
    return first;
  }

  // As the collector finds them. A reference that is not followed counts as one from outside, which errs
  // towards alive.
  std::vector<bool> alive_among(const ObjectNumbers& objects) const {
    std::vector<uint32_t> referrers(objects.size());
    std::vector<uint32_t> referents;
    std::vector<size_t> starts{0};
    size_t work = 0;
    for (uint32_t from = 0; from < objects.size(); ++from) {
      const size_t most = is_thorough_ ? SIZE_MAX : work < kMostWork ? kMostWorkAtOnce : 0;
      for_first_referents(objects[from], most, [&](PyObject* referent) {
        ++work;
        const uint32_t to = PyType_IS_GC(Py_TYPE(referent)) ? objects.find(referent) : kNone;
        if (to != kNone) ++referrers[to], referents.push_back(to);
      });
      starts.push_back(referents.size());
    }
    std::vector<bool> alive(objects.size());
    std::vector<uint32_t> pending;
    for (uint32_t root = 0; root < objects.size(); ++root) {
      if (!alive[root] && Py_REFCNT(objects[root]) != referrers[root])
        alive[root] = true, pending.push_back(root);
      while (!pending.empty()) {
        const uint32_t from = pending.back();
        pending.pop_back();
        for (size_t edge = starts[from]; edge < starts[from + 1]; ++edge) {
          if (const uint32_t to = referents[edge]; !alive[to]) alive[to] = true, pending.push_back(to);
        }
      }
    }
    return alive;
  }

  py::tuple classes_;
  std::unordered_set<uintptr_t> ids_;
  bool is_thorough_;
  bool has_sampled_ = false;
  size_t work_ = 0;
  ObjectNumbers numbers_;
  std::vector<bool> leads_;
};

}  // namespace lowtide::bindings
