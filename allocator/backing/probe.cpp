#include "backing/probe.h"

#include "backing/chunk_map.h"
#include "base/failures.h"
#include "driver/error.h"

namespace lowtide {
namespace {

Probe::Verdict try_one_chunk(driver::ChunkKind kind, size_t size) {
  Supply supply{.kind = kind, .readers = {kind.device}};
  const Finally afterwards([&] { supply.release(); });
  ChunkMap chunks(supply, size);
  const std::optional<Span> addresses = chunks.reserve(size, size);
  if (!addresses) throw DriverError("cuMemAddressReserve found no addresses");
  const bool works = supply.top_up(size, size) && chunks.map({addresses->begin, size});
  return works ? Probe::Verdict::kWorks : Probe::Verdict::kCardFull;
}

}  // namespace

Probe probe_virtual_memory(driver::Gpu& gpu) {
  Probe probe;
  const std::optional<driver::ChunkKind> advertised = driver::advertised_kind(gpu);
  if (!advertised) {
    probe.refusal = "the device does not support it";
    return probe;
  }
  const driver::ChunkKind best = *advertised;
  for (const driver::ChunkKind kind : {best,
                                       {best.device, false, best.shareable},
                                       {best.device, best.rdma, false},
                                       driver::ChunkKind{best.device, false, false}}) {
    try {
      probe.kind = kind;
      probe.granularity = driver::granularity(kind);
      probe.verdict = try_one_chunk(kind, probe.granularity);
      return probe;
    } catch (const DriverError& error) {
      probe.refusal = error.what();
    }
  }
  // A context that has met a sticky error refuses everything; that is the program's error, not a platform's.
  gpu.memory();
  return probe;
}

}  // namespace lowtide
