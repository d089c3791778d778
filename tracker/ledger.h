// One device's memory by owner, phase and kind. It observes, and never places.
#pragma once

#include <memory>
#include <vector>

#include "tracker/clock.h"
#include "tracker/lifetimes.h"
#include "tracker/passes.h"
#include "tracker/trend.h"

namespace lowtide {

// What the first iterations leave is the program setting itself up.
inline constexpr uint64_t kWarmUp = 5;

// What one module holds in one phase, or what one line holds.
struct Balance {
  Holding now;
  // Copied when the balance first changes after a peak, so a new peak costs one increment and not a pass over
  // all balances. The rest learn of a new pass in the same way.
  Holding before_change;
  uint64_t changed_after_peak = 0;
  uint64_t changed_in_pass = 0;
  // The largest block of that pass, and of the earlier ones that fitted.
  size_t largest = 0;
  size_t largest_before = 0;
  Holding at_earlier_peak;  // the highest that has been reset
};

struct alignas(kCacheLine) Account : Balance {
  Holding may_grow;
  Lifetimes in_steps;
  Lifetimes in_calls;
  Trend trend;
};

struct Survey;

class Ledger {
 public:
  // With no clock there is no ledger: every call does nothing.
  explicit Ledger(const Clock* clock) : now_(clock != nullptr ? clock->now() : Moment{}), clock_(clock) {}

  bool is_on() const { return clock_ != nullptr; }
  void switch_off() noexcept;
  void on_host_out_of_memory() noexcept;

  // Before an event of that label.
  [[gnu::always_inline]] void prefetch(Label label) const {
    if (index_of(label) >= accounts_.size()) return;
    const auto* account = reinterpret_cast<const char*>(&accounts_[index_of(label)]);
    for (size_t line = 0; line < sizeof(Account); line += kCacheLine) __builtin_prefetch(account + line);
  }

  void on_allocate(Tag& tag, const Label& label, size_t size) noexcept {
    if (!is_on() || (index_of(label) >= accounts_.size() && !add_accounts(label))) return;
    tag = {label, now_, tally_.newest() + 1};
    if (label.kind == Kind::kOther) tag.label.kind = first_kind_[static_cast<size_t>(label.phase)];
    note_size(credit(label, size), size);
    if (label.site != SiteId::kUnknown) [[unlikely]] {
      credit_site(tag.label.site, size);
    }
    tally_.add(tag, size);
    live_ += size;
    pass_.has_backward |= label.phase == Phase::kBackward;
    if (pass_peak_.raise(live_)) pass_.peak_set_by = label;
    if (peak_.raise(live_)) ++peak_number_;
  }

  void on_free(const Tag& tag, size_t size) noexcept {
    if (!is_on()) return;
    Account& account = debit(tag.label, size);
    if (tag.label.site != SiteId::kUnknown) [[unlikely]] {
      changing(tag.label.site).now -= {size, 1};
    }
    keep_peaks();
    tally_.remove(tag, size);
    live_ -= size;
    if (tag.label.may_grow || tag.born.step < since_.step || tag.born.call < since_.call) return;
    // When something made during set-up ends much later, that says nothing about what the loop makes.
    const bool is_from_set_up =
        tag.born.step < since_.step + kWarmUp && tag.born.call <= since_.call + kWarmUp;
    if (is_from_set_up && now_.call - tag.born.call > 4 * kWarmUp) return;
    const auto learn = [&](Account& from, size_t held) {
      from.in_steps.on_free(tag.born.step, now_.step, held);
      from.in_calls.on_free(tag.born.call, now_.call, held);
    };
    learn(account, account.now.blocks + 1);
    if (tag.label.is_scoped) learn(of_all_scopes(tag.label.phase), scoped_blocks_ + 1);
  }

  void on_spill(size_t on_host) noexcept { pass_.spilled = is_on() ? std::max(pass_.spilled, on_host) : 0; }
  void on_refusal() noexcept;

  // Moves a live block to another account or kind, also in the peaks that it was part of.
  void relabel(Tag& tag, Label label, size_t size) noexcept;
  void change_kind(Tag& tag, Kind kind, size_t size) noexcept;

  // One of these follows each move of the clock. Events are dated by the last.
  // `input` is the main input's block, if it is on this device.
  void on_call(const Conditions& conditions, const TaggedBlock* input);
  void on_step(bool by_optimizer);
  void on_further_call() { pass_.calls += pass_.has_call() ? 1 : 0; }

  // Null if the account has never been used.
  Account* find(Label label) {
    return index_of(label) < accounts_.size() ? &accounts_[index_of(label)] : nullptr;
  }
  // There is one as soon as any scope has had a block.
  Account& of_all_scopes(Phase phase) { return accounts_[index_of({OwnerId::kScopes, phase})]; }

  template <class Visit>
  void for_each(const Visit& visit) {
    for (size_t index = 0; index < accounts_.size(); ++index) visit(label_of(index), accounts_[index]);
  }

  // The modules whose forward memory has changed in this pass.
  std::vector<OwnerId> owners_in_pass();
  // By SiteId. Only large blocks have a site.
  const std::vector<Balance>& sites() const { return sites_; }
  // The largest block of the label's line, or else of its module, in an earlier pass that fitted.
  size_t largest_before(Label label) const;

  Holding at_peak(const Balance& account) const {
    return account.changed_after_peak == peak_number_ ? account.before_change : account.now;
  }
  // These two are of the whole run, whatever has been reset.
  Holding at_highest(const Balance& account) const {
    return has_been_higher() ? account.at_earlier_peak : at_peak(account);
  }
  const Tally& tally_at_highest() const { return has_been_higher() ? at_earlier_peak_ : tally_at_peak(); }
  const Tally& tally() const { return tally_; }
  const Tally& tally_at_peak() const { return peak_.tally(tally_); }
  Pass current_pass() const;
  uint64_t pass_number() const { return passing_.pass; }
  Passes& passes() { return passes_; }
  // Whether that phase has ever allocated on this device.
  bool has_seen(Phase phase) const;
  void reset_peak();

  // Starts learning lifetimes and trends afresh, from blocks born after `since`.
  void forget_lifetimes(Moment since);

  void keep(std::shared_ptr<const Survey> survey, size_t blocks);
  // The one that was kept, or null once another is due.
  std::shared_ptr<const Survey> recent_survey() const;

  // Whether the owner has memory now, or had at the peak; and clearing its accounts when it has not.
  bool remembers(OwnerId owner) const;
  void forget(OwnerId owner);

 private:
  static constexpr size_t kPhases = kPhaseNames.size();

  static size_t index_of(Label label) {
    return static_cast<size_t>(label.owner) * kPhases + static_cast<size_t>(label.phase);
  }
  static Label label_of(size_t index) {
    return {static_cast<OwnerId>(index / kPhases), static_cast<Phase>(index % kPhases)};
  }

  // Returns whether it is the first change in this pass.
  bool prepare(Balance& balance) const {
    if (balance.changed_after_peak != peak_number_) {
      balance.before_change = balance.now;
      balance.changed_after_peak = peak_number_;
    }
    return balance.changed_in_pass != passing_.pass;
  }

  Account& changing(Label label) {
    Account& account = accounts_[index_of(label)];
    if (prepare(account)) observe(account, {});
    return account;
  }
  Balance& changing(SiteId site) noexcept;
  // It clears the site if the host has no memory for it.
  void credit_site(SiteId& site, size_t size) noexcept;
  void enter_pass(Balance& balance) const;
  void note_size(Balance& balance, size_t size) const {
    if (size > balance.largest && !pass_.has_failed) balance.largest = size;
  }

  Account& credit(Label label, size_t size) {
    Account& account = changing(label);
    account.now += {size, 1};
    if (label.may_grow) account.may_grow += {size, 1};
    scoped_blocks_ += label.is_scoped ? 1 : 0;
    return account;
  }

  Account& debit(Label label, size_t size) {
    Account& account = changing(label);
    account.now -= {size, 1};
    if (label.may_grow) account.may_grow -= {size, 1};
    scoped_blocks_ -= label.is_scoped ? 1 : 0;
    return account;
  }

  bool has_been_higher() const { return at_earlier_peak_.total() > peak_.bytes(); }
  void keep_peaks() {
    pass_peak_.keep(tally_);
    peak_.keep(tally_);
  }

  void observe(Account& account, Holding left_out) noexcept;
  bool add_accounts(Label label) noexcept;
  void start_pass(const Conditions& conditions);
  void start_observing(size_t input_elements);

  std::vector<Account> accounts_;
  std::vector<Balance> sites_;
  size_t live_ = 0;
  size_t scoped_blocks_ = 0;
  Tally tally_;
  std::array<Kind, kPhases> first_kind_{Kind::kOther, Kind::kActivations, Kind::kActivations,
                                        Kind::kOptimizer};
  Peak peak_;
  Tally at_earlier_peak_;
  uint64_t peak_number_ = 1;
  Peak pass_peak_;
  Pass pass_;
  std::chrono::steady_clock::time_point pass_began_ = std::chrono::steady_clock::now();
  Trend::Point passing_;  // with no level
  Passes passes_;
  Moment now_;
  Moment since_;
  std::shared_ptr<const Survey> survey_;
  uint64_t survey_paid_at_ = 0;  // allocations
  uint64_t steady_survey_paid_at_ = 0;
  size_t live_at_survey_ = 0;
  size_t most_surveyed_ = 0;
  const Clock* clock_;
};

}  // namespace lowtide
