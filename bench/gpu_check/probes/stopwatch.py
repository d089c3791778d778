"""Times driver calls."""

import statistics
import time
from collections import defaultdict
from typing import Any

from gpu_check.probes.driver import Driver

# A function's name, then its arguments.
Call = tuple[Any, ...]


class Stopwatch:
    """Keeps the samples of each label, and gives microseconds."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._samples: defaultdict[str, list[float]] = defaultdict(list)

    def time(self, label: str, *calls: Call) -> None:
        start = time.perf_counter_ns()
        for call in calls:
            self._driver.must(*call)
        self._samples[label].append((time.perf_counter_ns() - start) / 1e3)

    def medians(self) -> dict[str, float]:
        return {label: round(statistics.median(samples), 2) for label, samples in self._samples.items()}

    def ninetieth_percentiles(self) -> dict[str, float]:
        return {
            label: round(sorted(samples)[len(samples) * 9 // 10], 2)
            for label, samples in self._samples.items()
        }
