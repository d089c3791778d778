#include "process/accounts.h"

#include <fnmatch.h>

namespace lowtide::accounts {
namespace {

std::array<std::atomic<Source*>, kMaxDevices> all_sources;
std::atomic<int> source_limit{0};  // above every ordinal that has had one

std::atomic<size_t> least_large{kMiB};
std::atomic<size_t> least_suspect{kUnlimited};

struct Growths {
  Mutex mutex;
  std::map<int, std::map<SiteId, size_t>> by_device LOWTIDE_GUARDED_BY(mutex);
};

Growths& growths() {
  static auto* const instance = new Growths;
  return *instance;
}

template <class Tell>
void tell_trackers(const Tell& tell) {
  for (int ordinal = 0; ordinal < source_limit; ++ordinal) {
    if (Source* each = all_sources[ordinal]) each->with_tracker(tell);
  }
}

bool forget_everywhere(OwnerId owner) {
  bool is_remembered = false;
  tell_trackers([&](Tracker& tracker) { is_remembered |= tracker.ledger().remembers(owner); });
  if (!is_remembered) tell_trackers([&](Tracker& tracker) { tracker.ledger().forget(owner); });
  return !is_remembered;
}

}  // namespace

std::atomic<SiteReader*> site_reader{nullptr};
std::atomic<size_t> least_sited{kMiB};
std::atomic<uint64_t> samples_growth{0};

Clock& clock() {
  static auto* const instance = new Clock;
  return *instance;
}

Owners& owners() {
  static auto* const instance = new Owners(forget_everywhere);
  return *instance;
}

// One thread at a time adds them.
void add_source(Source& source) {
  all_sources.at(source.ordinal()) = &source;
  source_limit = std::max(source_limit.load(), source.ordinal() + 1);
}

Source* find_source(int ordinal) {
  return ordinal >= 0 && ordinal < kMaxDevices ? all_sources[ordinal].load() : nullptr;
}

Source& source(int ordinal) {
  if (Source* found = find_source(ordinal)) return *found;
  throw Error("This process has not used CUDA device " + std::to_string(ordinal) + ".");
}

std::vector<Source*> sources() {
  std::vector<Source*> found(all_sources.begin(), all_sources.begin() + source_limit);
  std::erase(found, nullptr);
  return found;
}

void forget_sources() { std::ranges::fill(all_sources, nullptr); }

void on_call(const Conditions& conditions, Address input, bool sets_the_pace) {
  if (sets_the_pace) clock().on_call();
  tell_trackers([&](Tracker& tracker) { tracker.ledger().on_call(conditions, tracker.find(input)); });
}

void on_further_call() {
  tell_trackers([](Tracker& tracker) { tracker.ledger().on_further_call(); });
}

void on_optimizer_step() {
  clock().on_optimizer_step();
  tell_trackers([](Tracker& tracker) { tracker.ledger().on_step(/*by_optimizer=*/true); });
}

void on_manual_step(std::optional<int64_t> number) {
  const uint64_t before = clock().now().step;
  clock().on_manual_step(number);
  if (clock().now().step != before)
    tell_trackers([](Tracker& tracker) { tracker.ledger().on_step(/*by_optimizer=*/false); });
}

std::shared_ptr<const Survey> survey(Source& source, std::optional<Moment> since) {
  return source.with_tracker([&](Tracker& tracker) {
    Ledger& ledger = tracker.ledger();
    const auto blocks = ledger.is_on() ? tracker.blocks() : std::vector<const TaggedBlock*>();
    auto found = std::make_shared<const Survey>(take_survey(ledger, blocks, clock().read(), since));
    if (!since) ledger.keep(found, blocks.size());
    return found;
  });
}

std::shared_ptr<const Survey> recent_survey(Source& source) {
  const auto kept = source.with_tracker([](Tracker& tracker) { return tracker.ledger().recent_survey(); });
  return kept != nullptr ? kept : survey(source);
}

bool is_steady() {
  const auto grows = [](const Leak& leak) { return leak.confidence != Confidence::kCache; };
  return least_suspect == kUnlimited && std::ranges::none_of(sources(), [&](Source* source) {
           return std::ranges::any_of(recent_survey(*source)->leaks, grows);
         });
}

Held held_by(Source& source, const std::string& pattern) {
  const auto covers = [&](const std::string& owner) {
    return pattern == owner || fnmatch(pattern.c_str(), owner.c_str(), FNM_NOESCAPE) == 0 ||
           fnmatch((pattern + ".*").c_str(), owner.c_str(), FNM_NOESCAPE) == 0;
  };
  Held held;
  for (const Usage& usage :
       source.with_tracker([](Tracker& tracker) { return usage_in(tracker.ledger()); })) {
    if (usage.now.bytes == 0 || !covers(owners().name_of(usage.label.owner))) continue;
    if (held.bytes == 0) held.largest = usage.label.owner;
    held.bytes += usage.now.bytes;
  }
  return held;
}

void sample_suspects_from(size_t bytes) {
  least_suspect = bytes;
  least_sited = std::min(minus_or_zero(bytes, kAlignment), least_large.load());  // A block is rounded up.
}

void on_growth(Source& source, size_t bytes, const char* node) noexcept {
  constexpr size_t kShareThatMatters = 128;
  succeeds([&] { least_large = std::max(kMiB, source.counters().reserved_bytes / kShareThatMatters); });
  sample_suspects_from(least_suspect);
  SiteReader* reader = site_reader;
  const int ordinal = source.ordinal();
  if (reader == nullptr || ordinal >= 64 || (samples_growth >> ordinal & 1) == 0) return;
  succeeds([&] {
    const SiteId site = reader->read(node);
    const Lock lock(growths().mutex);
    growths().by_device[ordinal][site] += bytes;
  });
}

std::map<SiteId, size_t> growth_by_site(int device) {
  const Lock lock(growths().mutex);
  return growths().by_device[device];
}

}  // namespace lowtide::accounts
