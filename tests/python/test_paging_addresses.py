"""Paging never changes a result when code takes an address for a kernel."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowtide
from host_kernels import Place, launch
from meter import Meter
from paging import assert_as_with_room, digest, is_parked, is_short, occupy, paged, small_card, start
from paging_job import (
    CARD,
    FREE,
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
from tensors import MIB, block

pytestmark = small_card(CARD)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, first, second):
        context.save_for_backward(first, second)
        return launched_product(first, second)

    @staticmethod
    def backward(context, gradient):
        first, second = context.saved_tensors
        gradient = gradient.contiguous()
        return launched_product(gradient, second), launched_product(gradient, first)


def launched_product(first, second):
    sources = tritons_way(first), tritons_way(second)
    result = torch.empty_like(first)
    launch(product, tritons_way(result), *sources)
    return result


class TritonLayer(Layer):
    def forward(self, x):
        return Product.apply(x, self.weight).tanh()


def test_kernels_that_take_addresses_as_triton_does():
    def program():
        job = Job(TritonLayer, depth=40)
        yield job.step(), job.step(), job.weights()
        assert not is_short() or paged().parameters > 0

    assert_as_with_room(program)


def test_an_address_stays_good_until_its_kernel_is_launched():
    def program():
        job = Job()
        ways = [job.weight.data_ptr, job.weight.untyped_storage().data_ptr]
        ways += [job.weight.const_data_ptr] if hasattr(torch.Tensor, "const_data_ptr") else []
        for take in ways:
            job.park()
            source, result = Place.of(job.weight, call_from("triton", take)), torch.empty_like(job.weight)
            assert not is_parked(job.weight)
            held = [block(8) for _ in range(FREE // 8)]
            launch(product, tritons_way(result), source, source)
            del held
            yield digest(result)
            pass_time()

    assert_as_with_room(program)


def test_a_table_of_addresses_may_take_long_to_build():
    def program():
        job, table = Job(depth=8), []
        job.park()
        for layer in job.layers:
            table.append(tritons_way(layer.weight))
            torch.zeros(()).add_(1), torch.empty_like(layer.weight), torch.empty(4, device="cuda")
        squeeze()
        for each in table:
            launch(product, each, each, each)
        yield job.weights()

    assert_as_with_room(program)


@pytest.mark.parametrize("kind", ["Tensor[][]", "Dict(str, Tensor)", "(int, Tensor)"])
def test_operands_in_a_container_stay_put_while_their_kernel_runs(kind):
    def check(*_):
        place = Place.of(job.weight)
        squeeze()
        return place == Place.of(job.weight) and not is_parked(job.weight)

    library = torch.library.Library("other", "DEF")
    library.define(f"check(Tensor x, {kind} weights) -> bool")
    library.impl("check", check, "CUDA")
    start()
    (job := Job()).park()
    weights = {"T": [[job.weight]], "D": {"weight": job.weight}, "(": (1, job.weight)}[kind[0]]
    assert torch.ops.other.check(job.input, weights)


@pytest.mark.parametrize("when", ["at once", "in a step that fits", "twice"])
def test_an_optimizer_may_keep_a_table_of_addresses(when):
    class Other(torch.optim.Optimizer):
        table = None

        def step(self):
            self.table = self.table or [tritons_way(each) for each in self.param_groups[0]["params"]]
            for each in self.table:
                launch(torch.Tensor.sqrt_, each)

    def program():
        job = Job()
        if when == "in a step that fits":
            warm_up(job)
        job.update = (other := Other([job.weight], {})).step
        yield job.step()
        if when == "twice":
            pass_time(), job.score(), squeeze()
            other.table = None
            yield job.step()
        torch.cuda.empty_cache(), occupy(CARD - FREE)
        pass_time(), job.score(), squeeze()
        assert not is_parked(job.weight) and (paged().parameters > 0) == is_short()
        yield job.step(), job.weights()

    assert_as_with_room(program)


def test_an_address_that_is_taken_before_the_watch_stays_good():
    def program():
        job = Job()
        warm_up(job)
        job.model.zero_grad(), torch.cuda.empty_cache(), occupy(CARD - FREE)
        taken = tritons_way(job.weight)
        held = [torch.cat([job.input] * 8) for _ in range(FREE // 8)]
        launch(product, taken, taken, taken)
        yield len(held), job.weights()

    assert_as_with_room(program)


def test_an_activation_stays_while_python_holds_the_alias_that_gave_its_address():
    def program():
        job = Job(depth=2)
        job.step()
        result = job.model(
            job.input.expand(8, -1)
        )  # A smaller one would not leave, once it keeps its address.
        loss, alias = result.sum(), result.data
        del result
        taken = tritons_way(alias)
        pass_time(), squeeze()
        launch(torch.Tensor.abs_, taken)
        yield digest(alias, loss)

    assert_as_with_room(program)


def test_a_saved_tensor_that_is_known_by_its_address_may_be_changed():
    def program():
        (job := Job()).park()
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            x = job.input.clone().requires_grad_()
            ballast = [block(2) for _ in range(40)]  # So the next result comes to the last resort.
            result = (saved := x.exp()).sin()
            del ballast
            with torch.no_grad():
                saved.mul_(2)
            result.sum().backward()
        yield digest(x.grad)

    assert_as_with_room(program)


def test_a_saver_knows_each_weight_by_one_number_wherever_it_is():
    def numbers():
        return [call_from("safetensors.torch", each.data_ptr) for each in job.layers.parameters()]

    start()
    job = Job(depth=40)
    job.score()
    before = numbers()
    assert len(set(before)) == len(before) and any(map(is_parked, job.layers.parameters()))
    for layer in job.layers[::4]:
        layer(job.input), squeeze()
        assert numbers() == before


@small_card(CARD, devices=2)
def test_two_full_cards_give_a_saver_different_numbers():
    start()
    for device in range(2):
        Meter().call("occupy", device, ctypes.c_size_t((CARD - FREE) * MIB))
    layers = [torch.nn.Linear(4096, 8192, bias=False, device=device) for device in range(2)]
    assert lowtide.metrics()["spilled"] > 0
    assert len({call_from("torch.serialization", each.weight.data_ptr) for each in layers}) == 2


@pytest.mark.parametrize(("caller", "keeps"), [("triton.runtime.jit", False), ("__main__", True)])
def test_a_default_device_does_not_hide_who_takes_an_address(caller, keeps):
    start()
    (job := Job()).park()
    with torch.device("cuda"):
        call_from(caller, job.weight.data_ptr)
    pass_time(), job.score(), squeeze()
    assert is_parked(job.weight) != keeps


def test_saving_a_model_that_is_larger_than_the_card_leaves_no_weight_in_host_memory(tmp_path):
    import safetensors.torch

    def program():
        job = Job(depth=40)
        job.score()
        safetensors.torch.save_model(job.model, tmp_path / "model")
        yield digest(*safetensors.torch.load_file(tmp_path / "model").values())
        occupy(0), job.score(), job.score()
        assert not any(map(is_parked, job.model.parameters()))

    assert_as_with_room(program)


def test_an_activation_can_be_swapped():
    def program():
        job = Job()
        job.step()
        result, other = job.model(job.input).detach(), values()
        torch.utils.swap_tensors(result, other)
        squeeze()
        yield digest(result, other)

    assert_as_with_room(program)


def test_an_address_stays_good_while_another_thread_works():
    def program():
        job = Job()
        job.park()
        source, result = tritons_way(job.weight), torch.empty_like(job.weight)
        with ThreadPoolExecutor(1) as other:
            other.submit(lambda: (pass_time(), squeeze())).result()
        launch(product, tritons_way(result), source, source)
        yield digest(result)

    assert_as_with_room(program)
