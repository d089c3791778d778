"""Paging never changes a result when code, a graph or another process keeps an address."""

import ctypes
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import host_kernels
from host_kernels import Place, launch
from meter import Meter
from paging import assert_as_with_room, digest, is_parked, is_short, occupy, paged, small_card, start
from paging_job import (
    CARD,
    FREE,
    LENGTH,
    Job,
    Layer,
    call_from,
    pass_time,
    product,
    squeeze,
    tritons_way,
    values,
    warm_up,
)
from tensors import block

pytestmark = small_card(CARD)


TAKERS = {
    "tensor": lambda tensor: tensor.data_ptr(),
    "storage": lambda tensor: tensor.untyped_storage().data_ptr(),
    "typed storage": lambda tensor: tensor._typed_storage()._data_ptr(),
    "tree_map": lambda tensor: tree_map(torch.Tensor.data_ptr, tensor),
    "another library": lambda tensor: call_from("torch_scatter", tensor.data_ptr),
}


@pytest.mark.parametrize("way", TAKERS)
def test_the_program_may_keep_an_address_from_before_the_first_step(way):
    def program():
        job = Job()
        kept = Place.of(job.weight, TAKERS[way](job.weight))
        for _ in range(2):
            yield job.step()
            pass_time(), squeeze()
            assert not is_parked(job.weight) and (paged().parameters > 0) == is_short()
            launch(torch.Tensor.abs_, kept), launch(torch.Tensor.sqrt_, kept)
        yield job.weights()

    assert_as_with_room(program)


def through_dlpack(tensor, stream):
    return address_in(tensor.detach().__dlpack__(stream=stream.cuda_stream), tensor)


def through_a_capsule(tensor, _):
    return address_in(torch.utils.dlpack.to_dlpack(tensor.detach()), tensor)


def address_in(capsule, tensor):
    return Place.of(tensor, pointer_in(capsule, b"dltensor")[0])


def pointer_in(capsule, name):
    read = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)
    return read(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


def through_the_exchange_table(tensor, _, wrap=torch.Tensor.detach):
    """As tvm-ffi does."""
    exported, managed = wrap(tensor), ctypes.POINTER(ctypes.c_size_t)()
    table = pointer_in(type(exported).__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(table[3])
    assert export(exported, ctypes.byref(managed)) == 0
    return Place.of(tensor, managed[4])


def through_the_read_only_table(tensor, stream):
    wrapper = getattr(torch.utils.dlpack, "ReadOnlyTensorWrapper", torch.Tensor.detach)
    return through_the_exchange_table(tensor.detach(), stream, wrapper)


def through_the_array_interface(tensor, _):
    return Place.of(tensor, tensor.detach().__cuda_array_interface__["data"][0])


def through_a_slice_of_the_storage(tensor, _):
    return Place.of(tensor, tensor.untyped_storage()[:].data_ptr())


@pytest.mark.parametrize(
    "export",
    [
        through_dlpack,
        through_a_capsule,
        through_the_exchange_table,
        through_the_read_only_table,
        through_the_array_interface,
        through_a_slice_of_the_storage,
    ],
)
def test_an_exported_weight_comes_home_and_stays(export):
    def program():
        job, stream = Job(), torch.cuda.Stream()
        job.park()
        torch.cuda.synchronize()
        kept = export(job.weight, stream)
        assert not is_parked(job.weight)
        with torch.cuda.stream(stream):
            launch(torch.Tensor.sqrt_, kept)
        stream.synchronize()
        yield job.score()
        squeeze()
        launch(torch.Tensor.sqrt_, kept)
        yield job.score()

    assert_as_with_room(program)


def test_a_weight_that_another_process_has_comes_home_and_stays():
    def serve(connection):
        shared = pickle.loads(connection.recv_bytes())
        connection.recv()
        shared.sqrt_()
        connection.send(digest(shared))

    def program():
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=serve, args=[theirs], daemon=True).start()
        theirs.close()
        job = Job()
        job.park()
        ours.send_bytes(ForkingPickler.dumps(job.weight.detach()))
        yield job.score()
        squeeze()
        ours.send("write")
        assert ours.recv() == digest(job.weight)
        yield job.score()

    assert_as_with_room(program)


def test_weights_can_be_shared_as_soon_as_a_neighbour_has_left():
    start()
    job = Job(depth=40)
    job.score()
    assert any(is_parked(each.weight) for each in job.layers)
    occupy(0)
    for each in job.layers:
        ForkingPickler.dumps(each.weight.detach())
    assert not any(is_parked(each.weight) for each in job.layers)


def test_an_address_is_kept_though_the_driver_fails_as_it_is_taken():
    def program():
        (job := Job()).park()
        if is_short():
            Meter().fail("cuMemGetInfo", 999)
        kept = Place.of(job.weight, job.weight.data_ptr())
        pass_time(), job.score(), squeeze()
        launch(torch.Tensor.sqrt_, kept)
        yield job.score()

    assert_as_with_room(program)


@pytest.mark.parametrize("captures_while_paging", [False, True])
def test_a_graph_keeps_what_it_captured(captures_while_paging):
    def program():
        job = Job()
        result = torch.empty_like(job.input)
        if captures_while_paging:
            job.park()
        with torch.no_grad(), host_kernels.graph() as replay:
            torch.mul(job.input, job.weight, out=result)
        for _ in range(2):
            yield job.step()
            squeeze()
            replay()
            yield digest(result)

    assert_as_with_room(program)


def test_a_fetch_waits_for_the_last_replay_of_a_graph_that_has_gone():
    def program():
        other, job, stream = Job(depth=1), Job(depth=40), torch.cuda.Stream()
        job.score()
        with host_kernels.graph() as replay:
            job.input.sqrt_()
        occupy(0), other.score(), torch.cuda.synchronize()
        places = [Place.of(each.weight) for each in job.layers]
        with torch.cuda.stream(stream):
            replay(), host_kernels._touch([], places)  # as an extension's kernels in it would write
        del replay
        for _ in range(4):
            other.model(other.input), pass_time()
        stream.synchronize()
        [other.step() for _ in range(40)]
        assert not any(is_parked(each.weight) for each in job.layers)
        yield job.weights()

    assert_as_with_room(program)


def test_a_graph_keeps_what_the_last_resort_gave_it_even_if_that_becomes_a_weight():
    def program():
        job = Job(depth=2)
        ballast = [block(2) for _ in range(40)]
        tensor = values()
        del ballast
        occupy(0), [job.score() for _ in range(4)]
        with host_kernels.graph() as replay:
            tensor.sqrt_()
        replay()
        (layer := Layer()).weight = nn.Parameter(tensor)
        for _ in range(3):
            layer(job.input).sum().backward()
        replay()
        yield digest(tensor)
        torch.cuda.empty_cache(), Job().park()

    assert_as_with_room(program)


def test_what_is_parked_during_a_capture_stays_until_the_graph_has_gone():
    def program():
        job = Job(depth=40)
        job.score()
        with host_kernels.graph() as replay:
            job.input.sqrt_()
        places = [Place.of(each.weight) for each in job.layers]  # as an extension's kernels would have them
        occupy(0)
        yield job.score(), job.score()
        assert [Place.of(each.weight) for each in job.layers] == places
        del replay
        yield job.score(), job.score()
        assert not any(is_parked(each.weight) for each in job.layers)

    assert_as_with_room(program)


@pytest.mark.parametrize("is_replayed", [False, True])
def test_work_on_a_second_stream_may_outlast_a_graph(is_replayed):
    def program():
        other, job, stream = Job(depth=1), Job(depth=12 if is_replayed else 40), torch.cuda.Stream()
        warm_up(job) if is_replayed else job.score()
        weights = [each.weight for each in job.layers]
        with torch.no_grad(), host_kernels.graph() as replay:
            (job.weight if is_replayed else job.input).sqrt_()
        if is_replayed:
            torch.cuda.empty_cache(), occupy(CARD - FREE), other.score(), squeeze()
        else:
            occupy(0), [other.score() for _ in range(4)]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad(), torch.cuda.stream(stream):
            if is_replayed:
                replay(), host_kernels._touch([], [Place.of(job.weight)])
            else:
                [each.mul_(0.5) for each in weights]
        del replay
        other.model(other.input), pass_time(), squeeze()
        stream.synchronize()
        yield job.weights()

    assert_as_with_room(program)


def test_what_another_librarys_operator_keeps_is_left_alone():
    kept = {}

    def scale(x):
        """It makes a table at its first call, and its result is part of a buffer that it made before."""
        if "table" not in kept:
            kept["table"] = x.sqrt()
            kept["table's place"] = tritons_way(kept["table"])
        launch(product, kept["buffer's place"], tritons_way(x), kept["table's place"])
        return kept["buffer"][:]

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return torch.ops.other.scale(x).clone()

        @staticmethod
        def backward(context, gradient):
            return gradient

    def program():
        kept["buffer"] = values()
        kept["buffer's place"] = tritons_way(kept["buffer"])
        job = Job()
        job.layers[0].register_forward_hook(lambda _, __, x: Scale.apply(x))
        for _ in range(2):
            yield job.step()
            squeeze()
            assert not is_parked(kept["table"]) and not is_parked(kept["buffer"])

    library = torch.library.Library("other", "DEF")
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", scale, "CUDA")
    assert_as_with_room(program)


def test_a_new_tensor_over_an_old_storage_is_no_activation():
    start()
    old, seen = values(), []
    job = Job()
    job.weight.register_hook(lambda _: seen.append(len(torch.empty(0).cuda().set_(old.untyped_storage()))))
    job.step()
    squeeze()
    assert seen and is_parked(job.weight) and not is_parked(old)


def test_the_parts_of_a_sparse_operand_stay_put_while_its_kernel_runs():
    def check(sparse):
        """As cuSPARSE is called: addresses first, then a workspace."""
        place = Place.of(parts[0])
        squeeze()
        return place == Place.of(parts[0]) and not is_parked(parts[0])

    library = torch.library.Library("other", "DEF")
    library.define("check(Tensor sparse) -> bool")
    library.impl("check", check, "SparseCUDA")
    start()
    job = Job()
    rows = torch.zeros(1, 1, dtype=torch.int64).cuda()
    table = torch.zeros(1, LENGTH, device="cuda", requires_grad=True)
    job.model(nn.functional.embedding(rows, table, sparse=True).clone()).square().sum().backward()
    parts = [table.grad._values().data]  # The pager does not see this alias.
    squeeze()
    assert torch.ops.other.check(table.grad)


def test_an_activation_that_python_holds_is_left_alone():
    def program():
        job, seen = Job(), []
        for layer, keep in zip(job.layers, [lambda x: x, torch.detach, lambda x: x[8:]], strict=False):
            layer.register_forward_hook(lambda _, __, x, keep=keep: seen.append(keep(x)))
        loss = job.model(job.input).sum()
        places = list(map(Place.of, seen))
        squeeze()
        assert list(map(Place.of, seen)) == places and (paged().activations > 0) == is_short()
        loss.backward()
        yield digest(*seen, job.weight.grad)

    assert_as_with_room(program)


def test_the_state_of_another_librarys_optimizer_is_left_alone_even_in_a_hook():
    class Other(torch.optim.Optimizer):
        def step(self):
            (weight,) = self.param_groups[0]["params"]
            if not (state := self.state[weight]):
                state["sum"] = weight.new_zeros(8, LENGTH)  # A smaller gradient is never paged.
                self.kept = tritons_way(state["sum"])
            launch(torch.Tensor.add_, self.kept, tritons_way(weight.grad))

    def program():
        job = Job()
        last = job.layers[-1].weight
        other = Other([last], {})
        last.register_post_accumulate_grad_hook(lambda _: other.step())
        for _ in range(2):
            yield job.step()
            squeeze()
            assert not is_parked(other.state[last]["sum"])
        yield digest(other.state[last]["sum"])

    assert_as_with_room(program)
