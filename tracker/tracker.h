// One device's live blocks and its ledger, kept from an allocator's events.
#pragma once

#include <functional>

#include "tracker/backlog.h"
#include "tracker/survey.h"

namespace lowtide {

// It has no lock of its own, since events already come under the allocator's. They reach the ledger in
// batches, and before anything is read.
class Tracker {
 public:
  // An allocator keeps this with each block, which spares a second search at every free.
  using Ticket = uint32_t;
  static constexpr Ticket kNoTicket = UINT32_MAX;
  // Asks the allocator for the ticket of the live block at an address.
  using Index = std::function<Ticket(Address)>;

  // With no clock it keeps the blocks, and no ledger.
  Tracker(const Clock* clock, Index index) : index_(std::move(index)), ledger_(clock) {}

  Ticket on_allocate(Span span, Label label) noexcept {
    if (spare_.empty() && !add_entry()) return kNoTicket;
    const Ticket ticket = spare_.back();
    spare_.pop_back();
    if (backlog_.add(span, label, ticket)) catch_up();
    return ticket;
  }

  void on_free(Ticket ticket) noexcept {
    if (ticket == kNoTicket) return;
    spare_.push_back(ticket);
    if (backlog_.add(Span{}, Label{}, ticket)) catch_up();
  }

  void on_move(Ticket ticket, Address to, bool is_on_host, size_t all_on_host) noexcept {
    ledger().on_spill(is_on_host ? all_on_host : 0);
    if (ticket != kNoTicket) entries_[ticket].address = to, entries_[ticket].is_on_host = is_on_host;
  }

  // What these three return is valid until the next event.
  Ledger& ledger() { return catch_up(), ledger_; }
  // Null unless a tracked block begins there.
  TaggedBlock* find(Address address);
  std::vector<const TaggedBlock*> blocks(bool only_on_host = false);
  // Copies, largest first, with the kinds that users see.
  std::vector<TaggedBlock> largest(size_t most, bool only_on_host = false);

 private:
  struct alignas(kCacheLine) Entry : TaggedBlock {
    bool is_on_host = false;
  };
  struct Event {
    Span span;  // empty for a free
    Label label;
    Ticket ticket = kNoTicket;

    bool is_free() const { return span.begin == Address::kNull; }
  };

  bool add_entry() noexcept;
  void catch_up() noexcept {
    if (!backlog_.empty()) handle(backlog_.take());
  }
  void handle(std::span<const Event> events) noexcept;
  void prefetch(std::span<const Event> events) const;

  Index index_;
  std::vector<Entry> entries_;
  Ledger ledger_;
  std::vector<Ticket> spare_;  // It has room for every ticket, so a free cannot fail.
  Backlog<Event> backlog_;
};

}  // namespace lowtide
