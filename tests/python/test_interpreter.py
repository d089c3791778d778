"""All that knows CPython's insides. It needs no PyTorch, so `make test-slow` runs it on every Python."""

import collections
import ctypes
import functools
import gc
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import types
from pathlib import Path

import pytest

from lowtide._native import core

pytestmark = pytest.mark.any_torch

ALLOCATOR = Path(__file__).parents[2] / "allocator"


class Marked:
    pass


def compile_own_frames(*options):
    command = [os.getenv("CC", "cc"), f"-I{ALLOCATOR}", f"-I{sysconfig.get_path('include')}", *options]
    return subprocess.run([*command, ALLOCATOR / "bindings/own_frames.c"], capture_output=True, text=True)


def test_a_thread_reads_its_own_stack_without_the_gil(tmp_path):
    assert compile_own_frames("-shared", "-fPIC", "-o", tmp_path / "frames.so").returncode == 0
    library, seen = ctypes.CDLL(tmp_path / "frames.so"), []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_int, ctypes.c_void_p)
    def visit(code, offset, _):
        seen.append(
            (code.co_name, next(line for start, end, line in code.co_lines() if start <= offset < end))
        )
        return len(seen) < 2

    def inner():
        return library.lowtide_visit_own_frames(visit, None), sys._getframe().f_lineno

    (_, inner_line), line = inner(), sys._getframe().f_lineno
    assert seen == [("inner", inner_line), (sys._getframe().f_code.co_name, line)]


def test_a_free_threaded_python_is_refused():
    assert "free-threaded" in compile_own_frames("-E", "-DPy_GIL_DISABLED").stderr


def test_variables_are_read_with_cells_and_without_those_unset():
    outer = 1

    def function(argument, shared):
        gone = 4
        del gone
        yield lambda: shared + outer

    next(suspended := function(2, 3))
    assert dict(core.variables_of(suspended.gi_frame)) == {"argument": 2, "shared": 3, "outer": 1}


def test_the_collectors_lists_are_read_whole():
    objects = []
    for generation in (2, 0, None):
        objects += [Marked() for _ in range(5)]
        if generation is not None:
            gc.collect(generation)
    assert set(core.instances_of(Marked)) == set(objects)


def test_the_map_finds_a_dead_cycle_and_rules_out_what_leads_nowhere():
    def look():
        cycle = [Marked()]
        cycle.append(cycle)
        address = id(cycle)
        del cycle
        heap = core.map_heap((Marked,), set(), True)
        return address in map(id, heap.dead()), heap.leads_nowhere(empty), heap.leads_nowhere(full)

    empty, full = [[[]]], [[Marked()]]
    assert core.alone(10, look) == (True, True, False)


def test_a_sample_of_a_dict_passes_its_deleted_entries_once():
    """It would otherwise pass them for each item that it takes, and find the same item each time."""
    table = dict.fromkeys(range(50_000)) | {-key: Marked() for key in range(1, 5001)}
    for key in range(50_000):
        del table[key]
    instances = core.take_census([[table]], (Marked,)).instances
    assert len({id(each) for each, _ in instances}) == len(instances) > 1000


def test_no_other_thread_runs_while_one_is_alone():
    def count():
        while not done.is_set():
            counted[0] += 1

    def busy():
        before, end = counted[0], time.thread_time() + 0.03
        while time.thread_time() < end:
            pass
        return counted[0] - before

    counted, done, interval = [0], threading.Event(), sys.getswitchinterval()
    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        assert [core.alone(30, busy) for _ in range(10)] == [0] * 10
    finally:
        done.set()
    assert (gc.isenabled(), sys.getswitchinterval()) == (True, interval)


@pytest.mark.parametrize("fails", [False, True])
def test_what_a_handler_raises_comes_after_being_alone(fails):
    def handle(*_):
        events.append("handled")
        raise TimeoutError

    def work():
        signal.raise_signal(signal.SIGUSR1)
        core.alone(1, events.append, "worked")
        events.append("ended")
        assert not fails

    events, earlier = [], signal.signal(signal.SIGUSR1, handle)
    try:
        with pytest.raises(TimeoutError):
            core.alone(1, work)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert events == ["worked", "ended", "handled"]


def test_a_profiler_misses_only_the_untraced_call():
    def hidden():
        pass

    def shown():
        pass

    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    core.untraced(hidden)
    shown()
    sys.setprofile(None)
    assert names == ["shown"]


def test_an_intercepted_function_is_called_as_before():
    def function(module, *arguments, **keywords):
        return module, arguments, keywords

    assert core.tag_module_calls(function) and not core.tag_steps(function)
    assert types.MethodType(function, 1)(*[2], three=3) == (1, (2,), {"three": 3})


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it looks for signals after any instruction")
def test_a_handler_waits_for_an_uninterrupted_exit():
    class Manager:
        def __enter__(self):
            pass

        def __exit__(self, *_):
            events.append("left")

    assert core.make_uninterrupted(Manager.__exit__)
    events, earlier = [], signal.signal(signal.SIGUSR1, lambda *_: events.append("handled"))
    # Unlike a call, a subscript is not followed by a look for signals.
    raising = collections.defaultdict(functools.partial(ctypes.CDLL(None)["raise"], signal.SIGUSR1))
    with Manager():
        raising[0]
    signal.signal(signal.SIGUSR1, earlier)
    assert events == ["left", "handled"]


def test_no_collection_starts_while_one_is_alone_and_the_switch_stays_on():
    def work():
        kept = [[] for _ in range(20_000)]
        return len(kept), gc.isenabled(), len(started)

    started = []
    gc.collect()
    gc.callbacks.append(note := lambda *_: started.append(None))
    try:
        assert core.alone(10, work) == (20_000, True, 0)
        assert work()[2] > 0
    finally:
        gc.callbacks.remove(note)


def test_a_turn_of_lowtides_thread_starts_no_collection_and_leaves_no_frame():
    def body():
        seen.extend([threading.get_ident(), [[] for _ in range(500)]])
        yield [wake], 60
        done.set()

    seen, done, wake, threads = [], threading.Event(), os.eventfd(0), set()
    gc.callbacks.append(note := lambda *_: threads.add(threading.get_ident()))
    thresholds = gc.get_threshold()
    gc.set_threshold(10)
    core.start_thread(body())
    deadline = time.monotonic() + 30
    while (not seen or seen[0] in sys._current_frames()) and time.monotonic() < deadline:
        time.sleep(0.01)
    gc.set_threshold(*thresholds)
    gc.callbacks.remove(note)
    assert seen[0] not in {*sys._current_frames(), *threads}
    os.eventfd_write(wake, 1)
    assert done.wait(30)


@pytest.mark.parametrize("generation", range(3))
def test_no_finaliser_or_callback_runs_on_a_thread_of_lowtides(generation):
    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            threads.append(threading.get_ident())

    def body():
        may_begin.wait()
        kept = [[] for _ in range(400_000)]  # enough for a collection of each generation
        has_ended.set()
        yield from kept[:0]

    threads, may_begin, has_ended = [], threading.Event(), threading.Event()
    core.start_thread(body())
    cycle = Cycle()
    if generation:
        gc.collect(generation - 1)
    del cycle
    gc.callbacks.append(lambda *_: threads.append(threading.get_ident()))
    callbacks = [*gc.callbacks]
    may_begin.set(), has_ended.wait()
    assert gc.callbacks == callbacks
    gc.callbacks.pop()
    threads[:] = set(threads) - {threading.get_ident()}
    gc.collect()
    assert threads == [threading.get_ident()]


def test_lowtides_thread_never_sets_the_programs_collection_back():
    def body():
        for _ in range(20):
            [[] for _ in range(200)]
            yield [], 0
        has_ended.set()

    has_ended = threading.Event()
    gc.collect()
    kept = [[] for _ in range(gc.get_threshold()[0] - 100)]
    before = gc.get_count()[0]
    core.start_thread(body())
    has_ended.wait()
    assert gc.get_count()[0] >= before > len(kept) // 2
