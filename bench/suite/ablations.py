"""What each mechanism is worth: the traces through the core, on the simulator, with one thing changed."""

import json
import statistics
import subprocess
from pathlib import Path

from suite import driver_work, native
from suite.run import Figures, Run, Table
from suite.traces import trace_of

_VARIANTS = {
    "the defaults": [],
    "no defragmentation (`mode:stationary`)": ["options=mode:stationary"],
    "no expandable segments (`mode:fixed`)": ["options=mode:fixed"],
    **{f"no governor (`headroom:{share}%`)": [f"options=headroom:{share}%"] for share in (1, 3, 10)},
    "the governor never passes 3%": ["last_headroom=0.03"],
    **{f"governed from {share:.1%}": [f"headroom={share}"] for share in (0.005, 0.02, 0.03)},
    **{f"{mib} MiB chunks": [f"chunk_mib={mib}"] for mib in (2, 4, 16, 32)},
    "`empty_cache()` added to every step": ["trim=every_step"],
    "the same, with no long chunks": ["trim=every_step", "trims_in_habit=1000000"],
    "the same, in `mode:fixed`": ["trim=every_step", "options=mode:fixed"],
}


def measure(run: Run) -> Figures:
    program = native.with_core(run.folder, "ablation")
    apart = [name for name in run.workloads if name not in run.settling]
    table = Table(
        "Each mechanism's worth (simulator): mean, and worst workload",
        *("Variant", "Peak reserved over live", "Driver ms a late step (modelled)", "Host waits a late step"),
        *(f"Driver ms on `{name}`" for name in apart),
    )
    results = {}
    for title, changes in _VARIANTS.items():
        results[title] = rows = {
            name: _replay(program, trace_of(run, name), changes) for name in run.workloads
        }
        ratios, times, waits = (
            [rows[name][key] for name in run.settling]
            for key in ("peak_ratio", "modelled_driver_ms", "waits")
        )
        table.row(
            title,
            f"{statistics.geometric_mean(ratios):.3f}, {max(ratios):.3f}",
            *(f"{statistics.mean(each):.2f}, {max(each):.2f}" for each in (times, waits)),
            *(f"{rows[name]['modelled_driver_ms']:.2f}" for name in apart),
        )
    return results


def _replay(program: Path, trace: Path, changes: list[str]) -> dict[str, float]:
    found = json.loads(subprocess.check_output([program, trace, *changes]))
    late = driver_work.per_step(*found["driver_work"], found["late_steps"])
    return {"peak_ratio": found["peak"] / found["live"], **late}
