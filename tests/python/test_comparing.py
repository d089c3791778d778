"""`lowtide report --against`, and `--fail-on` for `report` and `run`."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lowtide._cli import main

pytestmark = pytest.mark.any_torch

MIB = 1 << 20
RECORDS = Path(__file__).with_name("records")
LOWTIDE = [sys.executable, "-m", "lowtide"]


def record(folder, peak=1000, lines=(), owners=(), findings=(), status=0):
    """Sizes are MiB, and a finding is a kind and a site."""
    at_peak = {
        "kinds_at_peak": {"parameters": 10 * MIB, "activations": (peak - 10) * MIB},
        "lines_at_peak": {line: size * MIB for line, size in dict(lines).items()},
        "owners_at_peak": [{"owner": name, "bytes": size * MIB} for name, size in dict(owners).items()],
    }
    written = [
        {"type": "header", "format": "lowtide-record", "version": 1},
        {"type": "sample", "devices": [{"peak_live": peak * MIB, "peak_reserved": peak * MIB}]},
        {"type": "owners", **at_peak},
        *({"type": "finding", "id": f"{kind} {site}", "kind": kind, "site": site} for kind, site in findings),
        {"type": "end", "status": status},
    ]
    (folder / "attempt-1").mkdir(parents=True)
    (folder / "attempt-1/rank.jsonl").write_text(
        "".join(json.dumps({"time": 1, **each}) + "\n" for each in written)
    )
    return str(folder)


@pytest.fixture
def compared(tmp_path, capsys):
    def compare(now, before, *options):
        folders = record(tmp_path / "now", **now), record(tmp_path / "before", **before)
        assert main(["report", folders[0], "--against", folders[1], *options]) == 0
        output = capsys.readouterr().out
        return json.loads(output) if options else output

    return compare


@pytest.mark.parametrize(
    ("now", "before", "changes"),
    [
        pytest.param(
            {"/b/t.py:12": 5, "/b/t.py:19": 7}, {"/a/t.py:10": 5, "/a/t.py:15": 7}, [], id="shifted"
        ),
        pytest.param({"copy.py:3": 5}, {"t.py:2": 5}, [], id="renamed"),
        pytest.param(
            {"t.py:10": 9, "t.py:11": 5, "t.py:12": 7},
            {"t.py:10": 5, "t.py:11": 7},
            [("t.py:10", 9, None)],
            id="inserted",
        ),
        pytest.param({"t.py:10": 7}, {"t.py:10": 5, "t.py:11": 7}, [("t.py:10", -5, None)], id="deleted"),
        pytest.param(
            {"t.py:10": 10, "t.py:11": 20},
            {"t.py:10": 5, "t.py:11": 10},
            [("t.py:11", 10, None), ("t.py:10", 5, None)],
            id="doubled",
        ),
        pytest.param(
            {"t.py:4": 5, "t.py:7": 30, "t.py:9": 2},
            {"t.py:2": 5, "t.py:5": 10},
            [("t.py:7", 20, "t.py:5"), ("t.py:9", 2, None)],
            id="shifted, grown and added",
        ),
        pytest.param(
            {"/b/x/m.py:1": 5, "/b/y/m.py:1": 9},
            {"/a/x/m.py:1": 5, "/a/y/m.py:1": 8},
            [("/b/y/m.py:1", 1, "/a/y/m.py:1")],
            id="namesakes",
        ),
    ],
)
def test_lines_are_followed_across_checkouts(compared, now, before, changes):
    found = compared({"lines": now}, {"lines": before}, "--json")["lines"]
    rows = [(each["name"], each["change"] / MIB, each["was"]) for each in found]
    assert [row for row in rows if row[0] != "no line known"] == changes
    assert sum(each["change"] for each in found) == 0  # as the peak's


def test_findings_come_go_and_stay(compared):
    now = [("leak", "/b/t.py:9"), ("leak", "/b/eval.py:3"), ("workspaces", None)]
    before = [("leak", "/a/t.py:7"), ("spill", None), ("workspaces", None)]
    found = compared({"findings": now}, {"findings": before}, "--json")
    assert [
        [(each["kind"], each["site"]) for each in found[f"{which}_findings"]]
        for which in ("new", "gone", "kept")
    ] == [[now[1]], [before[1]], [now[0], now[2]]]


def test_the_text_is_as_the_docs_show(compared):
    now = {
        "peak": 1500,
        "owners": {"Net.layers.0.mlp": 600, "Net.layers.1.mlp": 600, "Net.head": 300},
        "lines": {"/new/model.py:14": 1200, "/new/model.py:31": 300},
    }
    before = {
        "owners": {"Net.layers.0.mlp": 300, "Net.layers.1.mlp": 300, "Net.head": 400},
        "lines": {"/old/model.py:12": 600, "/old/model.py:29": 400},
    }
    text = compared(now, before)
    assert "+600.00 MiB  600.00 MiB    1.17 GiB  /new/model.py:14 (was model.py:12)" in text
    assert text in (Path(__file__).parents[2] / "docs/reference/commands.md").read_text()


def test_what_cannot_be_compared_is_said(compared):
    text = compared({"lines": {"t.py:1\x1b[2J": 5}, "findings": [("leak", "\x1b[2J")], "status": 1}, {})
    assert "The baseline lacks memory by line" in text and "This run failed" in text
    assert "by line\n" not in text and "\x1b" not in text


def test_old_records_compare(capsys):
    assert main(["report", str(RECORDS / "v1-steps"), "--against", str(RECORDS / "v1/attempt-2")]) == 0
    text = capsys.readouterr().out
    assert "rose by" in text and "Neither run has memory by line" in text


@pytest.mark.parametrize(
    ("peak", "baseline", "options", "reasons"),
    [
        (1020, 1000, "--fail-on peak,spill", []),
        (1021, 1000, "--fail-on peak", ["peak"]),
        (21, 20, "--fail-on peak", []),
        (500, 1000, "--fail-on peak,leak", ["leak"]),
        (2000, 1000, "--fail-on Out-Of-Memory, --fail-on PEAK --json", ["out_of_memory", "peak"]),
    ],
)
def test_report_fails_on_what_was_named(tmp_path, capsys, peak, baseline, options, reasons):
    findings = [("leak", "t.py:3"), ("out_of_memory", None)]
    now, before = record(tmp_path / "a", peak, findings=findings), record(tmp_path / "b", baseline)
    assert main(["report", now, "--against", before, *options.split()]) == (3 if reasons else 0)
    output = capsys.readouterr()
    assert output.out and re.findall(r"--fail-on (\w+)", output.err) == reasons


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --fail-on leak,leek -- touch started", "unknown kind 'leek'"),
        ("run --fail-on , -- touch started", "unknown kind ','"),
        ("run --fail-on peak -- touch started", "--against BASELINE"),
        ("run --fail-on leak -- touch started", "turns tagging off"),
        ("report good --fail-on peak", "Add --against"),
        ("report good --against missing", "cannot read missing"),
        ("report empty --against good --fail-on peak", "empty recorded no device memory"),
    ],
)
def test_a_guard_that_cannot_work_is_refused(tmp_path, arguments, message):
    record(tmp_path / "good")
    record(tmp_path / "empty", peak=0)
    environment = {**os.environ, "LOWTIDE_CONF": "tagging:off"}
    result = subprocess.run(
        [*LOWTIDE, *arguments.split()], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode in (1, 2) and message in result.stderr
    assert not (tmp_path / "started").exists()


LEAKING = """
import sys, torch
model, kept = torch.nn.Linear(1024, 1024, device="cuda"), []
optimizer = torch.optim.SGD(model.parameters())
for step in range(120):
    output = model(torch.empty(256, 1024, device="cuda"))
    output.sum().backward()
    optimizer.step()
    kept.append(output.detach())
sys.exit(int(sys.argv[1]))
"""


def run(folder, *arguments):
    (folder / "temporary").mkdir(exist_ok=True)
    (folder / "job.py").write_text(LEAKING)
    environment = {**os.environ, "TMPDIR": str(folder / "temporary")}
    command = [*LOWTIDE, "run", "--fail-on", "leak,killed", *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert not list((folder / "temporary").glob("lowtide-*"))
    return result


SIMULATED = ["--simulate", "1GiB", "--unprotected", "--", sys.executable, "job.py"]


def test_run_fails_on_a_leak_without_a_record(tmp_path):
    result = run(tmp_path, *SIMULATED, "0")
    assert result.returncode == 3 and "lowtide: --fail-on leak" in result.stderr
    assert "lowtide report" not in result.stderr


def test_the_jobs_status_wins_and_its_leak_is_not_the_next_jobs(tmp_path, capsys):
    result = run(tmp_path, "--record", "runs", *SIMULATED, "7")
    assert result.returncode == 7
    assert main(["report", str(tmp_path / "runs"), "--json", "--fail-on", "leak"]) == 3
    report = json.loads(capsys.readouterr().out)
    (leak,), (rank,) = report["findings"], report["ranks"]
    warned_at = int(re.search(r"in (\d+) blocks", result.stderr)[1])  # It keeps one a step.
    assert leak["step"] == pytest.approx(warned_at, abs=2)
    assert all(0 <= step["step"] - step["piled"] / MIB <= 6 for step in rank["steps"])
    assert rank["devices"][0]["piled"] == leak["bytes"]
    result = run(tmp_path, "--record", "runs", "--", "true")
    assert result.returncode == 0 and "no process of the job used CUDA" in result.stderr


def test_the_jobs_signal_wins(tmp_path):
    assert run(tmp_path, "--", "sh", "-c", "kill $$").returncode == -signal.SIGTERM
