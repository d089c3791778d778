"""The verdicts and the time limit of `make gpu-check`. CI rehearses the whole of it separately."""

import copy
import ctypes
import functools
import json
import operator
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from importlib import util
from pathlib import Path

import pytest

import harness
from gpu_check.framework import FAILED, PASSED, SKIPPED, Gpu, all_checks, expect, figure, skip
from gpu_check.isolation import Outcome
from gpu_check.probes import signals
from gpu_check.report import Report

pytestmark = pytest.mark.any_torch


@dataclass(frozen=True)
class Pretended(Gpu):
    """Passes for a card. Its probes answer what they did on the simulator, with changes by dotted path.

    A path that starts with "TARGET/" changes only that probe's answer.
    """

    recorded: dict = field(default_factory=dict)
    changes: dict = field(default_factory=dict)

    def probe(self, target, *arguments, **keywords):
        if target not in self.recorded:
            self.recorded[target] = yield from Gpu(simulated=True).probe(target, *arguments, **keywords)
        return self._changed(target, self.recorded[target])

    def probe_ranks(self, target, *arguments, **keywords):
        if target not in self.recorded:
            self.recorded[target] = yield from Gpu(simulated=True).probe_ranks(target, *arguments, **keywords)
        return [self._changed(target, found) for found in self.recorded[target]]

    def _changed(self, target, found):
        found = copy.deepcopy(found)
        for path, value in self.changes.items():
            only, _, dotted = path.rpartition("/")
            if only in ("", target):
                *parents, last = dotted.split(".")
                functools.reduce(operator.getitem, parents, found)[last] = value
        return found


# What the simulator cannot supply: a healthy card's times and values.
PRICES = {"policy": {"move": 70, "recreate": 300, "wait": 1000}}
IDLE = PRICES | {"large.median.move": 90, "large.median.recreate": 200, "wait": 150}
IDLE |= {f"ranged.{way}": {"cuMemUnmap": 900} for way in ("at once", "one by one")}
IDLE |= {"fence": {"1 streams": {"cuCtxRecordEvent": 5}}}
FULL = PRICES | {f"{state}.median": {"move": 90, "recreate": 200} for state in ("empty", "full")}
FULL |= {f"{state}.p90.cuMemGetInfo": 20 for state in ("empty", "full")} | {"exit_began": float("inf")}
GOOD = {"plausible": True, "repeats": True, "identical": True}
COPIES = [
    f"{way} {end}" for way in ("to", "from") for end in ("pageable memory", "pinned memory", "the card")
]
COPIES += ["by item()"]

# For each check: what makes it pass, then what makes each claim fail, by some of the claim's words.
CASES = {
    "installation": ({}, {"several chunks": {"chunks.large.size": 1 << 40}}),
    "work_after_fence": (
        {},
        {
            "a side stream runs": {"later_work.a side stream.runs_after_fence": False},
            "does not block the host": {"returns_at_once": False},
            "covers a kernel": {"passes_early": True},
            "passes once": {"passes_afterwards": False},
        },
    ),
    "fence_across_cards": (
        {},
        {"waits for the other card": {"passes_early": True}, "ignores": {"passes_with_no_wait": False}},
    ),
    "idle_costs": (
        IDLE,
        {
            "a move costs": {"large.median.move": 211},
            "a recreate costs": {"large.median.recreate": 99},
            "a wait costs": {"wait": 1001},
            "over a range": {"ranged.at once": {"cuMemUnmap": 2000}},
            "taking a fence": {"fence": {"64 streams": {"cuCtxRecordEvent": 1500}}},
        },
    ),
    "full_card_costs": (
        FULL,
        {
            "a recreate costs": {"full.median": {"move": 90, "recreate": 601}},
            "cuMemGetInfo": {"full.p90.cuMemGetInfo": 8000},
            "exits": {"exit_began": -60},
        },
    ),
    "costs_during_kernel": (
        {},
        {
            "cuMemUnmap": {"large.waited": ["cuMemUnmap", "cuCtxSynchronize"]},
            "cuMemSetAccess": {"small.waited": ["cuMemSetAccess", "cuCtxSynchronize"]},
            "is seen to wait": {"large.waited": []},
        },
    ),
    "out_of_memory": (
        {"computes_afterwards": True},
        {
            "raises": {"refusal": None},
            "tensors get": {"live_bytes_when_refused": 1 << 30},
            "no room": {"bytes_left_for_others": 1 << 30},
            "fills the holes": {"gathered_bytes": 0},
            "keep their values": {"damaged_blocks": 1},
            "comes back": {"free_bytes_at_end": 0},
        },
    ),
    "spilled_training": (
        {"losses": ["0x1p+0"], "weights": "0", "learned": True, "seconds": [0.01] * 14},
        {
            "the long steps spill": {"spills": [0] * 14},
            "and no others": {"spills": [1] * 14},
            "nothing stays": {"spilled_at_end": 512},
            "bit-identical": {"spilling:spilling/weights": "1"},
            "identical": {"spilling:spilling/losses": ["0x1p+1"]},
            "fast again": {"spilling:spilling/seconds": [0.02] * 14},
        },
    ),
    "spilled_tensors": (
        {f"copy {way}": True for way in COPIES} | {"triton": {"correct": True}},
        {
            "pointer attributes": {"attributes.type": "device"},
            "kernels address": {"attributes.is_its_own_device_pointer": False},
            "Triton": {"triton": {"correct": False}},
            **{way: {f"copy {way}": False} for way in COPIES},
        },
    ),
    "chunk_boundaries": (
        {"operations": {"product": GOOD}},
        {
            "bit-identical": {"operations": {"product": GOOD | {"identical": False}}},
            "product": {"operations": {"product": GOOD | {"plausible": False}}},
            "two chunks": {"operands_on_a_boundary": 1},
        },
    ),
    "operand_ends": (
        {"margin_bytes": 4096, "with_the_margin": {"product": GOOD}, "with_no_margin": {"a": {"error": "!"}}},
        {"4096 bytes before": {"with_the_margin": {"product": {"error": "an illegal memory access"}}}},
    ),
    "fit_against_card": (
        {"fitted:on_the_card/masked_text": 100, "fitted:predicted/masked_text.peak_bytes": 99}
        | {"fitted:on_the_card/is_named": True, "fitted:on_the_card/usable_bytes": 1 << 40},
        {
            "within 2%": {"fitted:on_the_card/masked_text": 105},
            "the room": {"fitted:on_the_card/usable_bytes": 1 << 30},
            "knows every size": {"fitted:predicted/masked_text.uncertain": ["train.py:1"]},
        },
    ),
    "nccl_one_rank": (
        {"eager.correct": True, "captured.correct": True},
        {"captured: NCCL": {"captured.correct": False}, "eager: chunks move": {"eager.moves": 0}},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_check_passes_a_healthy_card_and_fails_each_fault(name, monkeypatch):
    monkeypatch.setenv("LOWTIDE_SIM_DEVICES", "2")
    healthy, faults = CASES[name]
    recorded = {}

    def claims(changes):
        findings = all_checks()[name].function(Pretended(False, 2, recorded, changes))
        return [finding for finding in findings if "claim" in finding]

    assert {claim["status"] for claim in claims(healthy)} == {PASSED}
    for words, fault in faults.items():
        failed = [claim["claim"] for claim in claims(healthy | fault) if claim["status"] == FAILED]
        assert failed, words
        assert all(words in claim for claim in failed)


def test_a_model_learns_bit_for_bit_while_chunks_move_and_blocks_spill():
    claims = [
        each for each in all_checks()["computed_training"].function(Gpu(simulated=True)) if "claim" in each
    ]
    assert [each["status"] for each in claims] == [PASSED] * 4, claims


@pytest.mark.parametrize("name", ["fence_across_cards", "nccl_two_ranks"])
def test_one_card_skips_what_needs_two(name):
    [finding] = all_checks()[name].function(Gpu(simulated=False, cards=1))
    assert (finding["status"], finding["reason"]) == (SKIPPED, "needs two cards")


def test_the_simulator_can_refute_a_claim_about_the_driver_but_not_confirm_it():
    statuses = [Gpu(simulated=True).expect_of_driver("", holds, "")["status"] for holds in (True, False)]
    assert statuses == [SKIPPED, FAILED]


@pytest.mark.parametrize(
    ("findings", "status"),
    [
        ([figure("cost", 1)], FAILED),
        ([expect("prepared", True, ""), skip("answered", "needs a card")], SKIPPED),
        ([expect("prepared", False, "no"), skip("answered", "needs a card")], FAILED),
        ([expect("answered", True, "")], PASSED),
    ],
)
def test_a_check_passes_only_if_it_has_claims_and_all_pass(findings, status, tmp_path):
    report = Report(tmp_path / "results.json", ["check"], simulated=False)
    report.add("check", Outcome(findings, None, ""), 0)
    assert report.close(None) == (status != FAILED)
    assert json.loads((tmp_path / "results.json").read_text())["checks"]["check"]["status"] == status


def gpu_check(folder, *options):
    command = [sys.executable, "-m", "gpu_check", "--simulate", *options]
    return harness.run(command, simulate=False, check=False, cwd=folder)


def test_the_price_list_is_printed_beside_the_policy(tmp_path):
    result = gpu_check(tmp_path, "--only", "idle_costs")
    figures = json.loads((tmp_path / "gpu-check.json").read_text())["checks"]["idle_costs"]["figures"]
    size, cost = figures["large"]["chunk_bytes"] >> 20, figures["large"]["median"]["move"]
    assert f"move {size} MiB {figures['policy']['move']} {cost:.0f} " in " ".join(result.stdout.split())


def test_the_run_ends_in_time_and_names_what_is_left(tmp_path):
    start = time.monotonic()
    result = gpu_check(tmp_path, "--seconds", "12")
    assert time.monotonic() - start < 12
    assert result.returncode == 1
    assert result.stderr.strip().endswith("reduce_overhead")
    checks = json.loads((tmp_path / "gpu-check.json").read_text())["checks"]
    assert checks["reduce_overhead"] == {"status": SKIPPED, "reason": "not reached"}


def test_the_kernels_assemble(tmp_path):
    triton = util.find_spec("triton")
    assembler = triton and next(Path(triton.origin).parent.rglob("ptxas"), None)
    if not assembler:
        pytest.skip("needs the ptxas that comes with Triton")
    subprocess.run([assembler, "-arch", "sm_90", signals.SOURCE, "-o", tmp_path / "cubin"], check=True)


class ThreadDriver:
    """Does on host threads what signals.ptx does, which the simulator cannot."""

    def __init__(self):
        self._memory = (ctypes.c_uint32 * 4)(9, 9, 9, 9)
        self._threads = []

    def output(self, name, *arguments):
        return ctypes.addressof(self._memory) if name == "cuMemHostAlloc" else arguments[-1]

    def must(self, name, *arguments):
        if name == "cuLaunchKernel":
            address, *rest = (ctypes.c_uint64.from_address(each).value for each in arguments[9])
            words = (ctypes.c_uint32 * 4).from_address(address)
            kernel = {b"hold": self._hold, b"mark": self._mark}[arguments[0]]
            self._threads.append(threading.Thread(target=kernel, args=(words, *rest)))
            self._threads[-1].start()
        elif name == "cuCtxSynchronize":
            for thread in self._threads:
                thread.join()

    call = must

    def _hold(self, words, nanoseconds):
        deadline = time.monotonic_ns() + nanoseconds
        words[1] = 1
        while not words[0] and time.monotonic_ns() < deadline:
            time.sleep(0.001)
        words[2] = 1

    def _mark(self, words):
        words[3] = 1


def test_a_hold_lasts_until_it_is_released_or_gives_up():
    driver = ThreadDriver()
    kernels = signals.Signals(driver)
    start = time.monotonic()
    with kernels.holding(0, 60):
        assert not kernels.is_marked()
        kernels.mark(1)
        assert signals.happens_within(30, kernels.is_marked)
        assert kernels.is_holding()
    assert time.monotonic() - start < 60
    with kernels.holding(0, 0.05):
        driver.must("cuCtxSynchronize")
        assert not kernels.is_holding()


def test_it_needs_no_package_but_pytorch(run_script):
    source = """
        import importlib, pkgutil, sys
        sys.modules.update(dict.fromkeys(["rich", "py_spy", "pybind11", "numpy", "lowtide._cli"]))
        import gpu_check
        for module in pkgutil.walk_packages(gpu_check.__path__, "gpu_check."):
            print(importlib.import_module(module.name).__name__)
    """
    assert {"gpu_check.__main__", "gpu_check.probes.workloads"} <= set(run_script(source).stdout.split())
