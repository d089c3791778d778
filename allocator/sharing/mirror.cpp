#include "sharing/mirror.h"

#include <algorithm>

#include "driver/error.h"
#include "sharing/client.h"

namespace lowtide::sharing {
namespace {

Span reserve(size_t size) {
  if (const std::optional<Span> span = driver::reserve_addresses(size)) return *span;
  throw Error(
      "Lowtide cannot open a shared CUDA tensor: this process is out of addresses. Raise `ulimit -v`.");
}

void require_room(bool found) {
  if (!found) throw Error("CUDA out of memory. The card has no room to map a tensor from another process.");
}

}  // namespace

Mirror::Mirror(const Ticket& ticket)
    : sender_(ticket.sender),
      region_(ticket.region),
      chunk_size_(ticket.chunk_size),
      local_(reserve(ticket.region.size)) {}

Mirror::~Mirror() {
  insist([&] { driver::free_addresses(local_); });
}

bool Mirror::reflects(const Ticket& ticket) const {
  return ticket.sender == sender_ && ticket.region == region_ && ticket.chunk_size == chunk_size_;
}

void Mirror::open_to(driver::Gpu& reader) {
  if (std::find(readers_.begin(), readers_.end(), &reader) != readers_.end()) return;
  for (const auto& [there, slot] : slots_)
    require_room(driver::grant_access(here({there, slot.listing.size}), reader.ordinal()));
  readers_.push_back(&reader);
}

Address Mirror::acquire(const Ticket& ticket) {
  Span held{ticket.memory.begin, 0};
  try {
    while (held != ticket.memory) acquire_batch(ticket, held);
  } catch (...) {
    release(held);
    throw;
  }
  return here(held).begin;
}

bool Mirror::maps_any_of(Span there) const {
  const auto above = slots_.lower_bound(there.end());
  if (above == slots_.begin()) return false;
  const auto& [begin, slot] = *std::prev(above);
  return begin + slot.listing.size > there.begin;
}

// It asks even when every chunk is mapped already, since only the sender knows that they are still the same.
void Mirror::acquire_batch(const Ticket& ticket, Span& held) {
  Question question{.ticket = ticket, .first = held.size / chunk_size_};
  const size_t count = std::min(kBatch, ticket.places() - question.first);
  for (size_t index = 0; index < count; ++index) {
    question.wanted[index] = maps_any_of({ticket.place(question.first + index), chunk_size_}) ? 0 : 1;
  }
  const Batch batch = fetch(question);
  for (size_t index = 0; index < count; index = held.size / chunk_size_ - question.first) {
    const Listing& listing = batch.chunks[index];
    const Span there{held.end(), listing.size};
    if (there.size == 0 || there.size > ticket.memory.size - held.size)
      throw Error("Lowtide cannot open a shared CUDA tensor whose handle does not match its memory.");
    if (!maps_any_of(there))
      slots_.emplace(there.begin, Slot{map(there, batch.descriptors[index].number()), listing});
    const auto slot = slots_.find(there.begin);
    if (slot == slots_.end() || slot->second.listing != listing) {
      throw Error(
          "Lowtide cannot open a shared CUDA tensor while this process holds another that the sender has "
          "freed. Open each handle only once, and send the tensor again for more.");
    }
    ++slot->second.references;
    held.size += there.size;
  }
}

driver::Chunk Mirror::map(Span there, int descriptor) {
  const Span span = here(there);
  const driver::Chunk chunk = driver::import_chunk(descriptor);
  bool mapped = false;
  try {
    require_room(driver::map(span, chunk));
    mapped = true;
    for (const driver::Gpu* reader : readers_) require_room(driver::grant_access(span, reader->ordinal()));
  } catch (...) {
    if (mapped) insist([&] { driver::unmap(span); });
    insist([&] { driver::release_chunk(chunk); });
    throw;
  }
  return chunk;
}

void Mirror::release(Span memory) noexcept {
  for (auto slot = slots_.lower_bound(memory.begin); slot != slots_.end() && slot->first < memory.end();) {
    const auto current = slot++;
    if (--current->second.references > 0) continue;
    insist([&] { driver::unmap(here({current->first, current->second.listing.size})); });
    insist([&] { driver::release_chunk(current->second.chunk); });
    slots_.erase(current);
  }
}

}  // namespace lowtide::sharing
