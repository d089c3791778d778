"""Instructions for a hit and for a miss, by the number of live blocks, counted by callgrind."""

import re
import subprocess
from pathlib import Path

from suite import native
from suite.run import Figures, Run, Table

_OPERATIONS = {"hit": 20_000, "grow": 100, "lend": 100}


def measure(run: Run) -> Figures:
    program = native.with_core(run.folder, "scaling")
    table = Table(
        "Instructions (simulator, whose own are included)",
        "Live blocks",
        "A hit and a free",
        "A miss that grows",
        "A miss that borrows",
    )
    results = {}
    for blocks in (1_000, 30_000, 1_000_000):
        results[str(blocks)] = row = {kind: _instructions(program, kind, blocks) for kind in _OPERATIONS}
        table.row(f"{blocks:,}", *(f"{count:,.0f}" for count in row.values()))
    return results


def _instructions(program: Path, kind: str, blocks: int) -> float:
    counts = program.with_name(f"callgrind.{kind}.{blocks}")  # kept, for callgrind_annotate
    valgrind = [
        "valgrind",
        "--tool=callgrind",
        "--toggle-collect=*measured*",
        f"--callgrind-out-file={counts}",
    ]
    command = [*valgrind, "--quiet", program, kind, str(blocks), str(_OPERATIONS[kind])]
    subprocess.run(command, check=True)
    (total,) = re.findall(r"^totals: (\d+)", counts.read_text(), re.MULTILINE)
    return int(total) / _OPERATIONS[kind]
