"""`make bench` works and its figures hang together. Its targets are for a quiet machine, not for tests."""

import json
import sys

import pytest

import harness
from suite import driver_work


def test_a_call_over_a_range_is_charged_for_each_handle():
    before = dict.fromkeys((*driver_work.CALLS, "mappings", "waits"), 0)
    ten_moved = before | {"cuMemUnmap": 1, "cuMemMap": 10, "cuMemSetAccess": 1}
    found = driver_work.per_step(before, ten_moved, steps=2)
    assert found == {"driver_calls": 6, "modelled_driver_ms": 10 * (34 + 2 + 38) / 2 / 1e3, "waits": 0}


@pytest.mark.any_torch
def test_loops_and_their_replays_agree(tmp_path):
    chosen = ("loops", "host_work", "smallest_card", "ablations", "jemalloc")
    options = ("--simulate", "--steps", 10, "--workloads", "graph_network", "--output", tmp_path)
    harness.run([sys.executable, "-m", "suite", *options, "--only", *chosen], simulate=False, timeout=900)
    figures = json.loads((tmp_path / "figures.json").read_text())
    loops, cards = figures["loops"]["graph_network"], figures["smallest_card"]["graph_network"]
    assert figures["source"] == "simulator"
    assert 1 <= loops["lowtide"]["peak_ratio"] < loops["default"]["peak_ratio"]
    for name, found in cards.items():
        assert found["live"] == pytest.approx(max(loops[name]["live"]), rel=0.02)
        assert found["live"] < found["card"]
    replayed = figures["ablations"]["the defaults"]["graph_network"]
    assert replayed["peak_ratio"] == pytest.approx(loops["lowtide"]["peak_ratio"], abs=0.03)
    placed = [
        rows["graph_network"] for kind in figures["jemalloc"].values() for rows in kind["tried"].values()
    ]
    assert min(row["peak_ratio"] for row in placed) >= 1
    assert figures["host_work"]["graph_network"]["rounds"] > 0
    assert (tmp_path / "headline.png").read_bytes().startswith(b"\x89PNG")
