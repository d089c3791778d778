"""The smallest card on which each allocator finishes a workload's trace, found by bisection."""

import ctypes
import os
from pathlib import Path

import torch

from suite import native
from suite.run import Figures, Run, Table
from suite.traces import trace_of
from suite.worker import contenders, peaks, run_under

_PRECISION = 0.002


def measure(run: Run) -> Figures:
    library = native.with_c10(run.folder)
    entrants = contenders(simulated=run.simulated)
    titles = (contender.title for contender in entrants)
    table = Table(f"The smallest card for the trace, over the live peak ({run.source})", "Workload", *titles)
    results: Figures = {}
    for workload in run.workloads:
        trace = trace_of(run, workload)
        results[workload] = {
            each.name: run_under(each, _search, library, trace, simulated=run.simulated) for each in entrants
        }
        found = results[workload].values()
        live = min((row["live"] for row in found if row), default=0)
        table.row(workload, *(f"{row['card'] / live:.3f}" if row else "full" for row in found))
    return results


def _search(library: Path, trace: Path) -> dict[str, int] | None:
    fits = ctypes.CDLL(str(library)).fits
    fits.argtypes, fits.restype = (ctypes.c_char_p, ctypes.c_size_t), ctypes.c_bool
    if not fits(os.fsencode(trace), torch.cuda.mem_get_info()[0]):
        return None
    live, enough = peaks()
    too_small = live
    while enough - too_small > _PRECISION * live:
        card = (too_small + enough) // 2
        too_small, enough = (too_small, card) if fits(os.fsencode(trace), card) else (card, enough)
    return {"live": live, "card": enough}
