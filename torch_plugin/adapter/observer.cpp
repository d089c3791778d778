#include "adapter/observer.h"

#include <c10/cuda/CUDAFunctions.h>

#include <deque>
#include <unordered_set>

#include "adapter/tagging.h"
#include "adapter/torch_versions.h"
#include "adapter/workspaces.h"
#include "base/flat_map.h"
#include "process/advisor.h"

namespace lowtide::adapter::observer {
namespace {

size_t size_of(int64_t bytes) { return static_cast<size_t>(bytes); }

// PyTorch tells of events with its own lock held, so this one is never held while calling PyTorch. PyTorch
// also holds its lock while it waits for the card, so the counters are kept from events.
class ObservedDevice final : public Source {
 public:
  ObservedDevice(int ordinal, const Clock* clock)
      : Source(ordinal, lock_, clock, [this](Address block) { return ticket_of(block); }), gpu_(ordinal) {}

  // With no size it is a free. PyTorch's lock orders the calls, so adding an event needs none.
  void note(Address block, size_t requested, Label label) noexcept {
    const size_t count = noted_.load(std::memory_order_relaxed);
    backlog_[count] = {block, requested, label};
    noted_.store(count + 1, std::memory_order_release);
    if (count + 1 == backlog_.size()) [[unlikely]] {
      start_backlog_afresh();
    }
  }

  void on_backing(bool gained, size_t bytes) {
    const Lock lock(lock_);
    ++events_;
    gained ? reserved_.add(bytes) : reserved_.remove(std::min(reserved_.current(), bytes));
  }

  void reset_peaks() {
    true_up();
    const Lock lock(lock_);
    catch_up();
    live_.reset_peak();
    reserved_.reset_peak();
    tracker_.ledger().reset_peak();
  }

  void on_out_of_memory() {
    const Lock lock(lock_);
    catch_up();
    note_shortage();
    tracker_.ledger().on_refusal();
  }

  // Adds the blocks from before the trace began. The snapshot is already out of date.
  void seed(const std::vector<native::SegmentInfo>& segments) {
    const Lock lock(lock_);
    catch_up();
    for (const native::SegmentInfo& segment : segments) {
      if (segment.device != ordinal()) continue;
      reserved_.add(segment.total_size);
      Address address{segment.address};
      for (const native::BlockInfo& block : segment.blocks) {
        if (block.allocated && !freed_while_seeding_->contains(address))
          add({address, block.requested_size, {}});
        address = address + block.size;
      }
    }
    freed_while_seeding_.reset();
  }

  void true_up() override {
    const uint64_t events = [&] { return Lock(lock_), catch_up(), events_; }();
    const c10::CachingDeviceAllocator::DeviceStats stats = native::getDeviceStats(index());
    fraction_ = native::getMemoryFraction(index());
    const Lock lock(lock_);
    catch_up();
    if (events_ != events) return;  // Another thread went on.
    live_.set(size_of(stats.allocated_bytes[0].current), size_of(stats.allocated_bytes[0].peak));
    reserved_.set(size_of(stats.reserved_bytes[0].current), size_of(stats.reserved_bytes[0].peak));
  }

  SourceCounters counters() override {
    SourceCounters counters;
    {
      const Lock lock(lock_);
      catch_up();
      counters = {{.live_bytes = live_.current(),
                   .peak_live_bytes = live_.peak(),
                   .reserved_bytes = reserved_.current(),
                   .peak_reserved_bytes = reserved_.peak()}};
      counters.allocations = allocations_;
      counters.highest_live = live_.highest();
      counters.highest_reserved = reserved_.highest();
    }
    counters.total = counters.highest_reserved > 0 ? gpu_.total_memory() : 0;
    return counters;
  }

  // No event says which memory PyTorch could release. Before an error it has released all that it can.
  CardUsage usage() override {
    const driver::CardMemory card = gpu_.memory();
    const Lock lock(lock_);
    catch_up();
    return {.total = card.total,
            .free = card.free,
            .allowed = fraction_ < 1 ? share_of(card.total, fraction_) : card.total,
            .reserved = reserved_.current(),
            .live = std::min(live_.current(), reserved_.current())};
  }

  bool counts_untracked_bytes() const override { return true; }

 private:
  struct Event {
    Address block = Address::kNull;
    size_t requested = 0;  // zero for a free
    Label label;
  };
  struct Known {
    Tracker::Ticket ticket = Tracker::kNoTicket;
    size_t size = 0;
  };

  c10::DeviceIndex index() const { return static_cast<c10::DeviceIndex>(ordinal()); }

  Tracker::Ticket ticket_of(Address block) {
    const Known* known = blocks_.find(block);
    return known != nullptr ? known->ticket : Tracker::kNoTicket;
  }

  [[gnu::noinline]] void start_backlog_afresh() noexcept {
    if (accounts::find_source(ordinal()) == nullptr) return noted_.store(0);  // in a forked child
    const Lock lock(lock_);
    catch_up();
    noted_ = handled_ = 0;
  }

  [[gnu::noinline, gnu::flatten]] void catch_up() noexcept override {
    constexpr size_t kAhead = 8;
    const size_t noted = noted_.load(std::memory_order_acquire);
    events_ += noted - handled_;
    for (size_t index = std::exchange(handled_, noted); index < noted; ++index) {
      if (index + kAhead < noted) blocks_.prefetch(backlog_[index + kAhead].block);
      const Event& event = backlog_[index];
      succeeds([&] { event.requested != 0 ? add(event) : remove(event); });
    }
  }

  void add(const Event& event) {
    ++allocations_;
    const size_t size = round_up(event.requested, kAlignment);
    const auto [known, is_new] = blocks_.find_or_add(event.block);
    if (!is_new) return;
    known = {tracker_.on_allocate({event.block, size}, event.label), size};
    live_.add(size);
  }

  void remove(const Event& event) {
    if (const std::optional<Known> known = blocks_.take(event.block)) {
      tracker_.on_free(known->ticket);
      live_.remove(std::min(live_.current(), known->size));
    }
    if (freed_while_seeding_) freed_while_seeding_->insert(event.block);
  }

  Mutex lock_;
  uint64_t events_ = 0;
  size_t handled_ = 0;
  std::atomic<size_t> noted_{0};
  std::array<Event, 4096> backlog_;
  driver::Gpu gpu_;
  FlatMap<Address, Known> blocks_;
  std::optional<std::unordered_set<Address>> freed_while_seeding_{std::in_place};
  uint64_t allocations_ = 0;
  Counter live_;
  Counter reserved_;
  std::atomic<double> fraction_{1};
};

ObservedDevice* observed(int ordinal) { return static_cast<ObservedDevice*>(accounts::find_source(ordinal)); }

// An error in backward is explained on an autograd thread, and raised on the thread that called backward.
class Explanations {
 public:
  void put(std::string text, bool is_in_backward) {
    const std::lock_guard lock(mutex_);
    if (is_in_backward && of_backward_.size() == kMost) of_backward_.pop_front();
    (is_in_backward ? of_backward_.emplace_back() : own()) = Numbered{++count_, std::move(text)};
  }

  // The newest, since C++ code catches some errors, whose explanations are never taken.
  std::string take() {
    const std::lock_guard lock(mutex_);
    Numbered newest = std::exchange(own(), {});
    if (of_backward_.empty() || of_backward_.back() < newest) return newest.second;
    newest = std::move(of_backward_.back());
    of_backward_.pop_back();
    return newest.second;
  }

 private:
  using Numbered = std::pair<uint64_t, std::string>;
  static constexpr size_t kMost = 64;

  static Numbered& own() {
    thread_local Numbered explanation;
    return explanation;
  }

  std::mutex mutex_;
  uint64_t count_ = 0;
  std::deque<Numbered> of_backward_;  // Several threads may each be running a backward pass.
};

Explanations& explanations() {
  static auto* const instance = new Explanations;
  return *instance;
}

constinit thread_local size_t refused_bytes = 0;

[[gnu::noinline]] void on_rare_trace(const native::TraceEntry& entry) noexcept {
  ObservedDevice* const device = observed(entry.device_);
  if (device == nullptr) return;  // in a forked child
  switch (entry.action_) {
    case native::TraceEntry::SEGMENT_ALLOC:
    case native::TraceEntry::SEGMENT_MAP:
      device->on_backing(/*gained=*/true, entry.size_);
      return accounts::on_growth(*device, entry.size_, running_node());
    case native::TraceEntry::SEGMENT_FREE:
    case native::TraceEntry::SEGMENT_UNMAP:
      return device->on_backing(/*gained=*/false, entry.size_);
    case native::TraceEntry::OOM:
      refused_bytes = entry.size_;
      return device->on_out_of_memory();
    default:
      return;
  }
}

[[gnu::noinline, gnu::flatten]] void on_allocate(ObservedDevice& device, Address block,
                                                 size_t bytes) noexcept {
  succeeds([&] { device.note(block, bytes, label_for(bytes, find_cublas_caller(bytes))); });
}

// So much of PyTorch runs between two events that each line of code here is a miss in the caches.
void on_trace(ObservedDevice& device, const native::TraceEntry& entry) noexcept {
  if (entry.action_ == native::TraceEntry::FREE_COMPLETED) return;
  if (entry.action_ == native::TraceEntry::FREE_REQUESTED) return device.note(Address{entry.addr_}, 0, {});
  if (entry.action_ == native::TraceEntry::ALLOC)
    return on_allocate(device, Address{entry.addr_}, entry.size_);
  on_rare_trace(entry);
}

// PyTorch has released its lock, and is about to throw.
void explain(int ordinal) {
  Advisor* const python = advisor;
  ObservedDevice* const device = observed(ordinal);
  if (python == nullptr || device == nullptr || refused_bytes == 0) return;
  device->true_up();
  const Refusal refusal{.requested = std::exchange(refused_bytes, 0), .card = device->usage()};
  const Failure failure{ordinal, refusal, Source::last_shortage(), current_label(), running_node()};
  explanations().put(python->explain(failure), failure.node != nullptr);
}

}  // namespace

void start() {
  const Clock* const clock = process::options().tagging ? &accounts::clock() : nullptr;
  const int count = static_cast<unsigned char>(c10::cuda::device_count());
  static std::array<ObservedDevice*, accounts::kMaxDevices> devices;
  for (int ordinal = 0; ordinal < count; ++ordinal)
    accounts::add_source(*(devices.at(ordinal) = new ObservedDevice(ordinal, clock)));
  native::attachAllocatorTraceTracker([](const native::TraceEntry& entry) {
    on_trace(*devices[static_cast<unsigned char>(entry.device_)], entry);
  });
  native::attachOutOfMemoryObserver(
      [](int64_t ordinal, auto...) { succeeds([&] { explain(static_cast<int>(ordinal)); }); });
  const std::vector<native::SegmentInfo> segments = native::snapshot().segments;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    observed(ordinal)->seed(segments);
    observed(ordinal)->true_up();
  }
}

void on_peak_reset(int device) {
  if (ObservedDevice* each = observed(device)) each->reset_peaks();
}

std::string take_explanation() { return explanations().take(); }

}  // namespace lowtide::adapter::observer
