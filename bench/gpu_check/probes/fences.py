"""What a fence over the context covers, and what it holds up."""

import threading
import time
from collections.abc import Iterator

from gpu_check.probes.driver import Driver
from gpu_check.probes.signals import DEFAULT_STREAM, Signals, happens_within, load_signals

_PATIENCE_SECONDS = 0.3  # for work that takes microseconds unless it is blocked
_HOLD_SECONDS = 2.0


def behind_a_receive() -> Iterator[tuple[str, object]]:
    """One stream waits for the host, as a posted receive does. Then comes a fence, and then the "send"."""
    driver = Driver()
    yield "has_fence", driver.has("cuCtxRecordEvent")
    if not driver.has("cuCtxRecordEvent"):
        return
    signals, receiver, fence = load_signals(driver), driver.stream(), driver.event()
    senders = {"the default stream": DEFAULT_STREAM, "a side stream": driver.stream()}
    for stream in (receiver, *senders.values()):  # A stream's first launch may set it up, and wait.
        signals.mark(stream)
    driver.must("cuCtxSynchronize")

    later_work = {}
    for name, sender in senders.items():
        with signals.holding(receiver, _HOLD_SECONDS):
            runs = {"runs_without_fence": _runs(signals, sender)}
        with signals.holding(receiver, _HOLD_SECONDS):
            driver.must("cuEventRecord", driver.event(), receiver)
            runs["runs_after_event"] = _runs(signals, sender)
        with signals.holding(receiver, _HOLD_SECONDS):
            driver.must("cuCtxRecordEvent", driver.context, fence)
            runs["runs_after_fence"] = _runs(signals, sender)
        later_work[name] = runs
    yield "later_work", later_work

    with signals.holding(receiver, _HOLD_SECONDS):
        driver.must("cuCtxRecordEvent", driver.context, fence)
        yield "returns_at_once", signals.is_holding()
        yield "passes_early", _passes(driver, fence) and signals.is_holding()
    yield "passes_afterwards", _passes(driver, fence)


def beside_a_wait() -> Iterator[tuple[str, object]]:
    """The same, with a thread that waits for the device in the fence's place."""
    driver = Driver()
    signals, receiver, sender = load_signals(driver), driver.stream(), driver.stream()
    for stream in (receiver, sender):
        signals.mark(stream)
    driver.must("cuCtxSynchronize")

    def wait() -> None:
        driver.make_current()
        driver.must("cuCtxSynchronize")

    waiter = threading.Thread(target=wait)
    with signals.holding(receiver, _HOLD_SECONDS):
        waiter.start()
        time.sleep(_PATIENCE_SECONDS)
        yield "later_work_runs", _runs(signals, sender)
        yield "returns_early", not waiter.is_alive() and signals.is_holding()
    waiter.join()


def across_cards() -> Iterator[tuple[str, object]]:
    """The second card runs a kernel, and a stream of the first has nothing queued but a wait for it."""
    first = Driver(0)
    yield "has_fence", first.has("cuCtxRecordEvent")
    if not first.has("cuCtxRecordEvent"):
        return
    waiter, fence = first.stream(), first.event()
    second = Driver(1)
    signals, worker, done = load_signals(second), second.stream(), second.event()
    for name, waits in (("passes_with_no_wait", False), ("passes_early", True)):
        with signals.holding(worker, _HOLD_SECONDS):
            second.must("cuEventRecord", done, worker)
            first.make_current()
            if waits:
                first.must("cuStreamWaitEvent", waiter, done, 0)
            first.must("cuCtxRecordEvent", first.context, fence)
            returned = signals.is_holding()
            yield name, _passes(first, fence) and signals.is_holding()
            second.make_current()
    yield "returns_at_once", returned
    first.make_current()
    yield "passes_afterwards", _passes(first, fence)


def _runs(signals: Signals, stream: int) -> bool:
    # An event after the kernel could itself queue behind the receive, so the kernel reports for itself.
    signals.mark(stream)
    return happens_within(_PATIENCE_SECONDS, signals.is_marked) and signals.is_holding()


def _passes(driver: Driver, fence: int) -> bool:
    return happens_within(_PATIENCE_SECONDS, lambda: driver.has_passed(fence))
