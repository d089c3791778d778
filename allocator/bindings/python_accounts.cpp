// Accounting, for the Python package.
#include <fnmatch.h>

#include <cmath>

#include "bindings/answer.h"
#include "process/accounts.h"
#include "process/process.h"

namespace lowtide {
namespace {

// The Python package has the same numbers.
enum SurveyDetail { kWithOwners = 1, kWithBlocks = 2, kInWindow = 4 };

JsonObject account_json(Label label) {
  JsonObject object;
  object.add("owner", accounts::owners().name_of(label.owner)).add("phase", name_of(label.phase));
  return object;
}

JsonObject usage_json(const Usage& usage) {
  return account_json(usage.label)
      .add("bytes", usage.now.bytes)
      .add("blocks", usage.now.blocks)
      .add("overage", usage.overage)
      .add("bytes_at_peak", usage.at_peak.bytes)
      .add("blocks_at_peak", usage.at_peak.blocks);
}

JsonObject leak_json(const Leak& leak, bool with_blocks) {
  std::vector<uint64_t> addresses(with_blocks ? leak.some_blocks.size() : 0);
  for (size_t i = 0; i < addresses.size(); ++i) addresses[i] = bits(leak.some_blocks[i]);
  return account_json(leak.label)
      .add("owner_id", static_cast<uint32_t>(leak.label.owner))
      .add("confidence", static_cast<int>(leak.confidence))
      .add("bytes", leak.holding.bytes)
      .add("blocks", leak.holding.blocks)
      .add("first_step", leak.first_step)
      .add("last_step", leak.last_step)
      .add("bytes_per_step", std::max<size_t>(1, std::llround(leak.bytes_per_step)))
      .add("site", static_cast<int>(leak.label.site))
      .add("addresses", addresses);
}

JsonObject device_json(Device& device, int detail, std::optional<Moment> since) {
  const Survey survey = accounts::survey(device, since);
  std::vector<JsonObject> owners;
  std::vector<JsonObject> leaks;
  for (size_t i = 0; (detail & kWithOwners) != 0 && i < survey.usage.size(); ++i)
    owners.push_back(usage_json(survey.usage[i]));
  leaks.reserve(survey.leaks.size());
  for (const Leak& leak : survey.leaks) leaks.push_back(leak_json(leak, (detail & kWithBlocks) != 0));
  return JsonObject()
      .add("device", device.gpu().ordinal())
      .add("blocks", survey.blocks)
      .add("overage", survey.overage)
      .add("owners", owners)
      .add("leaks", leaks);
}

// A pattern that names a module covers everything under it.
bool covers(const std::string& pattern, const std::string& owner) {
  return pattern == owner || fnmatch(pattern.c_str(), owner.c_str(), FNM_NOESCAPE) == 0 ||
         fnmatch((pattern + ".*").c_str(), owner.c_str(), FNM_NOESCAPE) == 0;
}

}  // namespace

extern "C" {

// Negative if it failed.
int lowtide_acquire_owner(const char* name, size_t length) {
  int owner = -1;
  succeeds([&] { owner = static_cast<int>(accounts::owners().acquire({name, length})); });
  return owner;
}

void lowtide_release_owner(uint32_t owner) { accounts::owners().release(OwnerId{owner}); }

void lowtide_count_manual_step(const int64_t* number) {
  accounts::clock().on_manual_step(number != nullptr ? std::optional(*number) : std::nullopt);
}

const char* lowtide_survey(int detail, uint64_t since_step, uint64_t since_call) {
  return answer([&](JsonObject& object) {
    const auto since =
        (detail & kInWindow) != 0 ? std::optional(Moment{since_step, since_call}) : std::nullopt;
    std::vector<JsonObject> devices;
    for (Device* device : process::known_devices()) devices.push_back(device_json(*device, detail, since));
    const Clock::Reading clock = accounts::clock().read();
    object.add("step", clock.number())
        .add("steps", clock.now.step)
        .add("calls", clock.now.call)
        .add("devices", devices);
  });
}

// What was freed before a window says nothing about the code that runs in it.
void lowtide_open_window() {
  for (Device* device : process::known_devices()) {
    device->with_ledger(
        [](Ledger& ledger, BlockTable&) { ledger.forget_lifetimes(accounts::clock().now()); });
  }
}

// What the owners that match a pattern hold on each device, and the one that holds the most.
const char* lowtide_held_by(const char* pattern) {
  return answer([&](JsonObject& object) {
    std::vector<JsonObject> devices;
    for (Device* device : process::known_devices()) {
      std::vector<std::pair<size_t, OwnerId>> held;
      device->with_ledger([&](Ledger& ledger, BlockTable&) {
        ledger.for_each([&](Label label, const Account& account) {
          if (account.now.bytes > 0) held.emplace_back(account.now.bytes, label.owner);
        });
      });
      std::erase_if(held, [&](const auto& entry) {
        return !covers(pattern, accounts::owners().name_of(entry.second));
      });
      if (held.empty()) continue;
      size_t bytes = 0;
      for (const auto& entry : held) bytes += entry.first;
      const std::string largest =
          accounts::owners().name_of(std::max_element(held.begin(), held.end())->second);
      devices.push_back(
          JsonObject().add("device", device->gpu().ordinal()).add("bytes", bytes).add("largest", largest));
    }
    object.add("devices", devices);
  });
}

// Leaves a leak's site and holder where an out-of-memory error can quote them.
void lowtide_explain_leak(int device, uint32_t owner, int phase, const char* explanation) {
  succeeds([&] {
    process::device(device).with_ledger([&](Ledger& ledger, BlockTable&) {
      if (Account* account = ledger.find({OwnerId{owner}, static_cast<Phase>(phase)}))
        account->explanation = explanation;
    });
  });
}

// An optimizer's state belongs with the module that it is for, and is bounded however late it appears.
void lowtide_assign_optimizer_state(int device, uintptr_t address, uint32_t owner) {
  succeeds([&] {
    process::device(device).with_ledger([&](Ledger& ledger, BlockTable& blocks) {
      Block* block = blocks.find(Address{address});
      if (block == nullptr) return;
      ledger.relabel(block->tag, {OwnerId{owner}, Phase::kOptimizer, /*may_grow=*/true}, block->size);
    });
  });
}

void lowtide_switch_accounting_off() {
  accounts::site_finder = nullptr;
  for (Device* device : process::known_devices()) {
    device->with_ledger([](Ledger& ledger, BlockTable&) { ledger.switch_off(); });
  }
}

}  // extern "C"
}  // namespace lowtide
