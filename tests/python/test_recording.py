"""What a rank writes of itself, and what it can tell of its own host memory."""

import ctypes
import dataclasses
import json
import os
import re
import resource
import subprocess
import sys
import time
import types

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

import lowtide
from lowtide._base.procfs import ProcFs
from lowtide._cli.run import stacks, stall_report
from lowtide._collecting import failures, outside
from lowtide._native import core
from lowtide._recorder.descriptors import Descriptors
from lowtide._recorder.inspection import Inspector
from lowtide._types.messages import Goodbye, Status
from lowtide._types.record import Crash, Failures
from meter import Meter
from tensors import MIB
from test_run import findings, finish, start


def lines_of(folder, kind):
    files = folder.glob("record/*/*-rank-*.jsonl")
    return [
        line
        for file in files
        for line in map(json.loads, file.read_text().splitlines())
        if line["type"] == kind
    ]


def test_the_record_is_of_the_whole_run(tmp_path):
    source = """
        model = torch.nn.Linear(64, 1024).cuda().requires_grad_(False)
        for step in range(3000):
            model(torch.empty(65536 if step == 2345 else 64 + step % 50, 64, device="cuda"))
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.empty_cache()
        try:
            torch.empty(1 << 30, device="cuda")
        except torch.OutOfMemoryError:
            list(train(model, 8))
        raise ValueError("shapes differ")
    """
    assert finish(start(tmp_path, source))[0] == 1
    steps, sample = lines_of(tmp_path, "step"), lines_of(tmp_path, "sample")[-1]
    highest, (device,) = max(steps, key=lambda step: step["peak"]), sample["devices"]
    assert (highest["step"], highest["shape"], len(steps) < 1500) == (2345, [65536, 64], True)
    assert highest["peak"] == device["peak_live"] <= device["peak_reserved"] < device["total"] == 1024 * MIB
    assert sum(lines_of(tmp_path, "owners")[-1]["kinds_at_peak"].values()) == highest["peak"] > 256 * MIB
    assert (sample["failures"]["count"], findings(tmp_path)) == (1, [])
    assert lines_of(tmp_path, "end")[0]["exception"]["text"] == "shapes differ"
    assert lines_of(tmp_path, "header")[0]["simulated"] and lines_of(tmp_path, "forecast")[-1]["points"]


@pytest.mark.parametrize("conf", ["", "mode:observe"])
def test_the_report_works_out_an_errors_cause_from_its_snapshot(tmp_path, conf):
    source = """
        model, kept = torch.nn.Linear(64, 1024).cuda().requires_grad_(False), []
        while True:
            kept.append(model(torch.empty(8192, 64, device="cuda")))
    """
    assert finish(start(tmp_path, source, LOWTIDE_CONF=conf))[0] == 1
    said = [line for line in lines_of(tmp_path, "finding") if line["kind"] == "out_of_memory"][-1]
    assert said["cause"] == "leak" and "`kept`" in said["text"]
    for file in tmp_path.glob("record/*/*-rank-*"):
        lines = map(json.loads, file.read_text().splitlines())
        blanked = (
            {**line, "cause": None, "text": ""} if line["type"] == "finding" else line for line in lines
        )
        file.write_text("".join(f"{json.dumps(line)}\n" for line in blanked))
    found = findings(tmp_path)[0]
    assert (found["cause"], found["text"]) == (said["cause"], said["text"])


@pytest.mark.gpu(mib=1024)
def test_the_core_gives_each_type_exactly_its_fields():
    failed = []
    failures.listeners.append(lambda failure, *_: failed.append(failure))
    model = nn.Linear(64, 1024).cuda()
    kept = [model(torch.empty(64, 64, device="cuda")) for _ in range(30)]
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 30, device="cuda")
    survey, (failure,) = core.survey(80, False, None), failed
    made = [survey, survey.owners[0], survey.growth[0], survey.growth[0].leak, core.read_clock()]
    made += [failure, failure.card, failure.tally, failure.current]
    for each in (*made, *core.used_devices(), *core.largest_blocks(0, len(kept))):
        assert vars(each).keys() == {field.name for field in dataclasses.fields(each)}
        msgspec.convert(msgspec.to_builtins(each), type(each))


def test_running_out_of_memory_under_pytorchs_allocator_is_found(tmp_path):
    assert finish(start(tmp_path, 'torch.empty(1 << 30, device="cuda")', LOWTIDE_CONF="mode:off"))[0] == 1
    assert [finding["kind"] for finding in findings(tmp_path)] == ["out_of_memory"]


@pytest.mark.any_torch
def test_loading_a_model_is_no_spike_and_a_worker_with_a_context_is_named(tmp_path):
    source = """
        def join(_):
            torch.cuda.set_device(0)
        def steps(seconds):
            for _ in train(model, 20 * seconds):
                time.sleep(0.05)
        if __name__ == "__main__":
            model = torch.nn.Linear(64, 8).cuda()
            options = dict(num_workers=1, worker_init_fn=join, multiprocessing_context="spawn")
            loader = torch.utils.data.DataLoader(range(9), **options)
            for _ in loader:
                time.sleep(0.1)
            steps(3)
            teacher = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(12)))
            steps(3)
    """
    assert finish(start(tmp_path, source))[0] == 0
    assert [(each["kind"], each["role"]) for each in findings(tmp_path)] == [("worker_context", "worker")]


SETTLED_THEN = """
    model = torch.nn.Linear(64, 8).cuda()
    for seconds in (4, 0, 4):
        if not seconds:
            kept = {}
        for _ in train(model, 20 * seconds):
            time.sleep(0.05)
"""


def test_a_spike_of_pinned_memory_is_explained(tmp_path):
    source = SETTLED_THEN.format("torch.zeros(520 << 20, dtype=torch.uint8, pin_memory=True)")
    assert finish(start(tmp_path, source))[0] == 0
    (spike,) = findings(tmp_path)
    assert "pinned: 1.00 GiB" in spike["text"] and "504.00 MiB lost to rounding" in spike["text"]


def texts(kept, _):
    kept.extend(f"{len(kept)} {index}" * 2000 for index in range(100))


def arrays(kept, _):
    kept.append({"scores": np.ones(1 << 17)})


def slices(kept, _):
    kept.append(np.ones((1000, 40))[0])


def converted(kept, _):
    kept.append(torch.ones(1 << 16).numpy())


def tensors(kept, _):
    kept.append(torch.ones(1 << 18))


def losses(kept, model):
    kept.append(model(torch.empty(8, 8, device="cuda")).sum())
    kept[-1].backward()


def chain(kept, model):
    loss = model(torch.empty(8, 8, device="cuda")).sum()
    loss.backward()
    kept[:] = [loss + sum(kept)]


def profiled(kept, model):
    if not kept:
        kept.append(
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
        )
        kept[0].start()
    model(torch.empty(8, 8, device="cuda")).sum().backward()


def pinned(kept, _):
    kept.append(torch.empty(600_000, pin_memory=True))


PARTS = {
    texts: r"Python objects: .* `str` .*held by the list `kept`",
    arrays: r"Python objects: .* `numpy.ndarray` .*held by the list `kept`",
    slices: r"Python objects: .* `numpy.ndarray` .*held by the list `kept`.*slice",
    converted: r"Python objects: [^`]* `Tensor` [^`]*held by the list `kept`",
    tensors: r"Python objects: .* `Tensor` .*held by the list `kept`",
    losses: r"autograd graphs, .*held by the list `kept`.*`.item",
    chain: r"an autograd graph that each step adds to, held by .*`kept",
    profiled: r"`torch.profiler` is running",
    pinned: r"pinned memory. More and more .*rounding each one up to a power of two",
}


@pytest.mark.gpu(mib=1024)
@pytest.mark.parametrize("name", [grow.__name__ for grow in PARTS])
def test_growth_is_divided_into_its_parts(name):
    def level():
        return sum(ProcFs().status(os.getpid())[:2])

    grow, kept, inspector = globals()[name], [], Inspector()
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(200))).cuda()
    for mib in (16, 24):
        goal = level() + mib * MIB
        while level() < goal:
            grow(kept, model)
        said = inspector.explain(60)
    assert re.search(PARTS[grow], said.partition("\n")[0]), said
    assert sum(map(int, re.findall(r"^(\d+)%", said, re.MULTILINE))) < 120, said


@pytest.mark.gpu(mib=1024)
def test_two_lists_that_grow_alike_are_both_named():
    inspector, scores, labels = Inspector(), [], []
    inspector.explain(60)
    for _ in range(20):
        scores.append(np.ones(1 << 17))
        labels.append(np.ones(1 << 17))
    said = inspector.explain(60)
    assert "`scores`" in said and "`labels`" in said


@pytest.mark.gpu(mib=1024)
def test_arrays_that_several_objects_share_are_python_objects():
    inspector = Inspector()
    inspector.explain(60)
    figures = [types.SimpleNamespace(data=(data := np.ones(1 << 17)), original=data) for _ in range(30)]
    assert re.search(r"Python objects: 30 more `numpy.ndarray`.*`figures`", inspector.explain(60)) and figures


@pytest.mark.gpu(mib=1024)
def test_a_data_set_in_shards_does_not_hide_what_grows():
    shards = [[(None,)] * 1000 for _ in range(1000)], [[(None,)] * 1000 for _ in range(1000)]
    inspector, state = Inspector(), {"logs": {"train": {"scores": []}}}
    inspector.explain(60)
    state["logs"]["train"]["scores"] += (np.ones(1 << 17) for _ in range(30))
    assert re.search(r"30 more `numpy.ndarray`.*'scores'", inspector.explain(60)) and shards


@pytest.mark.gpu(mib=1024)
def test_heap_that_was_freed_is_no_leak():
    inspector = Inspector()
    inspector.explain(60)
    pairs = [(b"x" * (50_000 + index), b"y" * (600 + index)) for index in range(1000)]
    kept = [small for _, small in pairs]
    del pairs
    assert "freed and not returned" in inspector.explain(60).partition("\n")[0] and kept


@pytest.mark.gpu(mib=1024)
def test_kept_tensors_from_workers_are_found_by_their_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    descriptors = Descriptors()
    assert descriptors.look(0) is None
    labels = [torch.ones(1).share_memory_() for _ in range(600)]
    assert "held by the list `labels`" in descriptors.look(0).text and labels


@pytest.mark.gpu(mib=4096)
def test_steady_growth_outside_the_allocator_is_warned_of_and_a_jump_is_not(monkeypatch):
    monkeypatch.setattr(outside, "INTERVAL", 0)
    model = nn.Linear(8, 8).cuda()

    def steps(sizes):
        for mib in sizes:
            Meter().call("occupy", 0, ctypes.c_size_t(mib * MIB))
            model(torch.empty(8, device="cuda"))

    steps([0] * 8 + [1000] * 100)
    assert outside.standing == {}
    with pytest.warns(lowtide.LeakWarning, match="outside PyTorch's allocator has grown"):
        steps(range(1000, 2000, 8))


@pytest.mark.any_torch
@pytest.mark.skipif(stacks.find_py_spy() is None, reason="needs py-spy")
def test_a_stall_shows_the_workers_and_what_came_before():
    source = (
        "import os, time\ndef decode(): print(flush=True); time.sleep(60)\nos.wait() if os.fork() else "
        "decode()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", source], stdout=subprocess.PIPE, start_new_session=True
    ) as rank:
        rank.stdout.readline()
        failed = Failures(1, 40, time.time(), MIB, "train.py:9")
        status = Status(pid=rank.pid, rank=1, step=59, failures=failed, memory={"anonymous": 0, "shared": 0})
        ended = 0, Goodbye("end", Crash("KeyError", "'label'"), 2)
        reader = stacks.Stacks(types.SimpleNamespace(ask=lambda *_: {}, running=list))
        found = stall_report.of([status], 5, reader, [ended])
        os.killpg(rank.pid, 9)
    assert "Rank 1 ran out of memory at train.py:9 in step 40" in found.text and "with KeyError" in found.text
    assert "1 worker of rank 1" in found.stack and "in decode" in found.stack


@pytest.mark.gpu(mib=1024)
def test_a_sweep_of_widths_is_not_taken_for_a_growing_input():
    for width in range(256, 2049, 256):
        model = nn.Linear(width, width).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(4):
            model(torch.empty(64, width, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert lowtide.report().forecast is None
