"""Gives the simulator's kernels operands and true results, so that a race or a stale byte shows.

After `start()`, each CUDA operator runs its own kernel, which allocates and takes addresses as on a card. The
simulator is then told what it read and wrote, and the CPU computes its result in the card's memory.

It replaces kernels and is no dispatch mode, which would change the references and the nesting of operators
that the pager goes by. Nor does it take an address in any way that the pager could notice.
"""

import contextlib
import ctypes
import functools
import threading
from typing import NamedTuple

import torch

from lowtide._native import simulator
from lowtide._torch import internals, patches
from meter import Meter

aten = torch.ops.aten

# Work ends only when the host waits for it, so no race is too slow to be seen.
SETTINGS = {
    "LOWTIDE_SIM_COPY_ALL": 1,
    "LOWTIDE_SIM_JUNK": 1,
    "LOWTIDE_SIM_LAG": 1 << 40,
    "LOWTIDE_SIM_LAG_MS": 0,
}
_LAUNCH_NOTHING = ("empty", "resize", "set_", "is_", "record_stream", "_local_scalar_dense")
_CPU = torch.device("cpu")

_own = threading.local()
_captured = []


class HazardError(AssertionError):
    pass


class Place(NamedTuple):
    """Where a tensor's elements were at one moment."""

    address: int
    dtype: torch.dtype
    shape: tuple
    stride: tuple

    @classmethod
    def of(cls, tensor, address=None):
        if address is None:
            address = internals.data_address(tensor) + tensor.storage_offset() * tensor.element_size()
        return cls(address, tensor.dtype, tensor.shape, tensor.stride())

    @property
    def size(self):
        last = sum((length - 1) * step for length, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def on_host(self):
        storage = internals.storage_at(self.address, _CPU, self.size)
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.stride)


def start():
    torch.set_num_threads(1)
    names = (each[len("aten::") :] for each in internals.cuda_operators() if each.startswith("aten::"))
    parts = (name.partition(".") for name in names if not name.startswith(_LAUNCH_NOTHING))
    operators = [getattr(getattr(aten, name), overload or "default") for name, _, overload in parts]
    patches.replace_on_cuda([aten.copy_.default, *(op for op in operators if not op.is_view)], _run)


def launch(function, target, *sources, stream=None):
    """Another library's kernel, which is given bare addresses. `function` gets a tensor for each Place."""

    def work():
        torch.autograd._enable_record_function(False)  # Or the CPU's operators would tell of the stream.
        function(target.on_host(), *(each.on_host() for each in sources))
        torch.autograd._enable_record_function(True)

    blocks = [each for segment in torch.cuda.memory_snapshot() for each in segment["blocks"]]
    live = [range(b["address"], b["address"] + b["size"]) for b in blocks if b["state"] == "active_allocated"]
    _touch(sources, [target], stream)
    if not all(any(place.address in each for each in live) for place in (target, *sources)):
        raise HazardError("A kernel uses memory that was given up.")
    _compute(work)


@contextlib.contextmanager
def graph():
    """Captures its body, and yields a function that replays it at the addresses that it had."""
    captured, work = torch.cuda.CUDAGraph(), []

    def replay():
        with _raising_hazards():
            captured.replay()
        for each in work:
            each()

    with torch.cuda.graph(captured):
        yield replay
    work += _captured
    _captured.clear()


def _run(op, kernel, *args, **kwargs):
    placed = _map(_place, args), _map(_place, kwargs)
    is_inner = getattr(_own, "is_in_kernel", False)
    if torch.Tag.dynamic_output_shape in op.tags and not is_inner:
        _touch(_places(placed), [])
        result = _map(lambda each: torch.empty_like(each, device="cuda"), _on_cpu(op, *placed))
    elif is_inner and op in (aten.copy_.default, aten.zero_.default):
        result = args[0]  # These really write, and the outer operator's input would be lost.
    else:
        _own.is_in_kernel = True
        try:
            result = kernel(*_with_wrapped_numbers(op, args), **kwargs)
        finally:
            _own.is_in_kernel = is_inner

    for name in _outs(op):  # The kernel may have resized them.
        placed[1][name] = _map(_place, kwargs[name])
    if _places(placed[0]) != _places(_map(_place, args)):
        raise HazardError(f"An operand of {op} moved while its kernel had the address.")
    written = _places([placed[0][at] if at < len(args) else placed[1].get(name) for at, name in _written(op)])
    made = None if _written(op) else _map(_place, result)
    _touch(_places(placed), written + _places(made))
    if not is_inner:
        _compute(lambda: _store(made, _on_cpu(op, *placed)))
    return result


def _with_wrapped_numbers(op, args):
    """PyTorch unwraps the 2 of `x * 2` for a kernel in Python, and does not wrap it again."""
    is_tensor = (isinstance(each.type, torch.TensorType) for each in op._schema.arguments)
    pairs = zip(args, is_tensor, strict=False)
    return [torch.tensor(each) if wraps and isinstance(each, int | float) else each for each, wraps in pairs]


@functools.cache
def _written(op):
    arguments = enumerate(op._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


@functools.cache
def _outs(op):
    return [each.name for each in op._schema.arguments if each.is_out]


def _map(function, tree):
    if isinstance(tree, dict):
        return {name: _map(function, each) for name, each in tree.items()}
    return [_map(function, each) for each in tree] if type(tree) in (list, tuple) else function(tree)


def _place(value):
    return Place.of(value) if isinstance(value, torch.Tensor) and value.is_cuda else value


def _places(tree):
    found = []
    _map(lambda each: found.append(each) if isinstance(each, Place) else None, tree)
    return found


def _on_cpu(op, args, kwargs):
    def on_host(value):
        return value.on_host() if isinstance(value, Place) else _CPU if type(value) is torch.device else value

    return op(*_map(on_host, args), **_map(on_host, kwargs))


def _store(made, values):
    if isinstance(made, Place):
        made.on_host().copy_(values)
    elif isinstance(made, list):
        for each in zip(made, values, strict=True):
            _store(*each)


def _compute(work):
    _captured.append(work) if torch.cuda.is_current_stream_capturing() else work()


@functools.cache
def _toucher():
    pointer = ctypes.c_void_p
    return simulator.function("touch", None, (ctypes.c_int, pointer, pointer, ctypes.c_size_t, ctypes.c_int))


def _touch(read, written, stream=None):
    handle = stream.cuda_stream if stream else torch._C._cuda_getCurrentRawStream(0)
    with _raising_hazards():
        for places, writes in ((read, False), (written, True)):
            for each in places:
                _toucher()(0, handle, each.address, each.size, writes)


@contextlib.contextmanager
def _raising_hazards():
    """At once, since the CPU cannot use memory that is not mapped."""
    meter = Meter()
    before = meter.hazards()
    yield
    if meter.hazards() != before:
        raise HazardError(meter.last_hazard())
