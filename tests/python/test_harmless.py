"""Watching a program changes nothing that it can see, and costs no more as its heap grows."""

import collections
import contextlib
import ctypes
import gc
import importlib
import signal
import sys
import threading
import time
import weakref

import pytest
import torch
from torch import nn

import lowtide
from lowtide._collecting import holders
from lowtide._collecting.failures import snapshot
from lowtide._collecting.holders import census, looks, search
from lowtide._native import core
from lowtide._recorder import entries, inspection, recorder
from lowtide._tagging import names, switch
from tensors import block
from test_run import finish, start


@contextlib.contextmanager
def beside(work):
    """Another thread repeats `work` meanwhile."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


LOOKS = {
    "find": lambda: holders.find({0: [1]}, 1),
    "divide": lambda: holders.divide({1: 512}, 1, is_in_backward=False, has_autocast=True),
    "name": lambda: holders.name_of([1], 1),
    "host memory": inspection._look,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOOKS)
def test_a_tensor_that_another_thread_drops_during_a_look_is_freed(name):
    seen = collections.Counter()

    def work():
        tensor = block(1)
        time.sleep(0.001)
        del tensor
        seen[torch.cuda.memory_allocated(), gc.isenabled(), sys.getswitchinterval()] += 1

    with beside(work):
        while seen.total() < 50:
            LOOKS[name]()
            time.sleep(0.01)
    assert list(seen) == [(0, True, sys.getswitchinterval())]


def test_a_look_that_fails_keeps_nothing_and_restores_everything():
    def look():
        found = watched()
        raise ValueError(found is None)

    kept, interval = torch.ones(1), sys.getswitchinterval()
    watched = weakref.ref(kept)
    with pytest.raises(ValueError, match="False") as caught:
        looks.take(look)
    del kept
    assert (watched(), gc.isenabled(), sys.getswitchinterval()) == (None, True, interval) and caught


@pytest.mark.gpu
def test_a_handler_never_runs_inside_a_look():
    def handle(*_):
        seen.append((gc.isenabled(), (torch.ones(1, requires_grad=True) * 2).requires_grad))

    seen = []
    signal.signal(signal.SIGUSR1, handle)
    assert looks.take(lambda: (signal.raise_signal(signal.SIGUSR1), len(seen))[1]) == 0
    assert seen == [(True, True)]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_the_holder_of_a_sparse_tensor_is_found_with_no_other_thread_running(monkeypatch, layout):
    monkeypatch.delattr(core, "not_alone")
    adjacency = torch.eye(64).to_sparse(layout=getattr(torch, layout)).cuda()
    assert "`adjacency`" in holders.find({0: [adjacency.values().data_ptr()]}, 20)[0].text


def test_a_traced_function_can_still_drop_a_variable():
    def traced():
        sys._getframe().f_trace = lambda *_: None  # As coverage.py's tracer in C does.
        kept = torch.ones(1)
        watched = weakref.ref(kept)
        holders.find({0: [1]}, 0.01)
        del kept
        return watched()

    assert traced() is None


@pytest.mark.gpu
@pytest.mark.parametrize("has_formula", [True, False])
def test_a_long_graph_that_has_been_searched_is_freed_on_a_small_stack(has_formula):
    torch.library.define("other::copy", "(Tensor x) -> Tensor")
    torch.library.impl("other::copy", "cuda")(torch.empty_like)

    def work():
        total = block(2).float().requires_grad_().square().sum()
        for _ in range(4000):
            total = total * 0.99 if has_formula else torch.ops.other.copy(total)
        found.extend(lowtide.holders())

    found = []
    threading.stack_size(256 << 10)
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert "`total`" in str(found) and torch.cuda.memory_allocated() == 0


def test_a_glance_leaves_a_large_heap_unread(monkeypatch):
    data = [{"ids": [n], "label": [n]} for n in range(500_000)]
    kept = [torch.ones(8) for _ in range(12)]
    visited, visit = [], search.Search._visit
    monkeypatch.setattr(search.Search, "_visit", lambda *given: (visited.append(1), visit(*given))[1])
    found = holders.find({"kept": [each.data_ptr() for each in kept], "lost": [1]}, 60)
    assert "`kept`" in found["kept"].text and found["lost"] is not holders.NATIVE
    assert len(visited) < len(data) / 10


@pytest.mark.gpu
def test_blocks_that_a_glance_has_no_time_for_go_with_those_of_their_size():
    kept = [torch.empty(8) for _ in range(100_000)]
    sizes = {each.data_ptr(): 512 for each in kept} | {1: 1024}
    (holder, found), lost = holders.divide(sizes, 60, is_in_backward=False, has_autocast=False)
    assert "`kept`" in holder.text and len(found) == len(kept) and lost == (holders.CUT_SHORT, [1])


@pytest.mark.gpu
def test_a_census_scales_up_a_sample_of_a_long_container():
    tensors = [torch.ones(1) for _ in range(50_000)]
    instances = looks.take(lambda: census.take(torch.Tensor).instances)
    assert len(instances) < 2000
    assert sum(weight for _, weight in instances) == pytest.approx(len(tensors), rel=0.02)


@pytest.mark.gpu
def test_a_holder_in_a_library_is_found_in_a_few_glances():
    importlib.import_module("transformers.trainer")  # More modules than one glance can open.
    torch.nn.outputs = [torch.ones(8) for _ in range(12)]
    group = [each.data_ptr() for each in torch.nn.outputs]
    assert any("`outputs` in torch.nn" in holders.find({0: group}, 1)[0].text for _ in range(12))


@pytest.mark.gpu(mib=1024)
def test_with_the_collector_off_an_error_goes_through_only_the_dead():
    gc.disable()
    heap, sizes = [[] for _ in range(50_000)], []
    cycle = [block(600)]
    cycle.append(cycle)
    del cycle
    gc.callbacks.append(lambda *_: sizes.append(len(gc.get_objects(0))))
    block(600)
    assert sizes and max(sizes) < len(heap) <= len(gc.get_objects(0))


@pytest.mark.gpu(mib=1024)
def test_a_weak_references_callback_is_left_to_the_programs_own_thread():
    gc.disable()
    entry, threads = nn.Identity(), []
    entry.cycle = [entry, block(600)]
    reference = weakref.ref(entry, lambda _: threads.append(threading.get_ident()))
    del entry
    with pytest.raises(torch.OutOfMemoryError):
        block(600)
    gc.collect()
    assert threads == [threading.get_ident()] and reference() is None


def test_the_collector_goes_on_while_a_thread_of_lowtides_waits():
    has_begun, may_end, collections = threading.Event(), threading.Event(), []

    def body():
        has_begun.set()
        may_end.wait()
        yield from ()

    core.start_thread(body())
    has_begun.wait()
    gc.callbacks.append(note := lambda *_: collections.append(None))
    kept = [[] for _ in range(100 + gc.get_threshold()[0])]
    gc.callbacks.remove(note)
    may_end.set()
    assert collections and kept


@pytest.mark.gpu(mib=1024)
def test_recording_a_large_model_leaves_the_collectors_count_as_it_was():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(1000))).cuda()
    model(torch.ones(4, device="cuda"))
    gc.collect()
    kept, before = [[] for _ in range(300)], gc.get_count()
    (line,) = recorder._encoded(lambda: [entries.owners()])
    assert abs(gc.get_count()[0] - before[0]) < 10 and gc.get_count()[1:] == before[1:] and kept
    assert b"Sequential.*" in line and len(line) < 40_000


@pytest.mark.gpu(mib=1024)
def test_a_caught_error_starts_no_full_collection_for_young_garbage():
    gc.disable()
    gc.collect()
    kept, cycle, generations = block(600), [torch.ones(1)], []
    cycle.append(cycle)
    del cycle
    gc.callbacks.append(lambda _, info: generations.append(info["generation"]))
    with pytest.raises(torch.OutOfMemoryError):
        block(600)
    assert set(generations) == {0} and kept.is_cuda


@pytest.mark.gpu(mib=1024)
def test_memory_that_is_freed_while_an_error_is_looked_into_is_used(monkeypatch):
    kept = [block(600)]
    monkeypatch.setattr(holders, "of_garbage", kept.clear)
    assert block(600).is_cuda


@pytest.mark.gpu
def test_a_tracer_sees_nothing_of_lowtide():
    model, files = nn.Linear(8, 8).cuda(), set()
    optimizer = torch.optim.Adam(model.parameters())
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    for _ in range(8):
        model(torch.ones(8, device="cuda")).sum().backward()
        optimizer.step()
    sys.setprofile(None)
    assert files and not [file for file in files if file.startswith(lowtide.__path__[0])]


@pytest.mark.gpu
def test_calls_in_greenlets_that_overlap_are_each_an_iteration():
    greenlet = pytest.importorskip("greenlet")
    main = greenlet.getcurrent()

    class Waits(nn.Linear):
        def forward(self, x):
            main.switch()
            return x

    model = Waits(8, 8).cuda()
    requests = [greenlet.greenlet(lambda: model(torch.ones(8, device="cuda"))) for _ in range(6)]
    before = sum(core.read_clock().moment)
    for each in [*requests[:3] * 2, *requests[3:] * 2]:
        each.switch()
    assert sum(core.read_clock().moment) - before >= len(requests)


def test_under_gevent_no_signal_is_blocked_and_the_record_is_written(tmp_path):
    pytest.importorskip("gevent")
    source = """
        import gevent.monkey, signal
        gevent.monkey.patch_all()
        torch.ones(1, device="cuda")
        time.sleep(0.1)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """
    assert finish(start(tmp_path, source))[0] == 0
    assert '"type":"end"' in next(tmp_path.glob("record/*/*-rank-*.jsonl")).read_text()


@pytest.mark.gpu
def test_slices_of_a_model_are_not_named_anew_in_every_call(monkeypatch):
    model, named, name_tree = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))).cuda(), [], names._name_tree
    monkeypatch.setattr(names, "_name_tree", lambda *given, **more: named.append(name_tree(*given, **more)))
    for _ in range(100):
        output = model[3:](model[:3](torch.ones(8, device="cuda")))
    assert len(named) < 16
    assert ("Sequential.5", "forward") in {(each.owner, each.phase) for each in lowtide.report().owners}
    assert output.is_cuda


@pytest.mark.gpu(options={"mode": "off"})
def test_there_are_no_holders_when_lowtide_is_switched_off():
    kept = block(1)
    assert lowtide.holders() == [] and kept.is_cuda


@pytest.mark.gpu(mib=1024)
def test_a_loop_that_keeps_skipping_batches_pays_for_few_close_looks(monkeypatch):
    def take(failure, is_close_look):
        close_looks.append(is_close_look)
        until = time.thread_time() + 0.1 * is_close_look
        while time.thread_time() < until:
            pass
        return real_take(failure, False)

    close_looks, real_take = [], snapshot.take
    monkeypatch.setattr(snapshot, "take", take)
    model, inputs = nn.Linear(4, 4).cuda(), torch.empty(1, 4, device="cuda")
    for _ in range(20):
        for _ in range(10):
            model(inputs)
        with pytest.raises(torch.OutOfMemoryError):
            block(2048)
    assert sum(close_looks) < 10


class SentError(Exception):
    pass


@pytest.mark.gpu
@pytest.mark.parametrize("sent", [TimeoutError, SentError])
def test_an_exception_that_another_thread_sends_reaches_the_program(sent):
    def helper():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(threading.get_ident()), ctypes.py_object(sent)
        )
        for _ in range(1000):
            pass

    with pytest.raises(sent):
        switch.contained(helper)()
    assert core.is_tagging()
