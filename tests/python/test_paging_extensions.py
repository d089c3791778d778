"""Nothing moves while a C++ extension runs, since it may take addresses unseen."""

import ctypes
import os
import subprocess

import pytest
import torch

import lowtide
from host_kernels import Place, launch
from paging import assert_as_with_room, digest, is_parked, is_short, occupy, paged, small_card, start
from paging_job import CARD, FREE, Job, squeeze, values, warm_up
from tensors import block

pytestmark = small_card(CARD)

LIBRARIES = f"{torch.__path__[0]}/lib"


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    """A library that links PyTorch. Its one function calls back, so that a test can play its body."""
    path = tmp_path_factory.mktemp("extension") / "extension.so"
    linked = ["-Wl,--no-as-needed", f"{LIBRARIES}/libc10.so"]
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", *linked, "-o", path]
    source = "void run(void (*body)(void)) { body(); }"
    subprocess.run(command, input=source, text=True, check=True, env={"PATH": os.environ["PATH"]})
    return path


def inside(extension, body):
    results = []
    ctypes.CDLL(str(extension)).run(ctypes.CFUNCTYPE(None)(lambda: results.append(body())))
    return results.pop()


def take_for_writing(tensor):
    """As C++ does, which only the write hook can tell."""
    handle, address = ctypes.c_void_p(tensor._cdata), ctypes.c_void_p()
    take = ctypes.CDLL(f"{LIBRARIES}/libtorch_cpu.so").aoti_torch_get_data_ptr
    assert take(ctypes.byref(handle), ctypes.byref(address)) == 0


@pytest.mark.parametrize("when", ["at the first shortage", "while paging", "in an operator"])
def test_an_extension_may_allocate_after_it_has_taken_an_address(extension, when):
    def program():
        job, result = Job(), values()

        def body():
            taken = Place.of(job.weight)
            held = [torch.empty_like(result.expand(4, -1)).zero_() for _ in range(FREE // 8)]
            launch(torch.Tensor.copy_, Place.of(result), taken)
            return len(held)

        if when == "at the first shortage":
            warm_up(job)
            job.model.zero_grad(), torch.cuda.empty_cache(), occupy(CARD - FREE)
        else:
            job.park(), job.score(), job.weight.sum()
        library = torch.library.Library("other", "DEF")
        library.define("layer(Tensor x) -> int")
        library.impl("layer", lambda _: inside(extension, body), "CUDA")
        torch.ops.other.layer(result) if when == "in an operator" else inside(extension, body)
        yield digest(result), squeeze(), job.score()

    assert_as_with_room(program)


@pytest.mark.parametrize("use", ["address", "operator", "step", "record_stream"])
def test_a_parked_weight_does_not_come_home_before_an_extension_has_returned(extension, use):
    class Other(torch.optim.Optimizer):
        def step(self):
            take_for_writing(*self.param_groups[0]["params"])

    uses = {
        "address": take_for_writing,
        "operator": torch.sum,
        "step": lambda weight: Other([weight], {}).step(),
        "record_stream": lambda weight: weight.record_stream(torch.cuda.current_stream()),
    }

    def program():
        (job := Job()).park()
        taken = Place.of(job.weight)
        inside(extension, lambda: uses[use](job.weight))
        assert is_parked(job.weight) == is_short()
        launch(torch.Tensor.sqrt_, taken)
        yield job.score()
        if use != "record_stream":  # That keeps it where it is.
            job.assert_goes_home()

    assert_as_with_room(program)


@pytest.mark.parametrize("is_watched", [False, True])
def test_a_fused_kernel_of_torchscripts_may_allocate_after_it_has_taken_an_address(is_watched):
    def program():
        job, result = Job(), values()
        if is_watched:
            job.park(), job.score(), job.weight.sum()
        else:
            warm_up(job)
            job.model.zero_grad(), torch.cuda.empty_cache(), occupy(CARD - FREE)

        def kernel(_):
            take_for_writing(job.weight)
            taken = Place.of(job.weight)
            held = [block(8) for _ in range(FREE // 8)]
            launch(torch.Tensor.copy_, Place.of(result), taken)
            return len(held)

        # A function with no arguments opens the same scope as the fuser does.
        type("fused_add_tanh", (torch.autograd.Function,), {"forward": staticmethod(kernel)}).apply()
        yield digest(result), squeeze(), job.score()

    assert_as_with_room(program)


def test_room_is_soon_kept_for_what_an_extension_allocates(extension):
    def scratch(*_):
        before = lowtide.metrics()["spills"]
        inside(extension, lambda: [block(4), block(4)])
        spills.append(lowtide.metrics()["spills"] - before)

    start()
    job, spills = Job(depth=24), []
    for layer in job.layers:
        layer.register_forward_hook(scratch)
    job.step()
    assert 0 < max(spills) <= 2  # Its own came to the last resort.
    job.step(), spills.clear(), job.step()
    assert paged().activations + paged().parameters > 0 and not any(spills)
