"""What tensors and autograd nodes refer to, which the garbage collector cannot see."""

import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowtide._collecting.holders import raw, scopes
from lowtide._collecting.holders.paths import Edge, Via
from lowtide._native import core
from lowtide._torch import internals

TENSOR, STORAGE, SAVED_TENSOR = internals.TENSOR, internals.STORAGE, internals.SAVED_TENSOR


def address(holder: Any) -> int:
    """Where a tensor's or storage's block starts; 0 if it has none."""
    try:
        if raw.is_a(holder, STORAGE):
            return int(STORAGE.data_ptr(holder))
        return internals.data_address(holder)
    except RuntimeError:
        return 0


def addresses(holder: Any) -> list[int]:
    """A sparse tensor has several. An operator could find them, but would release the GIL."""
    if found := address(holder):
        return [found]
    is_sparse = is_plain(holder) and holder.layout is not torch.strided and holder.is_cuda
    return core.blocks_of_sparse(holder, TENSOR) if is_sparse else []


def is_plain(tensor: object) -> bool:
    """A subclass may compute its shape and layout in Python, even with overrides off."""
    return type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter


def tensor_edges(tensor: Any) -> Iterator[Edge]:
    # Asking a view for its grad_fn may rebuild that node, and its base leads to the same graph.
    base = raw.field(TENSOR, "_base", tensor)
    yield Via.GRAPH, None, raw.field(TENSOR, "grad_fn", tensor if base is None else base)
    yield Via.HIDDEN, None, base
    if raw.field(TENSOR, "is_leaf", tensor) or raw.field(TENSOR, "retains_grad", tensor):
        yield Via.ATTRIBUTE, "grad", internals.gradient_of(tensor)
    if is_plain(tensor):
        # Reading __dict__ would give every tensor one.
        for referent in gc.get_referents(tensor):
            if type(referent) is dict:
                yield from ((Via.ATTRIBUTE, k, v) for k, v in referent.items())
            elif referent is not type(tensor):
                yield Via.HIDDEN, None, referent


def saved_tensor_edges(saved: Any) -> Iterator[Edge]:
    for name in ("data", "unpack_hook"):  # Checkpointing keeps its inputs in the hook's closure.
        yield Via.HIDDEN, None, raw.read(vars(SAVED_TENSOR).get(name), saved)


def node_reader(descriptors: dict[str, Any]) -> Callable[[object], list[Edge]]:
    """For one class of autograd node. `_saved_*` is never touched: it runs unpack hooks and recomputes."""
    saved_fields = [value for name, value in descriptors.items() if name.startswith("_raw_saved_")]
    other_fields = [descriptors[name] for name in ("variable", "_wrapped_node") if name in descriptors]

    def edges(node: object) -> list[Edge]:
        targets = [raw.read(field, node) for field in other_fields]
        for saved in (raw.read(field, node) for field in saved_fields):
            for entry in saved if type(saved) is tuple else (saved,):
                if entry is not None:
                    targets += (target for _, _, target in saved_tensor_edges(entry))
        targets += (following for following, _ in raw.read(descriptors["next_functions"], node) or ())
        return [(Via.HIDDEN, None, target) for target in targets if target is not None]

    return edges


def in_graphs_of(tensors: list[Any], seconds: float) -> list[object]:
    """The nodes, and what they have saved other than tensors."""
    pending = [
        to for each in tensors for via, _, to in tensor_edges(each) if via is Via.GRAPH and to is not None
    ]
    if not pending or scopes.is_backward_running():
        return []
    found: dict[int, object] = {}
    readers: dict[int, Callable[[object], list[Edge]]] = {}
    deadline = time.thread_time() + seconds
    while pending and time.thread_time() < deadline:
        if id(target := pending.pop()) in found or is_plain(target):
            continue
        found[id(target)] = target
        if id(kind := type(target)) not in readers:
            descriptors = raw.native_descriptors(kind)
            readers[id(kind)] = node_reader(descriptors) if "next_functions" in descriptors else lambda _: []
        pending += (to for _, _, to in readers[id(kind)](target))
    return [*found.values()]
