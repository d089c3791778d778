"""Tells the user of paging: at its start, once its cost has been measured, and if something stays behind."""

import ctypes
import dataclasses

from lowtide._analysis import spills
from lowtide._base.errors import SpillWarning
from lowtide._base.text import KINDS, counted, format_bytes, shortened
from lowtide._collecting import notices, sites
from lowtide._native import core, simulator
from lowtide._types.record import Finding
from lowtide._types.snapshot import Counters, Paging, Pass

# A warning comes again only for a size this many times as large, so a run has a few at most.
_GROWTH = 4
_LEAST_SIZE = 64 << 20  # Smaller sizes count as this one.
# Counts of steps that paged. The first ones also pin memory, and show the pager the order of uses.
_TIMED_FROM, _TIMED_TO = 2, 5

is_on = False
are_watched = False  # from the first spill on
standing: dict[tuple[str, int], Finding] = {}  # by sort and device


@dataclasses.dataclass
class _Watch:
    device: int
    spills: int = 0  # when last seen
    paged_steps: int = 0
    last_paged: int | None = None  # a step
    step: int | None = None
    quiet_steps: int = 0  # since anything went to host memory
    last_resort: int = 0  # bytes, at the last step
    largest: tuple[Paging, Pass] | None = None
    timed_from: tuple[int, Paging] | None = None  # with its step
    told: dict[str, int] = dataclasses.field(default_factory=dict)  # sizes, by sort

    def has_grown(self, sort: str, size: int) -> bool:
        return size >= _GROWTH * self.told.get(sort, 0)

    def tell(self, sort: str, size: int, text: str, *, aloud: bool) -> None:
        standing[sort, self.device] = Finding(f"spill {sort} {self.device}", "spill", text=text, bytes=size)
        if aloud:
            self.told[sort] = max(size, _LEAST_SIZE, self.told.get(sort, 0))
            notices.add(SpillWarning(text))


_watches: dict[int, _Watch] = {}


def on_spill() -> None:
    """Soon after each. Within a pass the warning waits for its end, when the cost is known."""
    global are_watched
    are_watched = True
    core.set_alarm()
    for counters in core.used_devices():
        if counters.device in _watches and _watches[counters.device].paged_steps:
            continue  # What moves between the steps of such a job is no news.
        if not (current := core.current_pass(counters.device)).calls or not core.is_tagging():
            _note(counters, current)
    notices.give()


def at_exit() -> None:
    for counters in core.used_devices():
        _note(counters, core.current_pass(counters.device))
    notices.give()


def review(step: int) -> None:
    for counters in core.used_devices() if are_watched else ():
        if last := core.last_pass_that_spilled(counters.device):
            _note(counters, last)
        watch = _watches.get(counters.device)
        if watch and watch.step != step:
            watch.step, watch.quiet_steps = step, watch.quiet_steps + 1
            _check_lingering(watch, counters.spilled)
            _find_new_weights(watch)


def _find_new_weights(watch: _Watch) -> None:
    """Weights that were converted or replaced are not known to the pager, and come to the last resort."""
    from lowtide._tagging import parameters  # It imports torch.

    last_resort = core.paging_summary(watch.device).last_resort
    if last_resort > watch.last_resort:
        parameters.claim_those_of_called_modules()
    watch.last_resort = last_resort


def _note(counters: Counters, paged: Pass) -> None:
    watch = _watches.setdefault(counters.device, _Watch(counters.device))
    if counters.spills == watch.spills:
        return
    watch.spills, watch.quiet_steps = counters.spills, 0
    paging = core.paging_summary(watch.device)
    if paged.calls:
        _note_step(watch, paging, paged)
    elif not watch.paged_steps:
        sort, size = "outside a step", paging.on_host
        watch.tell(sort, size, spills.outside_a_step(watch.device, paging), aloud=watch.has_grown(sort, size))


def _note_step(watch: _Watch, paging: Paging, paged: Pass) -> None:
    if paged.step == watch.last_paged:
        return
    watch.paged_steps, watch.last_paged = watch.paged_steps + 1, paged.step
    if watch.paged_steps == _TIMED_FROM:
        watch.timed_from = paged.step, paging
    waits = _waits(watch, paging, paged.step)
    is_news = watch.has_grown("step", paging.on_host) or (bool(waits) and watch.paged_steps == _TIMED_TO)
    if watch.largest is None or paging.on_host > watch.largest[0].on_host:
        watch.largest = paging, paged
    elif not is_news and watch.paged_steps.bit_count() != 1:  # The finding is renewed ever more rarely.
        return
    paging, paged = watch.largest
    sentences = [spills.in_a_step(watch.device, paging, paged)]
    if not waits or paging.last_resort:  # Slow kernels are no waits.
        sentences.append(spills.time_of_step(paged, core.fitted_passes(watch.device)))
    if waits:
        sentences.append(spills.time_of_waits(waits))
        if spills.would_checkpointing_be_faster(paging, paged, waits) and not _is_checkpointing(watch.device):
            sentences.append("Fix: Use activation checkpointing, which would be faster than the bus.")
    watch.tell("step", paging.on_host, " ".join(sentences), aloud=is_news)


def _waits(watch: _Watch, paging: Paging, step: int) -> spills.Waits | None:
    if watch.timed_from is None or watch.paged_steps < _TIMED_TO:
        return None
    first, before = watch.timed_from
    waited, elapsed = paging.waited - before.waited, paging.elapsed - before.elapsed
    # Without its modelled clock, the simulator makes up the time between events.
    if elapsed <= 0 or (simulator.active() and not simulator.function("host_seconds", ctypes.c_double)()):
        return None
    count = watch.paged_steps - _TIMED_FROM
    return spills.Waits(max(count, step - first), count, waited, waited / elapsed, simulator.active())


def _is_checkpointing(device: int) -> bool:
    return any(sites.numbered(site).is_checkpointed for site in core.sites_at_highest(device))


def _check_lingering(watch: _Watch, spilled: int) -> None:
    """Whatever can be paged has come back by now, if it is in use or the card has room."""
    said = standing.get(("lingering", watch.device))
    if not spilled:
        standing.pop(("lingering", watch.device), None)
    if not spilled or watch.quiet_steps <= spills.STEPS_TO_LINGER + 1 or (said and said.bytes == spilled):
        return
    if by_owner := spills.lingering(core.spilled_blocks(watch.device), core.read_clock()):
        (kind, owner, site), size = by_owner.most_common(1)[0]
        where = f", allocated at {line}" if (line := sites.numbered(site).short) else ""
        text = (
            f"{format_bytes(by_owner.total())} of cuda:{watch.device}'s tensors stays in host memory, which "
            f"slows any kernel that uses it. Of {counted(len(by_owner), 'owner')}, the largest is "
            f"{shortened(owner)}, with {format_bytes(size)} of {KINDS[kind]}{where}. A `.clone()` made while "
            "the card has room is on the card."
        )
        watch.tell("lingering", spilled, text, aloud=watch.has_grown("lingering", spilled))
