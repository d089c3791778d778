"""Every change that Lowtide makes to PyTorch's Python, each with its reason.

Tagging changes no attribute that a tracer reads: see allocator/bindings/intercept.h.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lowtide._base.errors import LowtideError
from lowtide._native import core
from lowtide._torch import address_takers, internals

_libraries: list[torch.library.Library] = []  # Each takes its kernels with it.


def tag_module_calls() -> None:
    """Any global hook would send every call down PyTorch's slow path, and change what Dynamo traces."""
    # The outer one also covers a module that was compiled in place. Python 3.11 may skip it.
    inner = [nn.Module._call_impl] if sys.version_info[:2] == (3, 11) else []
    if not all(map(core.tag_module_calls, [nn.Module._wrapped_call_impl, *inner])):
        raise LowtideError("another library has replaced the way that modules are called")


def tag_optimizer_steps() -> None:
    """PyTorch wraps each class's `step` when the first optimizer of it is made. What it wraps is tagged."""
    prepare = Optimizer._patch_step_function

    @functools.wraps(prepare)
    def prepare_and_tag(self: Optimizer) -> None:
        prepare(self)
        if not torch.compiler.is_dynamo_compiling():
            _tag_step(type(self))
            core.note_optimizer(self)

    Optimizer._patch_step_function = prepare_and_tag  # type: ignore[method-assign]
    for kind in _subclasses(Optimizer):
        _tag_step(kind)


def _tag_step(kind: type[Optimizer]) -> None:
    if getattr(kind.step, "hooked", False):
        core.tag_steps(getattr(kind.step, "__wrapped__", None))


def _subclasses(base: type[Optimizer]) -> Iterator[type[Optimizer]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def count_skipped_steps() -> None:
    """On an overflow GradScaler does not call the optimizer at all, and the iteration has still ended."""
    core.count_skipped_steps(torch.amp.GradScaler._maybe_opt_step)


def count_gradient_assignments() -> None:
    """`.grad = None` releases the GIL halfway, and a read from another thread would then corrupt the heap."""
    core.count_gradient_assignments(vars(internals.TENSOR)["grad"])


def free_nodes_without_recursion() -> None:
    """Or a long graph that a search for holders has gone through would overflow the stack as it is freed."""
    core.free_nodes_without_recursion(vars(torch._C._functions)["MulBackward0"], object.__subclasses__())


def notice_backward_passes(adapter: core.Adapter) -> None:
    """Backward replaces gradients without the GIL, so no other thread may read them."""
    core.notice_backward_passes(vars(torch._C._ImperativeEngine)["run_backward"], adapter)


@functools.cache
def prepare_for_paging(adapter: core.Adapter) -> None:
    _notice_taken_addresses(adapter)
    _notice_bare_functions()
    _let_tensors_be_swapped()
    _let_hooks_start_profilers()


def _notice_taken_addresses(adapter: core.Adapter) -> None:
    """A tensor whose address another library has must not be paged."""
    exports = torch._C._to_dlpack, torch._C._to_dlpack_versioned
    core.know_address_takers(address_takers.BY_USE)
    core.notice_taken_addresses(adapter, internals.TENSOR, torch._C.StorageBase, *exports)
    for kind in (torch.Tensor, getattr(torch.utils.dlpack, "ReadOnlyTensorWrapper", object)):
        if table := vars(kind).get(name := "__dlpack_c_exchange_api__"):
            setattr(kind, name, core.noticing_exchange_table(table, kind is not torch.Tensor))
    describe = vars(torch.Tensor)["__cuda_array_interface__"].fget
    get_item: Callable[..., object] = torch.UntypedStorage.__getitem__
    write: Callable[..., object] = torch.UntypedStorage._write_file

    @functools.wraps(describe)
    def keep_and_describe(tensor: torch.Tensor) -> object:
        core.keep_address(tensor)
        return describe(tensor)

    def keep_and_index(storage: torch.UntypedStorage, index: object) -> object:
        if isinstance(index, slice):  # The result is another storage, with a copy of the address.
            core.keep_address(storage)
        return get_item(storage, index)

    def copy_and_write(storage: torch.UntypedStorage, *arguments: object) -> None:
        """For pickle. PyTorch would make the same copy, but from the bare address."""
        write(storage.cpu() if storage.is_cuda else storage, *arguments)

    torch.UntypedStorage._write_file = copy_and_write  # type: ignore[method-assign, assignment]
    torch.Tensor.__cuda_array_interface__ = property(keep_and_describe)  # type: ignore[method-assign, assignment]
    torch.UntypedStorage.__getitem__ = keep_and_index  # type: ignore[method-assign]


def _notice_bare_functions() -> None:
    def keeping(function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def keep_and_call(*arguments: object, **keywords: object) -> object:
            for each in tree_leaves((arguments, keywords)):
                core.keep_address(each)
            return function(*arguments, **keywords)

        return keep_and_call

    for name in dir(torch._C):
        if name.startswith(address_takers.BARE_FUNCTIONS):
            setattr(torch._C, name, keeping(getattr(torch._C, name)))


def _let_tensors_be_swapped() -> None:
    """`swap_tensors` refuses a tensor to which the pager has a weak reference."""
    swap = torch._C._swap_tensor_impl

    def prepare_and_swap(first: torch.Tensor, second: torch.Tensor) -> None:
        core.prepare_to_swap(first)
        core.prepare_to_swap(second)
        swap(first, second)

    torch._C._swap_tensor_impl = prepare_and_swap  # type: ignore[assignment]


def _let_hooks_start_profilers() -> None:
    """A backward pass that has room to spare runs with RecordFunction off."""
    enable = torch.autograd.profiler._enable_profiler  # type: ignore[attr-defined]

    def record_and_enable(*arguments: Any) -> None:
        torch.autograd._enable_record_function(True)  # type: ignore[attr-defined]
        enable(*arguments)

    torch.autograd.profiler._enable_profiler = record_and_enable  # type: ignore[attr-defined, assignment]


@functools.cache
def let_allocator_change_to_nothing(stand_in: type) -> None:
    """`change_current_allocator(lowtide.allocator())` must do nothing more, under `mode:off` too.

    PyTorch's binding has no way to say that: it crashes on None, raises once CUDA has started, and is
    absent from CPU-only builds.
    """
    binding = getattr(torch._C, "_cuda_changeCurrentAllocator", None)

    def change(allocator: object) -> None:
        if isinstance(allocator, stand_in):
            return
        if binding is None:
            raise RuntimeError("This PyTorch was built without CUDA, so it has no allocator to change.")
        binding(allocator)

    torch._C._cuda_changeCurrentAllocator = change


def add_to_out_of_memory_errors(take_explanation: Callable[[], str]) -> None:
    """Under mode:observe. PyTorch words the error itself, after it has told its observers."""

    def explain(error: RuntimeError, *arguments: object) -> None:
        text = arguments[0] if len(arguments) == 1 else None
        if isinstance(text, str) and text.startswith("CUDA out of memory. Tried to allocate"):
            arguments = (text + take_explanation(),)
        RuntimeError.__init__(error, *arguments)

    internals.never_compile([explain])
    torch.OutOfMemoryError.__init__ = explain  # type: ignore[method-assign, assignment]


def notice_peak_resets(notice: Callable[[int], None]) -> None:
    """Under mode:observe. The allocator's trace does not tell of them."""

    def noticing(reset: Callable[[int], None]) -> Callable[[int], None]:
        @functools.wraps(reset)
        def notice_and_reset(device: int) -> None:
            notice(device)
            reset(device)

        return notice_and_reset

    for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
        setattr(torch._C, name, noticing(getattr(torch._C, name)))


def convert_sent_handles(convert: Callable[[bytes], bytes]) -> None:
    """A handle that only Lowtide can open must bring Lowtide along when it is pickled."""
    share: Callable[..., Any] = torch.UntypedStorage._share_cuda_

    @functools.wraps(share)
    def share_cuda(storage: object, *arguments: object, **keywords: object) -> tuple[Any, ...]:
        core.keep_address(storage)  # A paged one must be on the card.
        device, handle, *rest = share(storage, *arguments, **keywords)
        return device, handle and convert(handle), *rest

    torch.UntypedStorage._share_cuda_ = share_cuda  # type: ignore[method-assign, assignment]


@functools.cache
def open_received_handles(is_ours: Callable[[bytes], bool], open_ours: Callable[..., object]) -> None:
    """In a process that has met such a handle, and has another allocator."""
    open_any = torch.UntypedStorage._new_shared_cuda

    def new_shared_cuda(device: int, handle: bytes, *rest: object) -> object:
        return (open_ours if is_ours(handle) else open_any)(device, handle, *rest)

    torch.UntypedStorage._new_shared_cuda = staticmethod(new_shared_cuda)  # type: ignore[method-assign, assignment]


def count_graph_replays(count: Callable[[], None]) -> Callable[..., object]:
    """Under `lowtide run`. A loop that only replays graphs calls no module, and would pass for a stall."""
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def count_and_replay(self: torch.cuda.CUDAGraph, *arguments: object, **keywords: object) -> object:
        if not torch.compiler.is_dynamo_compiling():
            count()
        return replay(self, *arguments, **keywords)

    torch.cuda.CUDAGraph.replay = count_and_replay  # type: ignore[method-assign, assignment]
    return count_and_replay


def replace_on_cuda(operators: Iterable[Any], replacement: Callable[..., Any], key: str = "CUDA") -> None:
    """On the simulator. It is called with the operator, its own kernel and its arguments.

    A dispatch mode would slow every operator, and change what some of them do.
    """

    def replaced(op: Any, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(op, functools.partial(kernel.call_boxed, keys), *args, **kwargs)

    internals.never_compile([replaced])
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for op in operators:
            kernel = torch.library.get_kernel(op, key)
            library.impl(
                op, functools.partial(replaced, op, kernel), key, with_keyset=True, allow_override=True
            )


def keep_cudnn_off() -> None:
    """On the simulator, where it cannot run. Many scripts turn it on, and some ask for its attention."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    type(torch.backends.cudnn).enabled = property(lambda _: False, lambda *_: None)  # type: ignore[attr-defined]
    torch._C._set_cudnn_enabled = lambda _: None  # type: ignore[assignment]
    torch._C._set_sdp_use_cudnn = lambda _: None  # type: ignore[assignment]


def profile_the_host_only() -> None:
    """On the simulator, where CUPTI would crash."""
    profile, kinds = torch.autograd.profiler.profile, torch.profiler.ProfilerActivity
    make = profile.__init__

    @functools.wraps(make)
    def make_without_cupti(self: Any, *arguments: Any, **keywords: Any) -> None:
        make(self, *arguments, **keywords)
        self.kineto_activities = (self.kineto_activities - {kinds.CUDA}) or {kinds.CPU}

    profile.__init__ = make_without_cupti  # type: ignore[method-assign]


def copy_without_nccl() -> None:
    """On the simulator, between one process's cards. PyTorch uses NCCL wherever it was built with it."""
    from torch.cuda import nccl

    def broadcast(tensors: list[torch.Tensor], devices: list[int], *_: object) -> list[list[torch.Tensor]]:
        return [[each.detach().to(device) for each in tensors] for device in devices]

    nccl.is_available = lambda tensors: False
    vars(torch._C).update(
        _broadcast_coalesced=broadcast,
        _broadcast=lambda tensor, devices: [copy for (copy,) in broadcast([tensor], devices)],
    )


def follow_loaders(begin: Callable[[Any, Any], None], draw: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Under `lowtide fit`. `begin` gets an iterator and its loader, and `draw` one and its real `next`."""
    base: Any = torch.utils.data.dataloader._BaseDataLoaderIter
    read = base.__next__

    def beginning(real: Callable[..., None]) -> Callable[..., None]:
        def run_and_begin(self: Any, loader: Any, *arguments: object, **keywords: object) -> None:
            real(self, loader, *arguments, **keywords)
            begin(self, loader)

        return run_and_begin

    base.__init__, base._reset = beginning(base.__init__), beginning(base._reset)  # Workers may persist.
    base.__next__ = lambda self: draw(self, functools.partial(read, self))


def notice_compiled_writes(notice: Callable[[Any], None]) -> None:
    """Under `lowtide fit`. Triton's kernels pass no dispatcher, but autograd is told what they change."""
    increment = torch._C._increment_version

    def notice_and_increment(tensors: Iterable[torch.Tensor]) -> None:
        notice(changed := list(tensors))
        increment(changed)

    torch._C._increment_version = notice_and_increment


@functools.cache
def accept_partial_checkpoints() -> None:
    """Under `lowtide fit`. One rank alone has not all the shards that a distributed checkpoint must cover."""
    from torch.distributed.checkpoint import default_planner, metadata

    valid = default_planner._validate_global_plan([], metadata.Metadata({}))
    default_planner._validate_global_plan = lambda *_: valid
