"""jemalloc as a placement baseline, on the same traces. It holds 2 MiB pages, the least that CUDA maps."""

import itertools
import json
import os
import statistics
import subprocess
from pathlib import Path

from suite import native
from suite.run import Figures, Run, Table
from suite.traces import trace_of

# Nothing may touch the memory, and no size may be sent to another arena.
_REQUIRED = "junk:false,zero:false,oversize_threshold:0"
_DECAY = {"gives back at once": "dirty_decay_ms:0,muzzy_decay_ms:0", "keeps": "dirty_decay_ms:-1"}
_PLACEMENT = (("retain:true", "retain:false"), ("lg_extent_max_active_fit:6", "lg_extent_max_active_fit:64"))


def measure(run: Run) -> Figures:
    program = native.with_jemalloc(run.folder)
    table = Table(
        "jemalloc with its best options (modelled): mean, and worst workload",
        *("Freed memory", "Peak held over live", "Pages mapped a late step", "Options"),
    )
    results = {}
    for title, decay in _DECAY.items():
        tried = {
            options: {name: _replay(program, trace_of(run, name), options) for name in run.settling}
            for options in map(",".join, itertools.product([decay], *_PLACEMENT))
        }
        best = min(tried, key=lambda options: _mean_ratio(tried[options]))
        ratios, pages = ([row[key] for row in tried[best].values()] for key in ("peak_ratio", "pages"))
        table.row(
            title,
            f"{_mean_ratio(tried[best]):.3f}, {max(ratios):.3f}",
            f"{statistics.mean(pages):,.0f}, {max(pages):,.0f}",
            f"`{best}`",
        )
        results[title] = {"best": best, "tried": tried}
    return results


def _mean_ratio(rows: Figures) -> float:
    return statistics.geometric_mean(row["peak_ratio"] for row in rows.values())


def _replay(program: Path, trace: Path, options: str) -> dict[str, float]:
    environment = {**os.environ, "MALLOC_CONF": f"abort_conf:true,{_REQUIRED},{options}"}
    found = json.loads(subprocess.check_output([program, trace], env=environment))
    return {"peak_ratio": found["peak"] / found["live"], "pages": found["late_pages"] / found["late_steps"]}
