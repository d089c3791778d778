"""`lowtide.report` and `lowtide.metrics`."""

import sys
import warnings
from collections.abc import Callable

from lowtide._analysis import forecast
from lowtide._analysis.report import Report, workspaces_remark
from lowtide._base.text import KINDS, counted
from lowtide._collecting import evidence, survey
from lowtide._native import core
from lowtide._tagging import switch
from lowtide._torch import checks
from lowtide._types.snapshot import Tally

_METRICS = ("live", "peak_live", "reserved", "watermark", "moves", "waits", "spills", "spilled")
_COUNTERS = ("device", *_METRICS, "peak_reserved")
_MUCH_PINNED = 256 << 20

_highest_step: int | None = None


def report() -> Report:
    """Who holds the device memory, and what leaks. Print it, or read its fields."""
    core.true_up()
    step = core.read_clock().step
    devices = [{name: getattr(device, name) for name in _COUNTERS} for device in core.used_devices()]
    if core.is_tagging():
        try:
            return _full_report(step, devices)
        except Exception as error:
            switch.on_fault(error)
    now, at_peak = (
        {**dict.fromkeys(KINDS, 0), "other": sum(each[name] for each in devices)}
        for name in ("live", "peak_live")
    )
    note = checks.why_not_installed or switch.why_off
    return Report(step, devices, [], [], [], now, at_peak, note=note, remarks=_errors_remarks())


def _full_report(step: int, devices: list[dict[str, int]]) -> Report:
    from lowtide._collecting import pinned  # These import torch.
    from lowtide._tagging import parameters

    parameters.claim_all()
    found = survey.take(most_owners=sys.maxsize)
    now, at_peak = summed(core.tally), summed(core.tally_at_peak)
    leaks = evidence.with_holders([each for each in found.growth if each.is_a_leak])
    remarks = [pinned.describe() if pinned.read().held >= _MUCH_PINNED else None, workspaces_remark(now)]
    foreseen = None
    if devices:
        fullest = max(devices, key=lambda each: each["peak_live"])["device"]
        foreseen = forecast.learn(
            forecast.most_telling(core.fitted_passes(fullest)), core.card(fullest).usable
        )
    said = (*filter(None, remarks), *_errors_remarks())
    return Report(
        step, devices, leaks, [*found.owners], [*found.owners_at_peak], now, at_peak, foreseen, None, said
    )


def _errors_remarks() -> tuple[str, ...]:
    if not (count := core.ignored_errors()):
        return ()
    return (
        f"Lowtide went on after {counted(count, 'error')}, which may have cost memory. LOWTIDE_CONF=log:on "
        f"prints each. The first was: {core.first_ignored_error()}",
    )


def summed(tally: Callable[[int], Tally]) -> dict[str, int]:
    """By kind, over all devices."""
    tallies = [tally(each.device) for each in core.used_devices()]
    return {kind: sum(each.kinds[kind] for each in tallies) for kind in KINDS}


def metrics() -> dict[str, int]:
    """Numbers to log at each step, summed over this process's devices. It makes no CUDA call."""
    if checks.why_not_installed and not checks.is_installed() and checks.cuda_has_started():
        message = (
            f"lowtide.metrics() are zeros, since Lowtide is not the allocator: {checks.why_not_installed}."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    core.true_up()
    used = core.used_devices()
    totals = {name: sum(getattr(device, name) for device in used) for name in _METRICS}
    step_peak = sum(core.step_peak(each.device) for each in used) if core.is_tagging() else 0
    return {
        **totals,
        "ignored_errors": core.ignored_errors(),
        "step_peak": step_peak,
        "overage": _recent_overage(),
        "step": _step_for_loggers(),
    }


def _step_for_loggers() -> int:
    """They drop a point whose step is lower than the last. So calls count only where nothing else will."""
    global _highest_step
    clock = core.read_clock()
    step = clock.step_without_calls if clock.moment[0] or core.has_optimizer() else clock.step
    _highest_step = step if _highest_step is None else max(step, _highest_step)
    return _highest_step


def _recent_overage() -> int:
    try:
        return survey.take(may_be_old=True).overage if core.is_tagging() else 0
    except Exception as error:
        switch.on_fault(error)
        return 0
