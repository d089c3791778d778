"""mode:observe: the accounts of PyTorch's own allocator."""

import gc
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import cuda, nn

import lowtide
from lowtide._collecting import holders
from lowtide._native import core
from models import LOGITS, Net, batch, held, train
from tensors import MIB, block

pytestmark = pytest.mark.gpu(mib=1024, options={"mode": "observe"})
EXPANDABLE = pytest.mark.gpu(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


@pytest.mark.parametrize("_settings", ["default", pytest.param("expandable", marks=EXPANDABLE)])
def test_figures_are_pytorchs_own(_settings):
    model = Net().cuda()
    list(train(model, 3))
    unsplit = block(19.5)  # PyTorch's default counts its whole segment of 20 MiB.
    report, metrics = lowtide.report(), lowtide.metrics()
    assert cuda.get_allocator_backend() == "native"
    assert sum(report.kinds.values()) == metrics["live"] == cuda.memory_allocated() > unsplit.nbytes
    assert sum(report.kinds_at_peak.values()) == metrics["peak_live"] == cuda.max_memory_allocated()
    assert (metrics["reserved"], metrics["step"]) == (cuda.memory_reserved(), 3)
    assert report.kinds["gradients"] == report.kinds["parameters"] > 0
    assert "NCCL_GRAPH_REGISTER" not in os.environ


def test_a_leak_has_its_owner_and_holder():
    kept = [logits.detach() for logits in train(Net().cuda(), 30)]
    [leak] = lowtide.report().leaks
    assert (leak.owner, leak.bytes_per_step) == ("Net.head", LOGITS)
    assert "`kept`" in leak.held_by
    kept.clear()
    assert ("Net.head", "forward") not in held()


@pytest.mark.gpu(install=False)
def test_it_can_be_installed_in_a_running_program():
    model, early, dropped = Net().cuda(), block(64), block(32)
    steps = train(model, 4)
    next(steps)
    lowtide.install(mode="observe")
    del dropped
    list(steps)
    report = lowtide.report()
    assert sum(report.kinds.values()) == cuda.memory_allocated()
    assert (report.step, report.kinds["parameters"] > 0) == (3, True)
    assert (lowtide.holders()[0].bytes, "`early`" in lowtide.holders()[0].held_by) == (early.nbytes, True)


@pytest.mark.gpu(install=False)
def test_a_thread_may_allocate_while_it_is_installed():
    def churn():
        for _ in range(20_000):
            block(0.001)

    block(1)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(churn)
        lowtide.install(mode="observe")
        running.result()
    assert lowtide.holders() == []


@pytest.mark.parametrize("module", ["cuda", "accelerator"])
def test_resetting_pytorchs_peak_resets_the_owners_at_the_peak(module):
    with lowtide.scope("before"):
        block(100)
    getattr(torch, module).reset_peak_memory_stats()
    with lowtide.scope("after"):
        block(10)
    assert [owner.owner for owner in lowtide.report().owners_at_peak] == ["after"]


def test_an_error_keeps_pytorchs_words_and_observers_and_gains_a_cause():
    model, told = Net().cuda(), []
    list(train(model, 3))
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: told.append(figures))
    with pytest.raises(torch.OutOfMemoryError, match="expandable_segments") as caught:
        model(batch(20_000))
    assert "\nCause (" in str(caught.value) and "spill" not in str(caught.value)
    assert len(told) == 1
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_an_error_in_backward_gains_a_cause():
    weight = torch.empty(150 * MIB, device="cuda", requires_grad=True)
    with pytest.raises(torch.OutOfMemoryError, match=r"\nCause \("):
        weight[:8].sum().backward()


def test_fragments_are_named_with_the_way_out():
    block(900)
    pieces = [block(100) for _ in range(9)]
    del pieces[::2]
    with pytest.raises(torch.OutOfMemoryError, match=r"Cause \(stranded\).*\nFix: Remove mode:observe"):
        block(300)


@pytest.mark.gpu(env={"TORCH_CUBLAS_WORKSPACE_CACHE": "1"})
def test_cublas_workspaces_are_known():
    x = torch.empty(64, 64, device="cuda")
    cuda.current_blas_handle()
    assert lowtide.report().kinds["cublas_workspaces"] == cuda.memory_allocated() - x.nbytes > 0


@pytest.mark.gpu(install=False, env={"LOWTIDE_CONF": "mode:observe"})
def test_an_operator_may_observe_a_script_that_sets_a_limit():
    with pytest.warns(RuntimeWarning, match="ignores `limit`"):
        cuda.memory.change_current_allocator(lowtide.allocator(limit="8MiB"))
    assert block(100).nbytes == lowtide.metrics()["live"]


def test_the_mode_cannot_change_afterwards():
    lowtide.install(mode="observe")
    with pytest.raises(ValueError, match="already running"):
        lowtide.install()


@pytest.mark.gpu(env={"TORCH_CUBLAS_WORKSPACE_CACHE": "1"})
def test_the_program_may_still_choose_its_workspace_after_its_first_tensors():
    block(32)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
    cuda.current_blas_handle()
    assert cuda.memory_allocated() < 2 * MIB


def test_the_recorder_follows_the_trace_alone():
    """Asking PyTorch would hold the GIL while its allocator waits for the card."""
    kept = block(19.5)
    block(100)
    cuda.empty_cache()
    [counters] = core.used_devices()
    assert (counters.live, counters.reserved) == (kept.nbytes, cuda.memory_reserved())


@pytest.mark.parametrize("mode", ["moving", "observe"])
@pytest.mark.gpu(install=False)
def test_holders_need_no_tagging(mode):
    lowtide.install(mode=mode, tagging=False)
    kept = block(64)
    assert [each.bytes for each in lowtide.holders()] == [kept.nbytes]


class Sample:
    def __init__(self, features):
        self.features, self.itself = features, self


def infer(keep, passes, mib=64):
    gc.set_threshold(1_000_000)  # as in a loop that makes few objects
    model = nn.Linear(8, 1024).cuda().requires_grad_(False)
    for _ in range(passes):
        keep(model(torch.empty(256 * mib, 8, device="cuda")))


@pytest.mark.parametrize(("mib", "share"), [(7, 1.0), (64, 1.0), (400, 1.0), (32, 0.25)])
def test_dead_cycles_are_collected_before_they_fill_the_card(mib, share):
    cuda.set_per_process_memory_fraction(share)
    with pytest.warns(lowtide.LeakWarning, match="dead reference cycles through `Sample`") as caught:
        infer(Sample, 4096 // mib, mib)
    assert len(caught) == 1


def test_cycles_with_finalisers_are_collected_by_python_as_often_as_ever():
    class Lease(Sample):
        def __del__(self):
            pass

    def keep(features):
        gc.set_threshold(700)
        Lease(features), log.append([[] for _ in range(100)])

    warnings.simplefilter("ignore", lowtide.LeakWarning)
    log, _weights = [], block(780)
    infer(keep, 100, mib=20)


@pytest.mark.parametrize("how", ["disabled", "no threshold"])
def test_a_collector_that_is_switched_off_is_left_alone(how):
    def keep(features):
        gc.disable() if how == "disabled" else gc.set_threshold(0)
        Sample(features)

    warnings.simplefilter("ignore", lowtide.LeakWarning)
    with pytest.raises(torch.OutOfMemoryError, match=r"Cause \(leak\).*dead reference cycles"):
        infer(keep, 20)


@pytest.mark.gpu(env={"CUBLAS_WORKSPACE_CONFIG": ":16:8", "CUBLASLT_WORKSPACE_SIZE": 128})
@pytest.mark.parametrize(("job", "most_looks"), [("leaking", 7), ("full", 1)])
def test_a_job_without_dead_cycles_pays_for_few_looks_and_no_full_collection(job, most_looks, monkeypatch):
    looks, collections, look = [], [], holders.of_garbage
    monkeypatch.setattr(holders, "of_garbage", lambda: looks.append(1) or look())
    monkeypatch.setattr(gc, "collect", lambda *generation: collections.append(generation))
    warnings.simplefilter("ignore", lowtide.LeakWarning)
    kept = [block(980 if job == "full" else 20)]
    infer(kept.append if job == "leaking" else id, 245, mib=4)
    assert looks and () not in collections and len(looks + collections) <= most_looks
