"""Whole training loops: the memory that each allocator holds, and what it asks of the driver."""

import itertools
import random
import statistics
import time
from collections.abc import Iterator

import torch

from suite import driver_work
from suite.run import Figures, Run, Table
from suite.worker import contenders, peaks, run_under
from suite.workloads import WORKLOADS

_MEAN_RATIO = {"mean_ratio": ("Reserved over live, for the mean of the steps' peaks", ".2f")}
_SIMULATED = {
    "modelled_driver_ms": ("Modelled driver ms a late step", ".2f"),
    "waits": ("Host waits a late step, with the program's own", ".2f"),
}
_REAL = {"step_ms": ("Milliseconds a late step", ".1f")}


def measure(run: Run) -> Figures:
    entrants = contenders(simulated=run.simulated)
    titles = [contender.title for contender in entrants]
    table = Table(f"Peak reserved over peak live ({run.source})", "Workload", "Live peak, MiB", *titles)
    results = {}
    for workload in run.workloads:
        results[workload] = rows = _compare(run, workload)
        live = min((max(row["live"]) for row in rows.values() if row), default=0)
        table.row(workload, f"{live >> 20:,}", *_cells(rows, "peak_ratio", ".3f"))
    finished = [rows for rows in results.values() if all(rows.values())]
    if finished:
        means = (statistics.geometric_mean(rows[c.name]["peak_ratio"] for rows in finished) for c in entrants)
        table.row("geometric mean", "", *(f"{mean:.3f}" for mean in means))

    for key, (title, style) in (_MEAN_RATIO | (_SIMULATED if run.simulated else _REAL)).items():
        table = Table(f"{title} ({run.source})", "Workload", *titles)
        for workload, rows in results.items():
            table.row(workload, *_cells(rows, key, style))
    return results


def _cells(rows: Figures, key: str, style: str) -> list[str]:
    return [format(row[key], style) if row else "full" for row in rows.values()]


def _compare(run: Run, workload: str) -> Figures:
    """A row is None where the card was too small."""
    entrants = contenders(simulated=run.simulated)
    rows = {each.name: run_under(each, _train, run, workload, simulated=run.simulated) for each in entrants}
    finished = [row for row in rows.values() if row]
    # One denominator for all, and the smallest: an allocator that frees late counts more bytes as live.
    live = [min(step) for step in zip(*(row["live"] for row in finished), strict=True)]
    for row in finished:
        row["live"] = live
        row["peak_ratio"] = max(row["reserved"]) / max(live)
        row["mean_ratio"] = sum(row["reserved"]) / sum(live)
    return rows


def _train(run: Run, workload: str) -> Figures | None:
    by_step: list[tuple[int, int]] = []

    def train(count: int) -> None:
        for _ in itertools.islice(steps, count):
            by_step.append(peaks())
            torch.cuda.reset_peak_memory_stats()

    try:
        steps = WORKLOADS[workload](random.Random(0))
        train(run.steps - run.late_steps)
        before = driver_work.read() if run.simulated else {}
        train(run.late_steps)
        if run.simulated:
            late = driver_work.per_step(before, driver_work.read(), run.late_steps)
        else:
            late = {"step_ms": _milliseconds_a_step(steps, run.late_steps)}
    except torch.OutOfMemoryError:
        return None
    live, reserved = zip(*by_step, strict=True)
    return {"live": live, "reserved": reserved, **late}


def _milliseconds_a_step(steps: Iterator[None], count: int) -> float:
    """Further steps, in which nothing is read. The host runs ahead, as in a real job: waiting at each step
    would hide the allocator's waits."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in itertools.islice(steps, count):
        pass
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / count
