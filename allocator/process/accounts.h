// The process's accounting: one clock and one table of owners for all devices' ledgers.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "accounting/label_stack.h"
#include "diagnosis/explain.h"

namespace lowtide::accounts {

Clock& clock();
Owners& owners();

Survey survey(Device& device, std::optional<Moment> since = {});

// The refusal's explanation, or nothing if that fails.
std::string explain_out_of_memory(Device& device, const Refusal& refusal) noexcept;

// Finds the calling thread's site. It may take the GIL, so it is called with no lock held, and only for
// allocations of accounts that are suspect.
using SiteFinder = SiteId (*)();
extern std::atomic<SiteFinder> site_finder;  // null unless some account is being watched

// Told of misses on devices outside the mask, to learn which line put memory on the wrong one. It may take
// the GIL.
using GrowthObserver = void (*)(int device, size_t bytes);
void observe_growth(GrowthObserver observer, uint64_t ignored_devices);
void on_growth(int device, size_t bytes);

void sample_site(Device& device, Address block) noexcept;

}  // namespace lowtide::accounts
