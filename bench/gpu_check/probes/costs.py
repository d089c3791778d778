"""What the driver's calls cost with Lowtide's own chunks, in microseconds."""

import statistics
import time
from collections.abc import Iterator
from ctypes import c_size_t, c_uint64

from gpu_check.probes import chunks
from gpu_check.probes.driver import MIB, READ_WRITE, ChunkKind, Driver
from gpu_check.probes.signals import DEFAULT_STREAM, load_signals
from gpu_check.probes.stopwatch import Call, Stopwatch

_REPEATS = 100
_RANGE_CHUNKS = 32
_RANGE_REPEATS = 15
_FENCE_STREAM_COUNTS = (1, 8, 64)
# Training in miniature: short kernels, which keep the card busy only if the host is ahead, then a long one.
_STRETCH_SECONDS = (*[0.0] * 32, 0.001)
_STRETCHES = 20
_WAIT_ROUNDS = 5
_SPARE_BYTES = 1024 * MIB  # for the driver's page tables, and for the chunks that are timed


def idle() -> Iterator[tuple[str, object]]:
    driver, kinds = chunks.start()
    yield "policy", chunks.policy_prices()
    for name, kind in kinds.items():
        yield name, _chunk_costs(driver, kind)
    yield "ranged", _ranged_costs(driver, kinds["large"])
    has_fence = driver.has("cuCtxRecordEvent")
    yield "wait", _wait_cost(driver) if has_fence else None
    yield "fence", _fence_costs(driver) if has_fence else None


def full_card(handles: int) -> Iterator[tuple[str, object]]:
    """Fills the card with at least this many handles if they fit, and leaves them for the exit to free."""
    driver, kinds = chunks.start()
    small, large = kinds["small"], kinds["large"]
    yield "policy", chunks.policy_prices()
    yield "empty", _chunk_costs(driver, large)
    room = driver.memory()[0] - _SPARE_BYTES
    # As many large chunks as leave room for enough small ones. A large card has enough without any.
    large_count = min(room // large.size, max(0, room - handles * small.size) // (large.size - small.size))
    small_count = (room - large_count * large.size) // small.size
    filling = {"large": _fill(driver, large, large_count), "small": _fill(driver, small, small_count)}
    yield "filling", filling
    yield "handles", large_count + small_count
    yield "full", _chunk_costs(driver, large)
    yield "exit_began", time.monotonic()  # One clock serves all processes.


def _opening(address: int, size: int, handle: c_uint64) -> tuple[Call, Call]:
    return ("cuMemMap", address, size, 0, handle, 0), ("cuMemSetAccess", address, size, READ_WRITE, 1)


def _fill(driver: Driver, kind: ChunkKind, count: int) -> dict[str, object]:
    watch, handle = Stopwatch(driver), c_uint64()
    base = driver.reserve(kind.size * (count + 1))
    for address in range(base, base + kind.size * count, kind.size):
        watch.time("cuMemCreate", ("cuMemCreate", handle, kind.size, kind.properties, 0))
        for call in _opening(address, kind.size, handle):
            watch.time(call[0], call)
    return {"count": count, "median": watch.medians(), "p90": watch.ninetieth_percentiles()}


def _chunk_costs(driver: Driver, kind: ChunkKind) -> dict[str, object]:
    """Each call alone, and the two ways to reclaim a chunk: moving it, and creating another in its place."""
    watch, handle, size = Stopwatch(driver), c_uint64(), kind.size
    base = driver.reserve(3 * size)
    first, second, third = range(base, base + 3 * size, size)
    create, release = ("cuMemCreate", handle, size, kind.properties, 0), ("cuMemRelease", handle)
    for _ in range(_REPEATS):
        for call in (create, *_opening(first, size, handle)):
            watch.time(call[0], call)
        watch.time("move", ("cuMemUnmap", first, size), *_opening(second, size, handle))
        watch.time("recreate", ("cuMemUnmap", second, size), release, create, *_opening(third, size, handle))
        watch.time("cuMemUnmap", ("cuMemUnmap", third, size))
        watch.time("cuMemRelease", release)
        watch.time("cuMemGetInfo", ("cuMemGetInfo_v2", c_size_t(), c_size_t()))
    return {"chunk_bytes": size, "median": watch.medians(), "p90": watch.ninetieth_percentiles()}


def _ranged_costs(driver: Driver, kind: ChunkKind) -> dict[str, dict[str, float]]:
    size, span = kind.size, kind.size * _RANGE_CHUNKS
    base = driver.reserve(span)
    addresses = range(base, base + span, size)
    handles = [driver.output("cuMemCreate", size, kind.properties, 0) for _ in addresses]
    ways = {"one by one": [(address, size) for address in addresses], "at once": [(base, span)]}
    watches = {way: Stopwatch(driver) for way in ways}
    for _ in range(_RANGE_REPEATS):
        for way, pieces in ways.items():
            for address, handle in zip(addresses, handles, strict=True):
                driver.must("cuMemMap", address, size, 0, handle, 0)
            watches[way].time(
                "cuMemSetAccess", *(("cuMemSetAccess", *each, READ_WRITE, 1) for each in pieces)
            )
            watches[way].time("cuMemUnmap", *(("cuMemUnmap", *each) for each in pieces))
    return {way: watch.medians() for way, watch in watches.items()}


def _wait_cost(driver: Driver) -> float:
    """How much longer a stretch of kernels takes when the host polls a fence before it queues the next."""
    signals, fence = load_signals(driver), driver.event()

    def microseconds_per_stretch(*, waiting: bool) -> float:
        start = time.perf_counter()
        for _ in range(_STRETCHES):
            for seconds in _STRETCH_SECONDS:
                signals.spin(DEFAULT_STREAM, seconds)
            if waiting:
                driver.must("cuCtxRecordEvent", driver.context, fence)
                while not driver.has_passed(fence):
                    time.sleep(0)
        driver.must("cuCtxSynchronize")
        return 1e6 * (time.perf_counter() - start) / _STRETCHES

    losses = [
        microseconds_per_stretch(waiting=True) - microseconds_per_stretch(waiting=False)
        for _ in range(_WAIT_ROUNDS)
    ]
    return round(statistics.median(losses), 2)


def _fence_costs(driver: Driver) -> dict[str, dict[str, float]]:
    """The context-wide fence as streams multiply, beside an ordinary event."""
    event = driver.event()
    streams: list[int] = []
    costs = {}
    for count in _FENCE_STREAM_COUNTS:
        streams += [driver.stream() for _ in range(count - len(streams))]
        watch = Stopwatch(driver)
        for _ in range(_RANGE_REPEATS):
            # The driver may pass over a stream that has had no work since the last fence.
            for stream in streams:
                watch.time("cuEventRecord", ("cuEventRecord", event, stream))
            watch.time("cuCtxRecordEvent", ("cuCtxRecordEvent", driver.context, event))
            watch.time("cuEventSynchronize", ("cuEventSynchronize", event))
            watch.time("cuEventQuery", ("cuEventQuery", event))
        costs[f"{count} streams"] = watch.medians()
    return costs
