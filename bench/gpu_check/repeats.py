"""Times that were taken several times, in turns with those of a baseline."""

import statistics
from collections.abc import Sequence


def ratios(times: Sequence[float], baseline: Sequence[float]) -> list[float]:
    """Round by round, since the two of a round did the same work at nearly the same moment."""
    return [time / base for time, base in zip(times, baseline, strict=True)]


def with_spread(values: Sequence[float], decimals: int) -> str:
    """The median, then the least and the most."""
    median, least, most = (f"{pick(values):.{decimals}f}" for pick in (statistics.median, min, max))
    return f"{median} ({least}-{most})"
