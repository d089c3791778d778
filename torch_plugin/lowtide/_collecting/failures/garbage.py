"""Python collects cycles by the count of objects, not their size, so a few dead ones can fill a card."""

import gc
from types import BuiltinFunctionType, FunctionType, MethodType

import torch

from lowtide._analysis.oom_context import DOMINANT, LARGE
from lowtide._base import frames
from lowtide._base.errors import LeakWarning
from lowtide._base.text import format_bytes
from lowtide._collecting import holders, notices, sites, watch
from lowtide._collecting.failures.allowance import Allowance
from lowtide._collecting.holders import looks, tensors
from lowtide._native import core
from lowtide._types.snapshot import Counters, Failure

_RISE = 1 / 64  # of the card between checks, so that a real leak pays for only a few looks
_MOST_OVERHEAD = 1.5  # of reserved over live bytes, as when two blocks of 7 MiB take a segment of 20
_SECONDS_IN_GRAPHS = 0.1
_RECENT_PASSES = 32  # Older sorts of pass are unlikely to come next.

_in_vain = Allowance()


def collect(failure: Failure) -> bool:
    """Whether that freed memory on the device."""
    device, live = failure.device, failure.card.live
    looks.wait_for_others()
    if live - _live(device) < failure.requested:  # Otherwise other threads have let go meanwhile.
        _collect(device, failure.requested, f"full {sites.of(failure.stack).text or 'in an allocation'}")
    return _live(device) < live


def collect_ahead() -> None:
    """Under mode:observe no allocation is tried again, so this collects before a pass that might not fit."""
    for counters in core.used_devices():
        if not core.is_in_band(counters.device):
            _make_room(counters)


def _make_room(counters: Counters) -> None:
    device, live = counters.device, counters.live
    # Destroying a graph would end a capture.
    if not gc.isenabled() or not gc.get_threshold()[0] or torch.cuda.is_current_stream_capturing():
        return
    if core.current_pass(device).threads > 1:  # The rise is their work, and a look would stall them.
        return
    core.true_up()
    usable, recent = core.card(device).usable, core.fitted_passes(device, most=_RECENT_PASSES)
    needed = max((one.at_peak.total - one.at_start.total for one in recent), default=0)
    overhead = min(counters.highest_reserved / max(1, counters.highest_live), _MOST_OVERHEAD)
    if (lacking := live + needed - round((1 - LARGE) * usable / max(1, overhead))) > 0:
        _collect(device, lacking, "nearly full")
    core.set_band(device, int(DOMINANT * usable), int(_RISE * usable))


def _collect(device: int, wanted: int, state: str) -> None:
    holder = None
    with _in_vain.spending() as may_look:
        if may_look and not watch.has_named_cycles and (holder := holders.of_garbage()) is None:
            return
        before = _live(device)
        _free_dead(looks_far=False)
        if may_look and before - _live(device) < wanted:
            _free_dead(looks_far=True)
    if (collected := before - _live(device)) >= wanted:
        _in_vain.forgive()
        if watch.is_first_word_of_cycles():
            notices.add(
                LeakWarning(
                    f"cuda:{device} was {state}, with {format_bytes(collected)} held by "
                    f"{holder.text if holder else 'dead reference cycles'}. "
                    f"Lowtide collected them, and will again.\n  {holders.Role.CYCLE.value}"
                )
            )


def _free_dead(looks_far: bool) -> None:
    """A finaliser may need its own thread, or a lock that the failing one holds, so its object stays."""

    def renew() -> list[object]:
        with_code, dead = core.map_heap((tensors.TENSOR,), set(), False).renew_dead(looks_far)
        with_code += core.finalisers_of(tensors.in_graphs_of(dead, _SECONDS_IN_GRAPHS)) if dead else []
        return [each for each, callback in with_code if not _only_keeps_books(callback)]

    young, middle, _ = gc.get_count()
    try:
        spared = looks.take(renew)
        gc.collect(0)
        core.restore_collection_counts(young, middle)
        if spared:  # They stay garbage, and young, for the program's own collector.
            spared.append(spared)
            spared = []
            looks.take(lambda: bool(core.map_heap((), set(), False).renew_dead(looks_far)))
    finally:
        core.bring_young_objects_back()


def _only_keeps_books(callback: object) -> bool:
    """As that of a WeakSet does, on any thread."""
    function = callback.__func__ if type(callback) is MethodType else callback
    if type(function) is FunctionType:
        return frames.is_framework_file(function.__code__.co_filename)
    return type(function) is BuiltinFunctionType


def _live(device: int) -> int:
    return sum(each.live - each.spilled for each in core.used_devices() if each.device == device)
