"""Takes an error's snapshot. It is plain data, so it keeps none of the program's objects alive."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from lowtide._analysis.oom_context import OomContext
from lowtide._base import loading
from lowtide._collecting import outside, sites, spills
from lowtide._collecting.failures import groups, setup
from lowtide._collecting.holders import looks
from lowtide._native import core
from lowtide._tagging import parameters
from lowtide._torch import checks
from lowtide._types.snapshot import Failure, Group, Setup, Snapshot

_NO_CALL = 1 << 63


class _Look(NamedTuple):
    """What the last close look found."""

    setup: Setup = Setup()
    kinds: Mapping[int, str] = {}
    old_groups: Sequence[Group] = ()
    floor: int = 0


_last = _Look()


def take(failure: Failure, is_close_look: bool) -> Snapshot:
    global _last
    device, is_tagged = failure.device, core.is_tagging()
    lines = [each[::2] for each in failure.stack]
    is_wrapping = any(file.endswith("/deepspeed/__init__.py") for file, _ in lines)  # `initialize`
    is_loading = is_wrapping or (failure.phase == "other" and loading.is_loading(lines))
    kind = "parameters" if is_loading else "optimizer" if failure.phase == "optimizer" else None
    if is_tagged and is_close_look:
        parameters.claim_all()
        _last = _Look(*looks.take(lambda: setup.read(device, failure.stack, is_loading)))
    tally = core.tally(device)  # It has the kinds that were just claimed, unless other threads have gone on.
    if (tally.total, tally.newest) == (failure.tally.total, failure.tally.newest):
        current = replace(core.current_pass(device), has_failed=failure.current.has_failed)
        failure = replace(failure, tally=tally, current=current)
    snapshot = Snapshot(
        failure,
        sites.of(failure.stack),
        kind=kind or groups.kind_in_deepspeed(failure.stack) or "activations",
        is_tagged=is_tagged,
        is_observed=checks.is_observing,
        is_loading=is_loading,
        is_in_a_call=core.oldest_running_call() < _NO_CALL,
        may_spill=spills.is_on,
        spill_reserved=sum(each.spill_reserved for each in core.used_devices() if each.device == device),
        host_can_spare=core.host_can_spare(),
        least_outside=outside.lowest(device),
        fitted=tuple(core.fitted_passes(device)) if is_tagged else (),
        has_optimizer=core.has_optimizer(),
        is_close_look=is_close_look,
        setup=_last.setup,
    )
    found = groups.find(oom := OomContext(snapshot), _last.kinds)
    if is_close_look:
        _last = _last._replace(old_groups=[each for each in found if not each.is_young], floor=oom.floor)
    elif abs(oom.floor - _last.floor) < oom.noticeable:
        found = [*_last.old_groups, *(each for each in found if each.is_young)]
    return replace(snapshot, groups=tuple(sorted(found, key=lambda group: -group.bytes)))
