"""The verdicts and the time limit of `make gpu-check`. CI rehearses the whole of it separately."""

import contextlib
import copy
import ctypes
import functools
import json
import operator
import os
import select
import socket
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import dataclass, field
from importlib import util
from pathlib import Path

import pytest

import harness
from contenders import DEFAULT
from gpu_check import forks, schedule, turns
from gpu_check.checks import memory_and_time
from gpu_check.framework import (
    FAILED,
    PASSED,
    SKIPPED,
    Gpu,
    all_checks,
    expect,
    figure,
    serving_forks,
    skip,
    table,
)
from gpu_check.isolation import Child, Outcome
from gpu_check.probes import bus, signals, workloads
from gpu_check.report import Report

pytestmark = pytest.mark.any_torch


@dataclass(frozen=True)
class Pretended(Gpu):
    """Passes for a card. Its probes answer what they did on the simulator, with changes by dotted path.

    A path that starts with "NAME/" changes only the answers of the probe or the allocator of that name.
    """

    recorded: dict = field(default_factory=dict)
    changes: dict = field(default_factory=dict)

    def probe(self, target, *arguments, under=DEFAULT, **keywords):
        found = yield from self._once(Gpu.probe, target, *arguments, under=under, **keywords)
        return self._changed(found, target, under.name)

    def probe_ranks(self, target, *arguments, **keywords):
        ranks = yield from self._once(Gpu.probe_ranks, target, *arguments, **keywords)
        return [self._changed(found, target) for found in ranks]

    def probe_in_turns(self, target, *arguments):
        results = yield from self._once(Gpu.probe_in_turns, target, *arguments)
        return {name: self._changed(found, target, name) for name, found in results.items()}

    def _once(self, method, target, *arguments, **keywords):
        key = target, keywords.get("under")
        if key not in self.recorded:
            simulated = Gpu(True, self.cards, self.fork_servers)
            self.recorded[key] = yield from method(simulated, target, *arguments, **keywords)
        return self.recorded[key]

    def _changed(self, found, *names):
        found = copy.deepcopy(found)
        for path, value in self.changes.items():
            only, _, dotted = path.rpartition("/")
            if only in ("", *names):
                *parents, last = dotted.split(".")
                functools.reduce(operator.getitem, parents, found)[last] = value
        return found


@pytest.fixture(scope="module")
def servers():
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("LOWTIDE_SIM_DEVICES", "2")
        addresses = stack.enter_context(serving_forks(simulated=True))
        patch.undo()
        yield addresses


# What the simulator cannot supply: a healthy card's times and values.
PRICES = {"policy": {"move": 70, "recreate": 300, "wait": 1000}}
# A recreate costs far less than its price here, which is no fault.
IDLE = PRICES | {"large.median.move": 90, "large.median.recreate": 20, "wait": 150}
IDLE |= {f"ranged.{way}": {"cuMemUnmap": 900} for way in ("at once", "one by one")}
IDLE |= {"fence": {"1 streams": {"cuCtxRecordEvent": 5}}}
FULL = PRICES | {f"{state}.median": {"move": 90, "recreate": 200} for state in ("empty", "full")}
FULL |= {f"{state}.p90.cuMemGetInfo": 20 for state in ("empty", "full")} | {"exit_began": float("inf")}
GOOD = {"plausible": True, "repeats": True, "identical": True}
COPIES = [
    f"{way} {end}" for way in ("to", "from") for end in ("pageable memory", "pinned memory", "the card")
]
COPIES += ["by item()"]
WAYS = ("nothing", "events", "fences", "fences and waits")
FENCED = {f"{work}.{way}": [20, 21, 20] for work in ("overlapping kernels", "training") for way in WAYS}
POOLS = ("MemPool", "graphs")
POOLED = {"peak_live_bytes": 90, "peak_reserved_bytes": 100, "bits": "0", "plausible": True, "moves": 1}
TRAINED = {"losses": ["0x1p+0"], "weights": "0", "learned": True}
BUS = {f"products.{name}.identical": True for name in ("nothing", "input", "weight", "result")}

# For each check: what makes it pass, then what makes each claim fail, by some of the claim's words.
CASES = {
    "installation": ({}, {"several chunks": {"chunks.large.size": 1 << 40}}),
    "planned_training": (
        {"weights": "0", "finite": True},
        {
            "is planned": {"plans": 0},
            "no driver call": {"ignored_errors": 1},
            "finite": {"finite": False},
            "bit-identical": {"lowtide/weights": "1"},
        },
    ),
    "work_after_fence": (
        {},
        {
            "a side stream runs": {"later_work.a side stream.runs_after_fence": False},
            "does not block the host": {"returns_at_once": False},
            "covers a kernel": {"passes_early": True},
            "passes once": {"passes_afterwards": False},
        },
    ),
    "memory_and_time": (
        {"step_ms": [10, 10, 10], "lowtide/step_ms": [10, 30, 10]},  # One slow repeat is noise.
        {
            "reserves": {"lowtide/peak_reserved_bytes": 1 << 40},
            "a step takes": {"lowtide/step_ms": [12, 12, 10]},
        },
    ),
    "early_fences": (
        FENCED,
        {
            "overlapping kernels: with fences,": {"overlapping kernels.fences": [80, 80, 80]},
            "training: with fences and waits": {"training.fences and waits": [22, 22, 20]},
        },
    ),
    "growing_pools": (
        {f"{name}.{key}": value for name in POOLS for key, value in POOLED.items()},
        {
            "MemPool: reserves": {"lowtide/MemPool.peak_reserved_bytes": 151},
            "graphs: reserves": {"lowtide/graphs.peak_reserved_bytes": 151},
            "graphs: bit-identical": {"lowtide/graphs.bits": "1"},
            "finite": {"MemPool.plausible": False},
            "chunks move": {"graphs.moves": 0},
        },
    ),
    "full_card_training": (
        TRAINED,
        {
            "the card is full": {"free_bytes_at_end": 1 << 30},
            "blocks spill": {"spills": [0]},
            "fitting: bit-identical": {"full_card:fitting/weights": "1"},
            "spilling: bit-identical": {"full_card:spilling/losses": ["0x1p+1"]},
            "learns": {"learned": False},
        },
    ),
    "bus": (
        BUS,
        {
            "arrive": {"copies_arrive": False},
            "to the card overlap": {"rates.to the card": {"to the card, GB/s": 1e6}},
            "overlap with products": {"rates.products": {"products, TFLOP/s": 1e6}},
            "with weight in host memory": {"products.weight.identical": False},
        },
    ),
    "profiler": (
        {"card_events": 9},
        {
            "add up": {"bytes_gained.profiler": 0},
            "sees kernels": {"card_events": 0},
            "chunks move": {"moves": 0},
        },
    ),
    "fsdp2_one_rank": (
        {"attention": ["ScaledDotProductCudnnAttentionBackward0"], "learned": True},
        {
            "runs on Lowtide": {"allocator": "native"},
            "every step": {"recorded_steps": 0},
            "no finding": {"findings": {"leak": "1 MiB a step"}},
            "cuDNN": {"attention": ["ScaledDotProductFlashAttentionBackward0"]},
            "learns": {"learned": False},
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
            "a recreate costs": {"large.median.recreate": 901},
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
        TRAINED | {"seconds": [0.01] * 14},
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
def test_a_check_passes_a_healthy_card_and_fails_each_fault(name, servers):
    healthy, faults = CASES[name]
    recorded = {}

    def claims(changes):
        findings = all_checks()[name](Pretended(False, 2, servers, recorded, changes))
        return [finding for finding in findings if "claim" in finding]

    assert {claim["status"] for claim in claims(healthy)} == {PASSED}
    for words, fault in faults.items():
        failed = [claim["claim"] for claim in claims(healthy | fault) if claim["status"] == FAILED]
        assert failed, words
        assert all(words in claim for claim in failed)


def test_a_fence_is_not_blamed_for_what_an_ordinary_event_blocks_too(servers):
    blocked = {f"later_work.a side stream.runs_after_{mark}": False for mark in ("event", "fence")}
    findings = all_checks()["work_after_fence"](Pretended(False, 2, servers, {}, blocked))
    others = {(each["status"], each["reason"]) for each in findings if "reason" in each}
    assert others == {(SKIPPED, "an ordinary event on the held stream blocks it too")}


def test_a_job_that_leaks_has_a_finding(tmp_path):
    (tmp_path / "leaking.py").write_text(
        textwrap.dedent("""
            import sys, torch
            model, kept = torch.nn.Linear(1024, 1024).cuda(), []
            for _ in range(300):
                kept.append(model(torch.empty(1024, 1024, device="cuda")))
            open(sys.argv[1], "w").write("{}")
        """)
    )
    variables = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    found = answer(Gpu(simulated=True).probe("watched:run", "leaking", 1, variables=variables))
    assert list(found["findings"]) == ["leak"]


def answer(probe):
    with pytest.raises(StopIteration) as end:
        print(next(probe))  # It yields only its failure.
    return end.value.value


def test_a_job_whose_library_is_missing_is_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    [finding] = all_checks()["timm_model"](Gpu(simulated=False))
    assert (finding["status"], finding["reason"]) == (SKIPPED, "needs timm")


def test_rates_count_only_the_time_that_streams_share():
    fast, slowed, starved = [1, 2, 3, 4], [2, 4, 5, 6], [5, 6, 7, 8]
    assert bus.pieces_per_millisecond([fast, slowed, starved]) == [1, 0.5, 0]


def test_turns_never_overlap_and_go_on_without_a_process_that_dies(tmp_path):
    address, log = str(tmp_path / "turns"), []

    def member(name, mine, count):
        with contextlib.closing(mine):
            for _ in range(count):
                with mine.take():
                    log.append(name)
                    time.sleep(0.01)
                    log.append(name)

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        for name, count in {"a": 3, "b": 3, "c": 1}.items():
            threading.Thread(target=member, args=(name, turns.Turns(address), count), daemon=True).start()
        turns.conduct(listener, 3)
    assert "".join(log) == "aabbcc" + "bbaa" + "aabb"


def test_a_forked_probe_reports_how_it_ended(servers):
    server = servers[DEFAULT.pytorch_settings]
    assert Child("builtins:range", [2], server).finish() == Outcome([0, 1], None, "")
    assert Child("sys:exit", ["no card"], server).finish().error == "no card"
    assert Child("signal:raise_signal", [9], server).finish().error.startswith("killed by signal 9")


def test_a_forked_probe_that_times_out_takes_its_children_with_it(servers, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    child = Child("os:system", [f"sleep 600 > {pipe}"], servers[DEFAULT.pytorch_settings])
    with pipe.open() as held_open:
        assert child.finish(0.1).error.startswith("timed out")
        assert select.select([held_open], [], [], 60)[0]


def test_a_server_whose_imports_start_the_driver_still_runs_probes(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    (tmp_path / "torch/_dynamo.py").touch()
    (tmp_path / "looking.py").write_text("import sys\ndef has_torch(): yield 'torch' in sys.modules")
    environment = DEFAULT.environment(simulated=True)
    environment["PYTHONPATH"] = f"{tmp_path}:{environment['PYTHONPATH']}"
    with forks.server(environment) as server:
        assert Child("looking:has_torch", [], server).finish().items == [False]


def test_probes_are_forked_with_pytorch_imported(servers):
    assert Child("builtins:eval", ["['torch' in sys.modules]"], servers[""]).finish().items == [True]


def test_every_workload_is_compared():
    assert set(memory_and_time.WORKLOADS) == workloads.WORKLOADS.keys()


def test_every_check_is_in_a_part_that_has_time_for_it():
    assert schedule.SECONDS.keys() == all_checks().keys()
    for part in schedule.PARTS:
        assert sum(part.values()) < schedule.time_limit(list(part)) < 450


def test_a_model_learns_bit_for_bit_while_chunks_move_and_blocks_spill(servers):
    claims = [each for each in all_checks()["computed_training"](Gpu(True, 2, servers)) if "claim" in each]
    assert [each["status"] for each in claims] == [PASSED] * 4, claims


@pytest.mark.parametrize("name", ["fence_across_cards", "nccl_two_ranks"])
def test_one_card_skips_what_needs_two(name):
    [finding] = all_checks()[name](Gpu(simulated=False, cards=1))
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


def test_figures_are_printed_unless_a_table_shows_them(tmp_path, capsys):
    report = Report(tmp_path / "results.json", ["bare", "tabled"], simulated=False)
    report.add("bare", Outcome([figure("peak", {"live": 71, "reserved": 72})], None, ""), 0)
    report.add("tabled", Outcome([figure("hidden", 73), table("Times", [["step", 74]])], None, ""), 0)
    printed = capsys.readouterr().out
    assert "peak: live 71, reserved 72" in printed
    assert "step  74" in printed
    assert "hidden" not in printed


def gpu_check(folder, *options):
    command = [sys.executable, "-m", "gpu_check", "--simulate", *options]
    return harness.run(command, simulate=False, check=False, cwd=folder)


def test_the_price_list_is_printed_beside_the_policy(tmp_path):
    result = gpu_check(tmp_path, "--only", "idle_costs")
    figures = json.loads((tmp_path / "gpu-check.json").read_text())["checks"]["idle_costs"]["figures"]
    size, cost = figures["large"]["chunk_bytes"] >> 20, figures["large"]["median"]["move"]
    assert f"move {size} MiB {figures['policy']['move']} {cost:.0f} " in " ".join(result.stdout.split())


def test_a_part_ends_in_time_and_names_what_is_left(tmp_path):
    start = time.monotonic()
    result = gpu_check(tmp_path, "--part", "2", "--seconds", "12")
    assert time.monotonic() - start < 12
    assert result.returncode == 1
    assert result.stderr.strip().endswith("operand_ends")
    checks = json.loads((tmp_path / "gpu-check-2.json").read_text())["checks"]
    assert list(checks) == list(schedule.PARTS[1])
    assert checks["operand_ends"] == {"status": SKIPPED, "reason": "not reached"}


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
