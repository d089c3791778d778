"""How much spills on a card that is too small: the traces through the core, on the simulator."""

import json
import subprocess
from pathlib import Path

from suite import native, trace_format
from suite.run import Figures, Run, Table
from suite.traces import trace_of

_CARDS = (90, 75, 60)  # percent of the live peak
_PAGE = 2 << 20
_SPILL = 2  # times the live peak, so that the size never ends a run
# The model. docs/benchmarks.md gives its sources.
_BUS_BYTES_PER_SECOND = 20e9
_PASSES = 3  # A tensor is written, read in the forward pass, and read in the backward pass.


def measure(run: Run) -> Figures:
    program = native.with_core(run.folder, "spilling")
    table = Table(
        "Spilling (simulator): steps that spill, most MiB spilled, and seconds added to one (modelled)",
        *("Workload", "Live peak, MiB", *(f"Card of {card}%" for card in _CARDS)),
    )
    results = {}
    for name in run.workloads:
        trace = trace_of(run, name)
        live, _ = trace_format.live_bytes(trace.read_bytes())
        cards = {
            f"{card}%": on_card(program, trace, live * card // 100 // _PAGE * _PAGE, spill=_SPILL * live)
            for card in _CARDS
        }
        results[name] = {"live": live, **cards}
        table.row(name, f"{live >> 20:,}", *map(_cell, cards.values()))
    return results


def on_card(program: Path, trace: Path, card: int, *, spill: int) -> dict[str, float]:
    """The times are means over the steps that spill. A step inherits what an earlier one left on the host."""
    found = json.loads(subprocess.check_output([program, trace, str(card), str(spill)]))
    steps = found["steps"]
    spilling = [step for step in steps if step["spilled"]]

    def mean(key: str) -> float:
        return sum(step[key] for step in spilling) / max(1, len(spilling))

    return {
        "share_that_spill": len(spilling) / len(steps),
        "share_that_inherit": sum(step["inherited"] > 0 for step in steps) / len(steps),
        "peak_spilled": found["peak_spilled"],
        "modelled_bus_seconds": _PASSES * (mean("spilled") + mean("inherited")) / _BUS_BYTES_PER_SECOND,
        "modelled_pinning_seconds": mean("pinning_seconds"),
    }


def _cell(found: dict[str, float]) -> str:
    seconds = found["modelled_bus_seconds"] + found["modelled_pinning_seconds"]
    return f"{found['share_that_spill']:.1%}; {found['peak_spilled'] / (1 << 20):,.0f}; {seconds:.2f}"
