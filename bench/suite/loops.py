"""Whole training loops: the memory that each allocator holds, and what it asks of the driver."""

import itertools
import random
import statistics
import time

import torch

from lowtide._demo.contenders import CONTENDERS, Contender
from suite import driver_work
from suite.run import Figures, Run, Table
from suite.worker import ASYNC, run_under
from suite.workloads import WORKLOADS

_COLUMNS = {
    "peak_ratio": ("Peak reserved over peak live", ".3f"),
    "mean_ratio": ("Mean reserved over mean live", ".2f"),
    "driver_calls": ("Driver calls a late step", ".1f"),
    "modelled_driver_ms": ("Driver ms a late step (modelled)", ".2f"),
    "waits": ("Host waits a late step", ".2f"),
    "step_ms": ("ms a late step", ".1f"),
}


def measure(run: Run) -> Figures:
    contenders = CONTENDERS if run.simulated else (*CONTENDERS, ASYNC)
    absent = ["step_ms"] if run.simulated else ["driver_calls", "modelled_driver_ms", "waits"]
    columns = {key: column for key, column in _COLUMNS.items() if key not in absent}
    order = " / ".join(contender.title for contender in contenders)
    headings = (heading for heading, _ in columns.values())
    table = Table(f"Training loops ({run.source}): {order}", "Workload", "Live peak, MiB", *headings)
    results = {}
    for workload in run.workloads:
        results[workload] = rows = _compare(run, workload, contenders)
        cells = (
            " / ".join(format(row[key], style) if row else "full" for row in rows.values())
            for key, (_, style) in columns.items()
        )
        live = min((max(row["live"]) for row in rows.values() if row), default=0)
        table.row(workload, f"{live >> 20:,}", *cells)
    finished = [rows for rows in results.values() if all(rows.values())]
    if finished:
        means = (
            statistics.geometric_mean(rows[c.name]["peak_ratio"] for rows in finished) for c in contenders
        )
        table.row(
            "geometric mean", "", " / ".join(f"{mean:.3f}" for mean in means), *[""] * (len(columns) - 1)
        )
    return results


def _compare(run: Run, workload: str, contenders: tuple[Contender, ...]) -> Figures:
    """A row is None where the card was too small."""
    rows = {each.name: run_under(each, _train, run, workload, simulated=run.simulated) for each in contenders}
    finished = [row for row in rows.values() if row]
    # One denominator for all, and the smallest: an allocator that frees late counts more bytes as live.
    live = [min(step) for step in zip(*(row["live"] for row in finished), strict=True)]
    for row in finished:
        row["live"] = live
        row["peak_ratio"] = max(row["reserved"]) / max(live)
        row["mean_ratio"] = sum(row["reserved"]) / sum(live)
    return rows


def _train(run: Run, workload: str) -> Figures | None:
    live, reserved = [], []

    def train(count: int) -> None:
        for _ in itertools.islice(steps, count):
            # Requested bytes include frees that await a stream, and allocated bytes include rounding.
            # cudaMallocAsync counts only the second.
            stats = torch.cuda.memory_stats()
            live.append(
                min(filter(None, (stats["requested_bytes.all.peak"], stats["allocated_bytes.all.peak"])))
            )
            reserved.append(stats["reserved_bytes.all.peak"])
            torch.cuda.reset_peak_memory_stats()

    try:
        steps = WORKLOADS[workload](random.Random(0))
        train(run.steps - run.late_steps)
        if run.simulated:
            before = driver_work.read()
            train(run.late_steps)
            late = driver_work.per_step(before, driver_work.read(), run.late_steps)
        else:
            # The host runs ahead, as in a real job: waiting at each step would hide the allocator's waits.
            torch.cuda.synchronize()
            start = time.perf_counter()
            train(run.late_steps)
            torch.cuda.synchronize()
            late = {"step_ms": 1e3 * (time.perf_counter() - start) / run.late_steps}
    except torch.OutOfMemoryError:
        return None
    return {"live": live, "reserved": reserved, **late}
