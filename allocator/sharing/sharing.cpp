#include "sharing/sharing.h"

#include <unistd.h>

#include <algorithm>
#include <list>
#include <set>

#include "driver/error.h"
#include "sharing/mirror.h"
#include "sharing/server.h"

namespace lowtide::sharing {
namespace {

// A pointer that calls `close` when dropped, though not in a forked child, which cannot use the driver.
template <class Close>
std::shared_ptr<void> closed_by(Address address, Close close) {
  return {pointer_to(address), [close, opener = getpid()](void*) {
            if (getpid() == opener) succeeds(close);
          }};
}

// The chunks that this process has from others.
class Imports {
 public:
  // Never destroyed: tensors may be dropped during static destruction.
  static Imports& instance() {
    static auto* const imports = new Imports;
    return *imports;
  }

  std::shared_ptr<void> open(driver::Gpu& gpu, const Ticket& ticket) {
    const driver::ContextScope scope(gpu);
    const Lock lock(mutex_);
    auto entry = std::find_if(entries_.begin(), entries_.end(),
                              [&](const Entry& other) { return other.mirror.reflects(ticket); });
    if (entry == entries_.end()) entry = entries_.emplace(entries_.end(), ticket);
    Address address = Address::kNull;
    try {
      entry->mirror.open_to(gpu);
      for (driver::Gpu* peer : peers_[&gpu]) entry->mirror.open_to(*peer);
      entry->owners.insert(&gpu);
      address = entry->mirror.acquire(ticket);
    } catch (...) {
      if (entry->mirror.is_empty()) entries_.erase(entry);
      throw;
    }
    // Unlocked, since a pointer that cannot be made closes at once.
    return unlocked(mutex_, [&] {
      return closed_by(address, [this, &gpu, entry, memory = ticket.memory] { close(gpu, entry, memory); });
    });
  }

  void open_to_peer(driver::Gpu& reader, driver::Gpu& owner) {
    const Lock lock(mutex_);
    peers_[&owner].insert(&reader);
    for (Entry& entry : entries_) {
      if (!entry.owners.contains(&owner)) continue;
      const driver::ContextScope scope(owner);
      entry.mirror.open_to(reader);
    }
  }

 private:
  struct Entry {
    explicit Entry(const Ticket& ticket) : mirror(ticket) {}

    Mirror mirror;
    std::set<driver::Gpu*> owners;  // the devices that it was opened on
  };

  // If a wait fails the chunks stay mapped, since kernels may still be using them.
  void close(driver::Gpu& gpu, std::list<Entry>::iterator entry, Span memory) {
    const driver::ContextScope scope(gpu);
    const Lock lock(mutex_);
    unlocked(mutex_, [readers = entry->mirror.readers()] {
      for (driver::Gpu* reader : readers) reader->synchronize();
    });
    entry->mirror.release(memory);
    if (entry->mirror.is_empty()) entries_.erase(entry);
  }

  Mutex mutex_;
  std::list<Entry> entries_ LOWTIDE_GUARDED_BY(mutex_);
  std::map<driver::Gpu*, std::set<driver::Gpu*>> peers_ LOWTIDE_GUARDED_BY(mutex_);  // by owner
};

std::shared_ptr<void> open_plain(driver::Gpu& gpu, const driver::SegmentHandle& handle) {
  const driver::ContextScope scope(gpu);
  Address base = Address::kNull;
  try {
    base = driver::open_segment(handle);
  } catch (const DriverError& error) {
    throw Error(std::string("Lowtide cannot open a shared CUDA tensor. Its sender must be another process, "
                            "on this machine and still running. ") +
                error.what());
  }
  return closed_by(base, [&gpu, base] {
    gpu.synchronize();
    const driver::ContextScope closing(gpu);
    driver::close_segment(base);
  });
}

}  // namespace

Shared share(Device& device, const Backing& backing) {
  if (backing.chunk_size == 0) return share_plain(device.gpu(), backing.block.begin);
  if (!backing.shareable) {
    throw Error(
        "Lowtide cannot share this CUDA tensor, because the driver does not export mapped memory on this "
        "platform. Set LOWTIDE_CONF=mode:fixed, or send the tensor through the CPU.");
  }
  const Ticket ticket{.sender = serve(device),
                      .device = static_cast<uint64_t>(backing.device),
                      .region = backing.region,
                      .memory = backing.memory,
                      .chunk_size = backing.chunk_size,
                      .serial = backing.serial};
  return {encode(ticket), backing.block.begin - backing.memory.begin};
}

Shared share_plain(driver::Gpu& gpu, Address address) {
  const driver::ContextScope scope(gpu);
  // A sub-allocator's segment may be only part of what the driver allocated.
  const Address base = driver::segment_base(address);
  return {encode(driver::export_segment(base)), address - base};
}

std::shared_ptr<void> open(driver::Gpu& gpu, std::string_view handle) {
  const Handle decoded = decode(handle);
  const auto* ticket = std::get_if<Ticket>(&decoded);
  if (ticket == nullptr) return open_plain(gpu, std::get<driver::SegmentHandle>(decoded));
  // A mirror of this process's own region would put the chunks at two addresses.
  if (is_own(*ticket)) return {pointer_to(ticket->memory.begin), [](void*) {}};
  return Imports::instance().open(gpu, *ticket);
}

void open_to_peer(driver::Gpu& reader, driver::Gpu& owner) {
  Imports::instance().open_to_peer(reader, owner);
}

}  // namespace lowtide::sharing
