#include "tracker/ledger.h"

#include "base/failures.h"
#include "tracker/survey.h"

namespace lowtide {

void Ledger::switch_off() noexcept {
  clock_ = nullptr;
  accounts_.clear();
  sites_.clear();
}

void Ledger::on_host_out_of_memory() noexcept {
  if (is_on()) warn("the host is out of memory, so accounting is switched off. The job is not affected.");
  switch_off();
}

bool Ledger::add_accounts(Label label) noexcept {
  try {
    accounts_.resize(round_up(std::max(index_of(label), index_of({OwnerId::kScopes})) + 1, kPhases));
    return true;
  } catch (const std::exception&) {
    return on_host_out_of_memory(), false;
  }
}

void Ledger::enter_pass(Balance& balance) const {
  if (std::exchange(balance.changed_in_pass, passing_.pass) != passing_.pass)
    balance.largest_before = std::max(balance.largest_before, std::exchange(balance.largest, 0));
}

Balance& Ledger::changing(SiteId site) noexcept {
  Balance& balance = sites_[static_cast<size_t>(site)];
  if (prepare(balance)) enter_pass(balance);
  return balance;
}

void Ledger::credit_site(SiteId& site, size_t size) noexcept {
  const auto index = static_cast<size_t>(site);
  if (index >= sites_.size() && !succeeds([&] { sites_.resize(index + 1); })) {
    site = SiteId::kUnknown;
    return;
  }
  Balance& balance = changing(site);
  balance.now += {size, 1};
  note_size(balance, size);
}

void Ledger::on_refusal() noexcept {
  pass_.has_failed = true;
  const auto forget_this_pass = [&](Balance& each) {
    if (each.changed_in_pass == passing_.pass) each.largest = 0;
  };
  std::ranges::for_each(accounts_, forget_this_pass);
  std::ranges::for_each(sites_, forget_this_pass);
}

std::vector<OwnerId> Ledger::owners_in_pass() {
  std::vector<OwnerId> owners;
  for_each([&](Label label, const Account& account) {
    if (label.phase == Phase::kForward && account.changed_in_pass == passing_.pass)
      owners.push_back(label.owner);
  });
  return owners;
}

size_t Ledger::largest_before(Label label) const {
  const auto of = [&](const auto& balances, size_t index) -> size_t {
    if (index >= balances.size()) return 0;
    const Balance& it = balances[index];
    return std::max(it.largest_before, it.changed_in_pass != passing_.pass ? it.largest : 0);
  };
  // A line's smaller blocks had no site, but a module's history has them.
  const size_t by_line = of(sites_, static_cast<size_t>(label.site));
  return by_line != 0 || label.owner == OwnerId::kNone ? by_line : of(accounts_, index_of(label));
}

void Ledger::relabel(Tag& tag, Label label, size_t size) noexcept {
  if (!is_on() || (index_of(label) >= accounts_.size() && !add_accounts(label))) return;
  Account& from = debit(tag.label, size);
  Account& to = credit(label, size);
  if (tally_at_peak().counts(tag)) {
    from.before_change -= {size, 1};
    to.before_change += {size, 1};
  }
  change_kind(tag, label.kind, size);
  tag.label = label;
}

void Ledger::change_kind(Tag& tag, Kind kind, size_t size) noexcept {
  if (!is_on() || tag.label.kind == kind) return;
  peak_.change(tag, kind, size);
  pass_peak_.change(tag, kind, size);
  pass_.at_start.change(tag, kind, size);
  tally_.change(tag, kind, size);
  tag.label.kind = kind;
}

void Ledger::on_call(const Conditions& conditions, const TaggedBlock* input) {
  if (!is_on()) return;
  now_ = clock_->now();
  start_pass(conditions);
  start_observing(conditions.shape.elements());
  if (input == nullptr || input->tag.label.may_grow) return;
  // A slice of a data set that stays on the card is no cost of this pass.
  constexpr size_t kWidestElement = 16;
  if (input->size > kWidestElement * conditions.shape.elements() + kKiB) return;
  pass_.input_bytes = input->size;
  observe(accounts_[index_of(input->tag.label)], {input->size, 1});  // Its sizes would drown a trend.
}

void Ledger::on_step(bool by_optimizer) {
  if (!is_on()) return;
  now_ = clock_->now();
  pass_.has_step = by_optimizer;
  if (!pass_.has_call()) start_observing(0);
  start_pass({});
}

void Ledger::start_pass(const Conditions& conditions) {
  succeeds([&] { passes_.add(current_pass()); });
  pass_began_ = std::chrono::steady_clock::now();
  pass_peak_.reset(live_);
  peak_.keep(tally_);
  tally_.age();
  const bool has_call = conditions.model != OwnerId::kNone;
  pass_ = {conditions, clock_->read().number(), has_call ? 1U : 0U, 0, tally_};
  first_kind_[static_cast<size_t>(Phase::kOther)] = has_call ? Kind::kLoose : Kind::kOther;
}

void Ledger::start_observing(size_t input_elements) {
  passing_ = {passing_.pass + 1, now_, {}, {input_elements, passing_.inputs[0]}};
}

[[gnu::noinline]] void Ledger::observe(Account& account, Holding left_out) noexcept {
  enter_pass(account);
  Trend::Point point = passing_;
  ((point.level = account.now) -= account.may_grow) -= left_out;
  account.trend.observe(point);
}

Pass Ledger::current_pass() const {
  Pass pass = pass_;
  pass.at_peak = pass_peak_.tally(tally_);
  pass.ended = std::chrono::system_clock::now();
  pass.time = std::chrono::steady_clock::now() - pass_began_;
  return pass;
}

bool Ledger::has_seen(Phase phase) const {
  for (auto index = static_cast<size_t>(phase); index < accounts_.size(); index += kPhases) {
    if (accounts_[index].changed_after_peak != 0) return true;
  }
  return false;
}

void Ledger::reset_peak() {
  if (peak_.bytes() > at_earlier_peak_.total()) {
    at_earlier_peak_ = tally_at_peak();
    for (Account& account : accounts_) account.at_earlier_peak = at_peak(account);
    for (Balance& site : sites_) site.at_earlier_peak = at_peak(site);
  }
  peak_.reset(live_);
  ++peak_number_;
}

void Ledger::forget_lifetimes(Moment since) {
  since_ = since;
  for (Account& account : accounts_) {
    account.in_steps = account.in_calls = {};
    account.trend = {};
  }
}

// While anything grows, a small survey is always affordable, and keeps verdicts prompt. A job that is steady
// pays far less.
void Ledger::keep(std::shared_ptr<const Survey> survey, size_t blocks) {
  constexpr size_t kSmall = 4096;
  constexpr size_t kAllocationsForEach = 4;
  constexpr size_t kAllocationsForEachIfSteady = 32;
  const size_t entries = blocks + accounts_.size();
  survey_ = std::move(survey);
  survey_paid_at_ = tally_.newest() + kAllocationsForEach * minus_or_zero(entries, kSmall);
  steady_survey_paid_at_ = tally_.newest() + kAllocationsForEachIfSteady * entries;
  live_at_survey_ = live_;
  most_surveyed_ = std::max(most_surveyed_, live_);
}

std::shared_ptr<const Survey> Ledger::recent_survey() const {
  if (!is_on() || survey_ == nullptr || live_ > most_surveyed_ + most_surveyed_ / 16) return nullptr;
  const bool is_steady = survey_->leaks.empty() && live_ <= most_surveyed_ &&
                         (survey_->overage == 0 || live_ + survey_->overage / 2 > live_at_survey_);
  return tally_.newest() < (is_steady ? steady_survey_paid_at_ : survey_paid_at_) ? survey_ : nullptr;
}

bool Ledger::remembers(OwnerId owner) const {
  const size_t first = index_of({owner});
  for (size_t index = first; index < std::min(first + kPhases, accounts_.size()); ++index) {
    if (accounts_[index].now.blocks + at_peak(accounts_[index]).blocks + at_highest(accounts_[index]).blocks >
        0)
      return true;
  }
  return false;
}

void Ledger::forget(OwnerId owner) {
  const size_t first = index_of({owner});
  for (size_t index = first; index < std::min(first + kPhases, accounts_.size()); ++index)
    accounts_[index] = {};
}

}  // namespace lowtide
