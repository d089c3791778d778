"""Paging never changes a result, or makes a program hang, when it has several streams."""

import ctypes

import pytest
import torch

import host_kernels
from host_kernels import Place, launch
from meter import Meter
from paging import assert_as_with_room, digest, is_parked, is_short, occupy, small_card, start
from paging_job import (
    CARD,
    LENGTH,
    Job,
    call_from,
    inductors_buffer,
    pass_time,
    product,
    squeeze,
    tritons_way,
    values,
)

pytestmark = small_card(CARD)


def by_an_operator(tensor, stream):
    with torch.cuda.stream(stream):
        tensor.zero_()


def by_triton(tensor, stream):
    with torch.cuda.stream(stream):
        launch(torch.Tensor.zero_, tritons_way(tensor))


def by_address(tensor, stream):
    launch(torch.Tensor.zero_, Place.of(tensor, tensor.data_ptr()), stream=stream)


def after_record_stream(tensor, stream):
    tensor.record_stream(stream)
    by_address(tensor, stream)


def unseen(tensor, stream):
    launch(torch.Tensor.zero_, Place.of(tensor), stream=stream)


def tritons_launcher(tensor):
    return eval("lambda: it.data_ptr()", {"__name__": "triton.backends.nvidia.driver", "it": tensor})


def empty():
    return torch.empty(LENGTH, device="cuda")


class Raw:
    def __init__(self):
        self.address = torch.cuda.caching_allocator_alloc(4 * LENGTH)

    def __del__(self):
        torch.cuda.caching_allocator_delete(self.address)

    def clear(self, stream):
        launch(torch.Tensor.zero_, Place(self.address, torch.float32, (LENGTH,), (1,)), stream=stream)


@pytest.mark.parametrize(
    ("make", "clear"),
    [
        (empty, by_an_operator),
        (empty, by_address),
        (empty, after_record_stream),
        (inductors_buffer, by_triton),
        (Raw, Raw.clear),
    ],
)
def test_a_second_stream_may_fill_a_new_tensor_whose_block_was_being_copied_out(make, clear):
    def program():
        job, side = Job(depth=24), torch.cuda.Stream()
        for _ in range(2):
            job.model.zero_grad()
            loss, buffers = job.model(job.input).sum(), []
            for _ in range(8):
                torch.cuda.synchronize()
                buffers.append(make())
                clear(buffers[-1], side)
            torch.cuda.synchronize()
            del buffers
            loss.backward(), job.update()
            yield job.weights()

    assert_as_with_room(program)


@pytest.mark.parametrize("clear", [by_triton, unseen])
def test_what_a_second_stream_has_freed_stays_mapped_while_its_kernel_runs(clear):
    start()
    job, side = Job(depth=24), torch.cuda.Stream()
    for _ in range(2):
        job.model.zero_grad()
        with torch.cuda.stream(side):
            scratch = torch.empty(8 * LENGTH, device="cuda")
        x = job.layers[:16](job.input)
        clear(scratch, side)
        del scratch
        job.layers[16:](x).sum().backward()
        del x
    assert Meter().hazards() == 0 < Meter().calls("cuMemcpyAsync")


@pytest.mark.parametrize(
    ("make", "clear"),
    [(empty, by_an_operator), (empty, by_address), (Raw, Raw.clear)],
)
def test_streams_may_be_joined_after_a_free_and_before_the_next_allocation(make, clear):
    def program():
        def hook(_):
            scratch = make()
            side.wait_stream(torch.cuda.current_stream())
            clear(scratch, side)
            del scratch
            counter.add_(1)  # The pager may fetch here.
            torch.cuda.current_stream().wait_stream(side)

        job, side, counter = Job(depth=24), torch.cuda.Stream(), values()
        for at in (3, 3, 3, 4):
            job.model.zero_grad()
            (x := job.layers[:at](job.input)).register_hook(hook)
            loss = job.layers[at:](x).sum()
            del x
            loss.backward(), job.update()
            yield job.weights()

    assert_as_with_room(program)


@pytest.mark.parametrize("launcher", ["triton.backends.nvidia.driver", "torch.cuda._utils"])
def test_a_launcher_may_be_given_a_stream_that_has_waited_only_for_the_program(launcher):
    def program():
        job, side = Job(), torch.cuda.Stream()
        job.park()
        side.wait_stream(torch.cuda.current_stream())
        launch(
            torch.Tensor.sqrt_, Place.of(job.weight, call_from(launcher, job.weight.data_ptr)), stream=side
        )
        pass_time(), squeeze()
        assert not is_parked(job.weight)
        side.synchronize()
        yield job.weights()

    assert_as_with_room(program)


@pytest.mark.parametrize(
    ("caller", "is_trusted"),
    [("triton.runtime.jit", True), ("torch._inductor.runtime", True), ("torch.nn.modules.module", False)],
)
def test_a_launcher_is_trusted_only_when_it_is_given_the_current_stream(caller, is_trusted):
    start()
    (job := Job()).park()
    launcher = tritons_launcher(job.weight)
    call_from(caller, eval("lambda: launcher()", {"launcher": launcher}))  # Generated code has no name.
    assert not is_parked(job.weight)
    pass_time(), job.score(), squeeze()
    assert is_parked(job.weight) == is_trusted


@small_card(CARD, devices=2)
def test_a_kernel_on_another_device_follows_the_fetch_of_a_weight():
    start()
    (job := Job()).park()
    with torch.cuda.device(1):
        place = Place.of(job.weight, call_from("triton.runtime.jit", tritons_launcher(job.weight)))
    launch(torch.Tensor.sqrt_, place, stream=torch.cuda.Stream())
    torch.cuda.synchronize(), pass_time(), job.score(), squeeze()
    assert not is_parked(job.weight)


@small_card(CARD, devices=2)
def test_nothing_is_parked_while_another_card_has_a_graph():
    job, graph = Job(), torch.cuda.CUDAGraph()
    with torch.cuda.device(1), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        torch.empty(LENGTH, device="cuda")
    start()  # Its kernels know only the first card.
    job.score(), squeeze()
    assert not any(map(is_parked, job.layers.parameters()))
    del graph
    job.park()


def test_what_pytorch_gives_to_a_library_with_no_operator_comes_home_and_stays():
    start()
    (job := Job()).park()
    with pytest.raises((RuntimeError, TypeError)):  # The simulator has no NCCL.
        torch._C._nccl_all_reduce([job.weight])
    pass_time(), squeeze()
    assert not is_parked(job.weight)


@pytest.mark.parametrize("clear", [by_an_operator, by_address])
def test_a_second_stream_does_not_wait_for_the_first_over_a_tensor_that_never_moved(clear):
    start()
    torch.cuda.set_stream(main := torch.cuda.Stream())
    job, message, side = Job(depth=24), values(), torch.cuda.Stream()
    job.step()
    loss = job.model(job.input).sum()
    Meter().block(main.cuda_stream)  # A receive, whose peer waits for the message.
    clear(message, side)
    side.synchronize()
    Meter().unblock(main.cuda_stream)
    loss.backward()
    assert Meter().hazards() == 0 < Meter().calls("cuMemcpyAsync")


def test_a_storage_may_grow_on_a_second_stream():
    def program():
        job = Job(depth=20)
        job.score(), torch.cuda.synchronize()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            for layer in reversed(job.layers):
                layer.weight.untyped_storage().resize_(16 * LENGTH), side.synchronize()
        yield job.weights()

    assert_as_with_room(program)


def test_an_external_stream_may_be_destroyed_once_it_is_synchronised():
    def program():
        driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        torch.cuda.current_stream().synchronize()
        assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        with torch.cuda.stream(stream := torch.cuda.ExternalStream(handle.value)):
            first = Job(depth=40)
            yield first.score(), first.score()
            assert any(map(is_parked, first.layers.parameters())) == is_short()
        stream.synchronize()
        assert driver.cuStreamDestroy_v2(handle) == 0
        yield Job().step(), first.score()

    assert_as_with_room(program)


def test_each_other_stream_waits_for_a_fetch_and_keeps_the_weight_in_place():
    def program():
        job, streams = Job(), [torch.cuda.Stream() for _ in range(2)]
        job.park()
        sums = []
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for stream in streams:
            with torch.cuda.stream(stream):
                sums.append(job.weight.sum())
        squeeze()
        assert not is_parked(job.weight)
        torch.cuda.synchronize()
        yield digest(*sums), job.step()

    assert_as_with_room(program)


def test_a_graph_is_replayed_on_another_stream_after_the_fetches_for_its_capture():
    def program():
        job = Job()
        result = torch.empty_like(job.input)
        job.park()
        with torch.no_grad(), host_kernels.graph() as replay:
            product(result, job.input, job.weight)
        with torch.cuda.stream(torch.cuda.Stream()):
            replay()
        torch.cuda.synchronize()
        yield digest(result)

    assert_as_with_room(program)


def test_streams_are_watched_until_the_last_fetch_has_ended():
    def program():
        job = Job(depth=40)
        job.model.requires_grad_(False)
        yield job.score(), job.score()
        occupy(0)
        torch.cuda.synchronize()
        job.model(job.input), job.model(job.input)
        with torch.cuda.stream(torch.cuda.Stream()):
            sums = [layer.weight.sum() for layer in job.layers]
        torch.cuda.synchronize()
        yield digest(*sums)

    assert_as_with_room(program)


def test_a_job_on_a_stream_of_its_own_with_inputs_from_another():
    def program():
        own, loader = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.set_stream(own)
        job = Job(depth=20)
        for _ in range(2):
            with torch.cuda.stream(loader):
                job.input = values()
            own.wait_stream(loader)
            job.input.record_stream(own)
            yield job.step()
        yield job.weights()

    assert_as_with_room(program)
