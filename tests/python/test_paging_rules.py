"""Paging never changes a result: with changes in place, errors and wrappers."""

import io
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

from host_kernels import HazardError, Place, launch
from meter import Meter
from paging import assert_as_with_room, digest, is_parked, is_short, occupy, paged, small_card, start
from paging_job import (
    CARD,
    FREE,
    LENGTH,
    Job,
    JobWithMomentum,
    call_from,
    pass_time,
    squeeze,
    tritons_way,
)
from tensors import block

pytestmark = small_card(CARD)


# That these tests can fail


def test_the_kernels_give_the_values_of_the_cpu():
    start()
    x, weight = torch.rand(4, 8), torch.rand(8, 8)

    def results(device):
        leaf = weight.to(device).requires_grad_()
        (y := (x.to(device) @ leaf).relu_().softmax(-1) * 2)[:, 0].sum().backward()
        return digest(y, leaf.grad)

    assert results("cuda") == results("cpu")


@small_card(CARD, hazards=True)
def test_a_missing_wait_for_a_copy_is_a_hazard():
    start()
    job = Job()
    job.park()
    torch.cuda.synchronize()
    Meter().fail("cuStreamWaitEvent", 0, times=-1)
    with pytest.raises(HazardError, match=r"lowtide_sim_touch: .* races"):
        job.score()


def test_a_fetch_that_copies_nothing_leaves_junk():
    start()
    job = Job()
    job.park()
    Meter().fail("cuMemcpyAsync", 0, times=-1)
    assert job.weight.detach().cpu().isnan().all()


@small_card(CARD, hazards=True)
def test_a_kept_address_of_a_parked_weight_reaches_no_other_tensor():
    start()
    job = Job()
    kept = [Place.of(each) for each in job.layers.parameters()]
    job.park()
    torch.cuda.synchronize()
    for place, weight in zip(kept, job.layers.parameters(), strict=True):
        if is_parked(weight):
            with pytest.raises(HazardError, match=r"not mapped|given up"):
                launch(torch.Tensor.zero_, place)
    assert Meter().hazards() > 0


# Changes in place


def test_no_change_in_place_is_lost():
    changes = [
        lambda weight: weight.sqrt_(),
        lambda weight: weight.data[8:].mul_(1.5),
        lambda weight: torch._foreach_add_([weight], 0.5),
        lambda weight: torch.sqrt(weight, out=weight),
        lambda weight: weight.copy_(torch.rand(LENGTH)),
        lambda weight: launch(torch.Tensor.sqrt_, tritons_way(weight)),
    ]

    def program():
        job = Job()
        job.layers.requires_grad_(False)
        job.park()
        for change in changes:
            job.weight.sum()  # It comes home, and its copy in host memory is still good.
            change(job.weight)
            pass_time()
            squeeze()
            assert is_parked(job.weight) == is_short()
            yield digest(job.weight)

    assert_as_with_room(program)


def test_autograd_still_notices_a_change_in_place():
    start()
    job = Job()
    for change in (lambda: job.weight.detach().add_(1), lambda: saved().detach().add_(1)):
        loss = job.model(job.input).sum()

        def saved(loss=loss):
            return loss.grad_fn.next_functions[0][0]._saved_result

        squeeze()
        assert is_parked(job.weight) and is_parked(saved())
        change()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


# In mid-run


def test_saving_and_loading_leave_nothing_in_host_memory_for_good():
    def program():
        job, file = JobWithMomentum(depth=20), io.BytesIO()
        job.step()
        traffic = paged().traffic
        states = [job.model.state_dict(), job.optimizer.state_dict()]
        assert paged().traffic == traffic
        torch.save(states, file)
        after = job.step()
        weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        yield digest(*weights.values(), *(each["momentum_buffer"] for each in state["state"].values()))
        job.model.load_state_dict(weights)
        assert job.step() == after
        job.assert_goes_home()

    assert_as_with_room(program)


@small_card(640)
def test_converted_weights_go_home():
    def program():
        job = Job(depth=40)
        occupy(640 - FREE)
        job.step()
        job.model.double().float()
        yield job.step(), job.step()
        job.assert_goes_home()

    assert_as_with_room(program)


def test_a_step_after_an_error_or_ctrl_c_is_right_and_all_goes_home():
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)

    def fail_in_a_kernel(*_):
        torch.empty(LENGTH, device="cuda") + torch.empty(3, device="cuda")

    def program():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        job = JobWithMomentum()
        homes = list(map(Place.of, job.layers.parameters()))
        for register, fail in [
            (job.layers[-1].register_forward_hook, interrupt),
            (job.weight.register_hook, fail_in_a_kernel),
            (job.optimizer.register_step_pre_hook, interrupt),
        ]:
            with register(fail), pytest.raises((KeyboardInterrupt, RuntimeError), match=r"^$|must match"):
                job.step()
            yield job.step()
        job.assert_goes_home()
        assert list(map(Place.of, job.layers.parameters())) == homes
        yield job.weights()

    assert_as_with_room(program)


# Wrappers


@pytest.mark.parametrize("as_views", [False, True])
def test_ddp(as_views):
    def wrap(model):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views, bucket_cap_mb=4)

    def program():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        job = Job(wrap=wrap)
        yield job.step(), job.step(), job.step(), job.weights()
        assert not is_short() or paged().activations > 0

    assert_as_with_room(program)


class TwoLikeRanks:
    """FSDP's collectives, for a second rank that has what the first has."""

    def allocate(self, size, *, dtype, device):
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, **_):
        if len(output_tensor) > len(input_tensor):
            output_tensor.chunk(2)[1].copy_(input_tensor)
        else:
            output_tensor.copy_(input_tensor.chunk(2)[0])


def test_fsdp2():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def wrap(model):
        mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
        for module in [*model, model]:
            fully_shard(module, mesh=mesh)
            module.set_custom_all_gather(TwoLikeRanks())
            module.set_custom_reduce_scatter(TwoLikeRanks())
        return model

    def program():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        job = JobWithMomentum(wrap=wrap, depth=16)
        yield job.step(), job.step(), digest(*(each.to_local() for each in job.model.parameters()))
        assert not is_short() or paged().activations > 0

    assert_as_with_room(program)


def test_torch_compile():
    from torch._dynamo.backends.common import aot_autograd

    def compile_graph(graph, _):
        """Like Inductor's code it takes its operands' addresses, but the CPU can compute its results."""

        def run(operands):
            for each in operands:
                call_from("torch._inductor.runtime", each.data_ptr)
            return graph(*operands)

        run._boxed_call = True
        return run

    def wrap(model):
        backend = aot_autograd(fw_compiler=compile_graph)
        for layer in model:
            layer.compile(backend=backend, fullgraph=True)
        return model

    def program():
        job = Job(wrap=wrap, depth=20)
        yield job.step()
        assert not is_short() or paged().parameters > 0
        ballast = [block(8) for _ in range(FREE // 8)]  # so that no weight can be fetched
        yield job.step()
        del ballast
        job.assert_goes_home()
        yield job.weights()

    assert_as_with_room(program)
