// The process's accounting: one clock and one table of owners for all devices' ledgers.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "process/source.h"
#include "tracker/label_stack.h"
#include "tracker/owners.h"
#include "tracker/survey.h"

namespace lowtide::accounts {

Clock& clock();
Owners& owners();

// Keeps an owner's name in the table.
class Owner {
 public:
  Owner() = default;
  explicit Owner(std::string_view name) : id_(owners().acquire(name)) {}
  Owner(Owner&& other) noexcept : id_(std::exchange(other.id_, std::nullopt)) {}
  Owner& operator=(Owner&& other) noexcept { return std::swap(id_, other.id_), *this; }
  ~Owner() {
    if (id_) owners().release(*id_);
  }

  OwnerId id() const { return id_.value_or(OwnerId::kNone); }

 private:
  std::optional<OwnerId> id_;
};

inline constexpr int kMaxDevices = 128;

void add_source(Source& source);
Source* find_source(int ordinal);  // or null
Source& source(int ordinal);       // It throws if the device has none.
std::vector<Source*> sources();
void forget_sources();  // in a forked child

// These move the clock, and tell every ledger.
void on_call(const Conditions& conditions, Address input, bool sets_the_pace);
void on_further_call();
void on_optimizer_step();
void on_manual_step(std::optional<int64_t> number);

std::shared_ptr<const Survey> survey(Source& source, std::optional<Moment> since = {});
// A survey takes time for each live block. So where there are many, this gives the last one until the program
// has done enough to pay for another, or holds much more.
std::shared_ptr<const Survey> recent_survey(Source& source);
// Whether a survey would find no growth, and change no sampling.
bool is_steady();

struct Held {
  size_t bytes = 0;
  OwnerId largest = OwnerId::kNone;
};
// What the owners that match a glob hold. A pattern that names a module covers everything under it.
Held held_by(Source& source, const std::string& pattern);

// Finds the calling thread's stack. It is called with no lock held, and never destroyed.
class SiteReader {
 public:
  virtual ~SiteReader() = default;

  // `node` is the mangled class of the autograd node that is running, or null. It must last for ever.
  virtual SiteId read(const char* node) = 0;
};
extern std::atomic<SiteReader*> site_reader;

// Reading a site takes as long as allocating. So it is done only for blocks that are large enough to matter
// when memory runs out, and for those as large as a suspect's whose site is not yet known.
extern std::atomic<size_t> least_sited;
void sample_suspects_from(size_t bytes);

// After a miss. On some devices it also notes the site, to learn which line put memory on the wrong one.
void on_growth(Source& source, size_t bytes, const char* node) noexcept;
extern std::atomic<uint64_t> samples_growth;  // a bit for each device
std::map<SiteId, size_t> growth_by_site(int device);

}  // namespace lowtide::accounts
