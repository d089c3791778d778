#include "streams/deferred_frees.h"

#include <algorithm>
#include <utility>

namespace lowtide {

void DeferredFrees::note_use(Block* block, driver::Gpu& gpu, StreamHandle stream) {
  const StreamId id = identify(stream);
  std::vector<Use>& uses = uses_[block];
  if (std::none_of(uses.begin(), uses.end(),
                   [&](const Use& use) { return use.gpu == &gpu && use.id == id; })) {
    uses.push_back({&gpu, stream, id});
  }
}

void DeferredFrees::defer(Block* block, Epoch now, bool may_record) noexcept {
  // If even the host is out of memory, the block stays deferred for good: lost, but never shared.
  succeeds([&] {
    const std::vector<Use> uses = std::move(uses_.extract(block).mapped());
    awaited_[block] = uses.size();
    for (const Use& use : uses) {
      PerDevice& device = devices_[use.gpu];
      bool marked = false;
      succeeds([&] { marked = may_record && mark(block, use, device); });
      if (!marked) device.unmarked.emplace_back(now, block);
    }
  });
}

bool DeferredFrees::mark(Block* block, const Use& use, PerDevice& device) {
  const driver::ContextScope scope(*use.gpu);
  const bool reachable = identify(use.handle) == use.id;
  // An event recorded into a capture never finishes.
  if (reachable && driver::is_capturing(use.handle)) return false;
  // Looking at earlier ones here keeps their number, and the events', in step with the card.
  succeeds([&] { poll(device); });
  driver::Event event = device.events.record([&](driver::Event unrecorded) {
    // Where the handle means another thread's stream, only the whole context covers it.
    reachable ? driver::record_on_stream(unrecorded, use.handle)
              : driver::record_on_context(unrecorded, *use.gpu);
  });
  device.queues[use.id].push_back({event, block});
  return true;
}

void DeferredFrees::poll() {
  for (auto& [gpu, device] : devices_) {
    if (device.queues.empty()) continue;
    const driver::ContextScope scope(*gpu);
    poll(device);
  }
}

void DeferredFrees::poll(PerDevice& device) {
  for (auto entry = device.queues.begin(); entry != device.queues.end();) {
    std::deque<Marker>& queue = entry->second;
    while (!queue.empty() && driver::has_finished(queue.front().event)) {
      const Marker marker = queue.front();
      queue.pop_front();
      device.events.give_back(marker.event);
      one_use_ended(marker.block);
    }
    entry = queue.empty() ? device.queues.erase(entry) : std::next(entry);
  }
}

std::set<driver::Gpu*> DeferredFrees::awaited_devices() const {
  std::set<driver::Gpu*> gpus;
  for (const auto& [gpu, device] : devices_) {
    if (!device.queues.empty() || !device.unmarked.empty()) gpus.insert(gpu);
  }
  return gpus;
}

void DeferredFrees::on_fence_passed(driver::Gpu& gpu, Epoch safe) {
  const auto device = devices_.find(&gpu);
  if (device == devices_.end()) return;
  auto& unmarked = device->second.unmarked;
  for (; !unmarked.empty() && unmarked.front().first <= safe; unmarked.pop_front())
    one_use_ended(unmarked.front().second);
}

std::set<driver::Gpu*> DeferredFrees::users_of(Block* block) const {
  std::set<driver::Gpu*> gpus;
  for (const Use& use : uses_.at(block)) gpus.insert(use.gpu);
  return gpus;
}

void DeferredFrees::destroy_spare_events() noexcept {
  for (auto& entry : devices_) {
    if (entry.second.events.empty()) continue;
    succeeds([&] {
      const driver::ContextScope scope(*entry.first);
      entry.second.events.destroy_spare();
    });
  }
}

void DeferredFrees::one_use_ended(Block* block) {
  const auto entry = awaited_.find(block);
  if (--entry->second > 0) return;
  finished_.push_back(block);
  awaited_.erase(entry);
}

}  // namespace lowtide
