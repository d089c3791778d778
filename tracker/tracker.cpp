#include "tracker/tracker.h"

namespace lowtide {

[[gnu::noinline]] bool Tracker::add_entry() noexcept {
  try {
    spare_.reserve(std::bit_ceil(entries_.size() + 1));
    entries_.emplace_back();
  } catch (const std::exception&) {
    return ledger_.on_host_out_of_memory(), false;
  }
  spare_.push_back(static_cast<Ticket>(entries_.size() - 1));
  return true;
}

inline void Tracker::prefetch(std::span<const Event> events) const {
  for (const Event& event : events) __builtin_prefetch(&entries_[event.ticket]);
  Label last;
  for (const Event& event : events) {
    // For a block that was born in this batch, the entry is out of date, which does no harm.
    const Label label = event.is_free() ? entries_[event.ticket].tag.label : event.label;
    if (label.owner != last.owner) ledger_.prefetch(last = label);
  }
}

[[gnu::noinline, gnu::flatten]] void Tracker::handle(std::span<const Event> events) noexcept {
  prefetch(events);
  for (const Event& event : events) {
    Entry& entry = entries_[event.ticket];
    entry.address = event.span.begin;
    if (event.is_free()) {
      ledger_.on_free(entry.tag, entry.size);
    } else {
      entry.size = event.span.size;
      entry.is_on_host = false;
      ledger_.on_allocate(entry.tag, event.label, entry.size);
    }
  }
}

TaggedBlock* Tracker::find(Address address) {
  catch_up();
  const Ticket ticket = index_(address);
  return ticket != kNoTicket ? &entries_[ticket] : nullptr;
}

std::vector<const TaggedBlock*> Tracker::blocks(bool only_on_host) {
  catch_up();
  std::vector<const TaggedBlock*> live;
  for (const Entry& entry : entries_) {
    if (entry.address != Address::kNull && (entry.is_on_host || !only_on_host)) live.push_back(&entry);
  }
  return live;
}

std::vector<TaggedBlock> Tracker::largest(size_t most, bool only_on_host) {
  std::vector<const TaggedBlock*> all = blocks(only_on_host);
  const auto end = all.begin() + static_cast<ptrdiff_t>(std::min(most, all.size()));
  std::ranges::partial_sort(all, end, std::greater(), [](const TaggedBlock* block) { return block->size; });
  std::vector<TaggedBlock> found;
  std::for_each(all.begin(), end, [&](const TaggedBlock* block) {
    Tag tag = ledger_.is_on() ? block->tag : Tag{};
    tag.label.kind = ledger_.tally().kind_of(tag);
    found.push_back({block->address, block->size, tag});
  });
  return found;
}

}  // namespace lowtide
