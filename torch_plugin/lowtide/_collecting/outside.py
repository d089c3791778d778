"""Device memory that is not the allocator's: CUDA's own, libraries' and other processes'."""

import time

from lowtide._base.errors import LeakWarning
from lowtide._base.series import Point, Series
from lowtide._base.text import format_bytes
from lowtide._collecting import notices
from lowtide._native import core
from lowtide._types.record import Finding

INTERVAL = 0.25  # seconds; asking the driver can take milliseconds
_PARTS = 9  # that must each add some. Loading a library's kernels, or making a process group, is one.
_LEAST_GAIN = 256 << 20

standing: dict[int, Finding] = {}

_by_device: dict[int, Series[Point]] = {}  # against steps
_told: set[int] = set()
_next_sample = 0.0


def lowest(device: int) -> tuple[int, int] | None:
    """The last step at which it was lowest, and its bytes then."""
    point = _by_device[device].lowest() if device in _by_device else None
    return (int(point.time), point.level) if point else None


def latest(device: int) -> int:
    return _by_device[device].points[-1].level if device in _by_device else 0


def sample(step: int) -> None:
    global _next_sample
    if time.monotonic() < _next_sample:
        return
    _next_sample = time.monotonic() + INTERVAL
    for each in core.used_devices():
        card, series = core.card(each.device), _by_device.get(each.device) or Series()
        # Shown steps may fall, as when an evaluation's calls stop counting.
        series.add(Point(max([step, *(last.time for last in series.points[-1:])]), card.outside))
        _by_device[each.device] = series
        if (rise := next(series.rises(max(_LEAST_GAIN, card.total // 64), _PARTS, _PARTS), None)) is None:
            standing.pop(each.device, None)
            continue
        gain, left = card.outside - rise.base, card.usable - core.step_peak(each.device) - card.stranded
        full_at = step + max(0, left) * (series.points[-1].time - rise.start.time) / gain
        text = (
            f"Memory on cuda:{each.device} outside PyTorch's allocator has grown by {format_bytes(gain)} "
            f"since step {rise.start.time:,.0f}, to {format_bytes(card.outside)}. At this rate the card is "
            f"full near step {full_at:,.0f}.\n"
            "  Fix: Look in `nvidia-smi` for another process. If there is none, look for a library that "
            "keeps something for each input size or process group, as cuFFT, cuDNN and NCCL do."
        )
        standing[each.device] = Finding(
            f"outside_growth {each.device}", "outside_growth", text=text, bytes=gain
        )
        if each.device not in _told:
            _told.add(each.device)
            notices.add(LeakWarning(text))
