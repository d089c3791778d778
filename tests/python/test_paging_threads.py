"""Paging never changes a result when several threads use the card."""

import _thread
import contextlib
import functools
import itertools
import pickle
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import host_kernels
from meter import Meter
from paging import assert_as_with_room, digest, is_parked, is_short, occupy, small_card, start
from paging_job import CARD, FREE, Job, JobWithMomentum, pass_time, squeeze, tritons_way, warm_up
from tensors import block

pytestmark = small_card(CARD)


@contextlib.contextmanager
def stalled(action):
    """Another thread runs it, and stops between taking its operator's addresses and launching the kernel."""
    has_addresses, may_launch, launch = threading.Event(), threading.Event(), host_kernels._touch
    main, result = threading.get_ident(), Future()

    def wait_and_launch(*places):
        if threading.get_ident() != main:
            has_addresses.set(), may_launch.wait()
        launch(*places)

    with mock.patch.object(host_kernels, "_touch", wait_and_launch):
        _thread.start_new_thread(lambda: result.set_result(bool(action().numel())), ())
        has_addresses.wait()
        yield
        may_launch.set()
        assert result.result(10)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("action", [torch.Tensor.sqrt_, torch.sum])
def test_nothing_moves_while_another_thread_is_in_an_operator_from_before_the_watch(mode, action):
    def program():
        with mode():
            job = Job()
            occupy(0), [job.score() for _ in range(4)]
        torch.cuda.empty_cache(), occupy(CARD - FREE)
        with stalled((torch.no_grad if action is torch.sum else mode)()(lambda: action(job.weight))):
            held = [block(2).fill_(0xFF) for _ in range(FREE // 2)]
            assert not is_parked(job.weight)
        del held
        pass_time(), squeeze()
        assert is_parked(job.weight) == is_short()
        yield digest(job.weight)

    assert_as_with_room(program)


def test_nothing_moves_while_such_an_operator_is_in_a_hook():
    def pack(tensor):
        squeeze(), pass_time(), squeeze()
        return tensor

    def program():
        warm_up(job := Job())
        job.model.zero_grad(), torch.cuda.empty_cache(), occupy(CARD - FREE)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = job.weight * job.input
        assert not is_parked(job.weight)
        yield digest(result), squeeze()

    assert_as_with_room(program)


@pytest.mark.parametrize("where", ["backward", "step"])
def test_nothing_moves_until_a_part_of_a_step_that_had_room_to_spare_has_ended(where):
    def run_short_and_launch(*places):
        if next(kernels) == 2:
            torch.cuda.empty_cache(), occupy(CARD - 96)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: (squeeze(), pass_time(), squeeze())).result()
            assert not any(map(is_parked, job.layers.parameters()))
        launch(*places)

    def program():
        nonlocal job
        warm_up(job := JobWithMomentum())
        job.model.zero_grad()
        loss = job.model(job.input).sum()
        for name, part in (("backward", loss.backward), ("step", job.update)):
            with mock.patch.object(host_kernels, "_touch", run_short_and_launch if name == where else launch):
                part()
        occupy(CARD - 96), job.score(), pass_time(), squeeze(), [block(8) for _ in range(12)]
        assert is_parked(job.weight) == is_short()
        yield job.step(), job.weights()

    job, kernels, launch = None, itertools.count(), host_kernels._touch
    assert_as_with_room(program)


def test_a_profiler_sees_a_backward_pass_that_has_room_to_spare():
    def names(action):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            action()
        return {each.name for each in profile.events()}

    start()
    warm_up(job := JobWithMomentum())
    assert {"aten::tanh_backward", "aten::add_"} <= names(job.step)
    job.weight.register_hook(lambda gradient: in_hook.update(names(gradient.neg)))
    in_hook = set()
    job.step()
    assert "aten::neg" in in_hook


def test_a_profiler_that_a_signal_starts_in_a_step_outlasts_it():
    start()
    warm_up(job := JobWithMomentum())
    profile, prepare = (
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]),
        job.optimizer._init_group,
    )
    with mock.patch.object(job.optimizer, "_init_group", lambda *it: (profile.start(), prepare(*it))[1]):
        job.step()
    job.step(), profile.stop()
    assert "aten::tanh" in {each.name for each in profile.events()}


def test_work_that_outlasts_a_backward_pass_holds_up_no_paging(tmp_path):
    """DDP keeps Gloo's work, and that keeps the state of the thread that began it."""
    start()
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    wrap = functools.partial(torch.nn.parallel.DistributedDataParallel, find_unused_parameters=True)
    warm_up(job := Job(wrap=wrap, depth=6))
    torch.cuda.empty_cache(), occupy(CARD - 96)
    with torch.no_grad():
        squeeze(), job.layers(job.input), pass_time(), [block(8) for _ in range(12)]
    assert is_parked(job.weight)


def test_pickling_never_reads_a_block_that_a_weight_has_left():
    """Another thread could be given that block."""

    def check_and_launch(read, written):
        blocks = [each for segment in torch.cuda.memory_snapshot() for each in segment["blocks"]]
        live = {each["address"] for each in blocks if each["state"] == "active_allocated"}
        assert {each.address for each in read} <= live
        launch(read, written)

    def program():
        job = Job(depth=40)
        job.score(), job.score()
        with mock.patch.object(host_kernels, "_touch", check_and_launch):
            pickles = [pickle.dumps(each.weight.data) for each in job.layers]
        yield [digest(pickle.loads(each)) for each in pickles]

    launch = host_kernels._touch
    assert_as_with_room(program)


def test_other_threads_run_while_an_address_waits_for_its_fetch():
    def program():
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        (job := Job()).park()
        with ThreadPoolExecutor(1) as other:
            other.submit(
                Meter().block, stream.cuda_stream
            ).result()  # A receive, whose peer waits for a send.
            other.submit(time.sleep, 0.2), other.submit(Meter().unblock, stream.cuda_stream)
            job.weight.data_ptr()
        yield job.weights()

    assert_as_with_room(program)


def test_a_thread_that_only_waits_holds_nothing_up():
    def program():
        warm_up(job := Job())
        threading.Thread(target=torch.inference_mode()(threading.Event().wait), daemon=True).start()
        job.model.zero_grad(), torch.cuda.empty_cache(), occupy(CARD - FREE), squeeze()
        assert is_parked(job.weight) == is_short()
        yield job.score()

    assert_as_with_room(program)


def test_two_threads_train_at_once():
    def program():
        jobs, both = [Job(depth=8), Job(depth=8)], threading.Barrier(2)

        def train(job):
            both.wait()
            return job.step(), job.step(), job.weights()

        with ThreadPoolExecutor(2) as pool:
            yield from pool.map(train, jobs)

    assert_as_with_room(program)


def test_greenlets_may_leave_custom_functions_in_any_order():
    import gevent

    class Remote(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            gevent.sleep(0)
            return x * 2

    def program():
        job = Job(depth=40)
        for _ in range(3):
            yield job.score()
            with torch.no_grad():
                gevent.joinall([gevent.spawn(Remote.apply, job.input) for _ in range(3)], raise_error=True)
                for layer in job.layers:
                    host_kernels.launch(torch.Tensor.sqrt_, tritons_way(layer.weight))
                    pass_time()
        yield job.weights()

    assert_as_with_room(program)
