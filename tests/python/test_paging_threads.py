"""Paging never changes a result when several threads use the card."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import host_kernels
from paging import assert_as_with_room, digest, is_parked, is_short, occupy, small_card
from paging_job import CARD, FREE, Job, pass_time, squeeze, warm_up
from tensors import block

pytestmark = small_card(CARD)


@contextlib.contextmanager
def stalled(action):
    """Another thread runs it, and stops between taking its operator's addresses and launching the kernel."""
    has_addresses, may_launch, launch = threading.Event(), threading.Event(), host_kernels._touch

    def wait_and_launch(*places):
        if threading.current_thread() is not threading.main_thread():
            has_addresses.set(), may_launch.wait()
        launch(*places)

    with mock.patch.object(host_kernels, "_touch", wait_and_launch), ThreadPoolExecutor() as pool:
        result = pool.submit(action)
        has_addresses.wait()
        try:
            yield
        finally:
            may_launch.set()
        result.result()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_moves_while_another_thread_is_in_an_operator_from_before_the_watch(mode):
    def program():
        warm_up(job := Job())
        job.model.zero_grad(), torch.cuda.empty_cache(), occupy(CARD - FREE)
        with stalled(mode()(lambda: job.weight.sqrt_())):
            held = [block(2).fill_(0xFF) for _ in range(FREE // 2)]
            assert not is_parked(job.weight)
        del held
        pass_time(), squeeze()
        assert is_parked(job.weight) == is_short()
        yield digest(job.weight)

    assert_as_with_room(program)


def test_a_thread_that_only_waits_holds_nothing_up():
    def program():
        warm_up(job := Job())
        threading.Thread(target=threading.Event().wait, daemon=True).start()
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
