"""Runs a job under `lowtide run`, and reads its record."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lowtide._native import simulator

_LOWTIDE = (sys.executable, "-m", "lowtide")
_TINY_STEPS = 4


def run(module: str, steps: int) -> Iterator[tuple[str, object]]:
    options, size = [], ["--steps", str(steps)]
    if simulator.active():  # The job writes only temporary files, so it needs no sandbox.
        options, size = ["--simulate", "H100", "--unprotected"], ["--steps", str(_TINY_STEPS), "--tiny"]
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # Trainer would use them all.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": first_card, "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory(prefix="lowtide-gpu-check-") as folder:
        record, facts = Path(folder, "record"), Path(folder, "facts")
        job = [sys.executable, "-m", module, str(facts), *size]
        command = [*_LOWTIDE, "run", "--record", str(record), *options, "--", *job]
        if status := subprocess.run(command, env=environment).returncode:
            sys.exit(f"the job ended with status {status}")
        yield from json.loads(facts.read_text()).items()
        report = json.loads(subprocess.check_output([*_LOWTIDE, "report", str(record), "--json"]))
        for name, key in (
            ("recorded_steps", "step"),
            ("peak_live", "peak_live"),
            ("peak_reserved", "peak_reserved"),
        ):
            yield name, max((rank[key] for rank in report["ranks"]), default=0)
        yield "findings", _findings(record)


def _findings(record: Path) -> dict[str, str]:
    """By kind. The report leaves out those that were withdrawn, but the user has read them by then."""
    lines = [json.loads(line) for file in record.rglob("*.jsonl") for line in file.read_text().splitlines()]
    return {line["kind"]: line["text"] for line in lines if line["type"] == "finding"}
