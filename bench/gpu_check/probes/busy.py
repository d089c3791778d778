"""Which of the driver's memory calls wait for a running kernel."""

from collections import Counter
from collections.abc import Iterator
from ctypes import c_size_t, c_uint64

from gpu_check.probes import chunks
from gpu_check.probes.driver import READ_WRITE, ChunkKind
from gpu_check.probes.signals import DEFAULT_STREAM, load_signals
from gpu_check.probes.stopwatch import Call, Stopwatch

_HOLD_SECONDS = 0.15  # far longer than any of the calls takes on an idle card
_REPEATS = 3  # A majority decides, since the host may be descheduled for as long.


def during_kernel() -> Iterator[tuple[str, object]]:
    """The kernel runs on the default stream, as training does, and uses none of the memory."""
    driver, kinds = chunks.start()
    signals = load_signals(driver)
    for name, kind in kinds.items():
        watch = Stopwatch(driver)
        outlasted: Counter[str] = Counter()
        for _ in range(_REPEATS):
            for call in _calls(kind):
                label = call[0].removesuffix("_v2")
                with signals.holding(DEFAULT_STREAM, _HOLD_SECONDS):
                    watch.time(label, call)
                    outlasted[label] += not signals.is_holding()
        waited = [label for label, count in outlasted.items() if 2 * count > _REPEATS]
        yield name, {"microseconds": watch.medians(), "waited": waited}


def _calls(kind: ChunkKind) -> Iterator[Call]:
    """To be made in this order, since each uses what the earlier ones answered."""
    address, handle, size = c_uint64(), c_uint64(), kind.size
    yield "cuMemAddressReserve", address, size, 0, 0, 0
    yield "cuMemCreate", handle, size, kind.properties, 0
    yield "cuMemMap", address, size, 0, handle, 0
    yield "cuMemSetAccess", address, size, READ_WRITE, 1
    yield "cuMemUnmap", address, size
    yield "cuMemRelease", handle
    yield "cuMemAddressFree", address, size
    yield "cuMemAlloc_v2", address, size
    yield "cuMemFree_v2", address
    yield "cuMemGetInfo_v2", c_size_t(), c_size_t()
    yield ("cuCtxSynchronize",)
