"""The lines of the record that describe the devices."""

from collections.abc import Iterator
from dataclasses import replace

from lowtide._analysis import forecast
from lowtide._collecting import outside, report, sites, survey, watch
from lowtide._native import core
from lowtide._types.record import Device, Forecast, Owners, Step
from lowtide._types.snapshot import Counters, Owner

_MOST_OWNERS = 80
_LONGEST_NAME = 300
_AS_COUNTED = ("device", "total", "live", "reserved", "watermark", "moves", "waits", "spills", "spilled")


def device(counters: Counters) -> Device:
    return Device(
        **{name: getattr(counters, name) for name in _AS_COUNTED},
        peak_live=counters.highest_live,
        peak_reserved=counters.highest_reserved,
        outside=outside.latest(counters.device),
        kinds=core.tally(counters.device).kinds if core.is_tagging() else {},
        piled=watch.piled(counters.device),
    )


def steps(ordinal: int) -> Iterator[Step]:
    """Those since the last call. The last one may yet be outdone."""
    for each in core.take_highest_passes(ordinal):
        kinds = {kind: size for kind, size in each.at_peak.kinds.items() if size}
        peak, piled = each.at_peak.total, watch.piled(ordinal, each.at_peak.newest)
        yield Step(
            ordinal, each.step, each.shape, peak, kinds, each.spilled, piled, time=round(each.ended, 3)
        )


def owners() -> Owners:
    found, kinds = survey.take(most_owners=_MOST_OWNERS), report.summed(core.tally_at_highest)
    lines = dict(sites.at_highest().most_common(_MOST_OWNERS))
    step = core.read_clock().step
    return Owners(step, _clipped(found.owners), _clipped(found.owners_at_highest), kinds, lines)


def forecasts() -> Iterator[Forecast]:
    for each in core.used_devices():
        alike = forecast.most_telling(core.fitted_passes(each.device))
        if points := tuple(sorted({(one.elements, one.at_peak.total) for one in alike if one.shape})):
            foreseen = forecast.learn(alike, each.total - outside.latest(each.device))
            text, curve = (str(foreseen), tuple(foreseen.line())) if foreseen else (None, ())
            yield Forecast(each.device, text, "tokens" if alike[-1].has_tokens else "elements", points, curve)


def _clipped(owners: tuple[Owner, ...]) -> tuple[Owner, ...]:
    return tuple(replace(each, owner=each.owner[:_LONGEST_NAME]) for each in owners)
