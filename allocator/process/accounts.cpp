#include "process/accounts.h"

#include "process/process.h"

namespace lowtide::accounts {
namespace {

std::atomic<GrowthObserver> growth_observer{nullptr};
std::atomic<uint64_t> growth_ignored{0};

bool forget_everywhere(OwnerId owner) {
  const std::vector<Device*> devices = process::known_devices();
  for (Device* device : devices) {
    if (device->with_ledger([&](Ledger& ledger, BlockTable&) { return ledger.remembers(owner); }))
      return false;
  }
  for (Device* device : devices)
    device->with_ledger([&](Ledger& ledger, BlockTable&) { ledger.forget(owner); });
  return true;
}

}  // namespace

std::atomic<SiteFinder> site_finder{nullptr};

Clock& clock() {
  static auto* const instance = new Clock;
  return *instance;
}

Owners& owners() {
  static auto* const instance = new Owners(forget_everywhere);
  return *instance;
}

Survey survey(Device& device, std::optional<Moment> since) {
  return device.with_ledger([&](Ledger& ledger, BlockTable& table) {
    std::vector<const TaggedBlock*> blocks;
    if (ledger.is_on()) table.for_each([&](const Block& block) { blocks.push_back(&block); });
    return take_survey(ledger, blocks, clock().read(), since);
  });
}

std::string explain_out_of_memory(Device& device, const Refusal& refusal) noexcept {
  std::string text;
  succeeds([&] { text = explain(refusal, survey(device), owners()); });
  return text;
}

void observe_growth(GrowthObserver observer, uint64_t ignored_devices) {
  growth_ignored = ignored_devices;
  growth_observer = observer;
}

void on_growth(int device, size_t bytes) {
  const GrowthObserver observer = growth_observer;
  if (observer != nullptr && device < 64 && (growth_ignored >> device & 1) == 0) observer(device, bytes);
}

void sample_site(Device& device, Address address) noexcept {
  const bool wanted = device.with_ledger([&](Ledger& ledger, BlockTable& blocks) {
    const Block* block = blocks.find(address);
    Account* account = ledger.find(block->tag.label);
    if (account == nullptr) return false;
    SiteWatch& watch = account->watch;
    if (watch.samples_left == 0 || block->size < watch.smallest || block->size > watch.largest) return false;
    --watch.samples_left;
    return true;
  });
  const SiteFinder find_site = site_finder;
  if (!wanted || find_site == nullptr) return;
  const SiteId site = find_site();
  device.with_ledger([&](Ledger&, BlockTable& blocks) { blocks.find(address)->tag.label.site = site; });
}

}  // namespace lowtide::accounts
