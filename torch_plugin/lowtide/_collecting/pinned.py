"""PyTorch's cache of pinned host memory, which rounds each request up and gives nothing back by itself."""

from typing import NamedTuple

import torch

from lowtide._base.text import format_bytes
from lowtide._collecting.holders import census, looks
from lowtide._torch import internals

_MOST_TENSORS = 20_000


class Pinned(NamedTuple):
    held: int
    in_use: int
    blocks_in_use: int


def read() -> Pinned:
    stats = torch.cuda.host_memory_stats()
    held = stats.get("reserved_bytes.current", stats.get("allocated_bytes.current", 0))
    in_use = stats.get("active_bytes.current", stats.get("allocated_bytes.current", 0))
    return Pinned(held, in_use, stats.get("active_requests.current", 0))


def describe() -> str:
    """It takes a look at the program's tensors."""
    now = read()
    rounding = min(_lost_to_rounding(), now.in_use)
    text = f"PyTorch holds {format_bytes(now.held)} of pinned host memory"
    parts = [
        (now.in_use - rounding, "in tensors"),
        (rounding, "lost to rounding each one up to a power of two"),
        (now.held - now.in_use, "cached and unused"),
    ]
    text += ": " + ", ".join(f"{format_bytes(size)} {what}" for size, what in parts if size) + "."
    if 4 * rounding > now.held:
        text += " Fix: Pin one large buffer and slice it"
        text += ", or set `pinned_max_round_threshold_mb` in PYTORCH_ALLOC_CONF." if _can_empty() else "."
    if 4 * (now.held - now.in_use) > now.held:
        text += " The cache keeps as many blocks of each size as were ever in use at once. "
        text += "Fix: Lower `prefetch_factor`, or pad batches to a few sizes."
        text += " `torch.accelerator.empty_host_cache()` gives it back." if _can_empty() else ""
    return text


def _can_empty() -> bool:
    return hasattr(torch.accelerator, "empty_host_cache")


def _lost_to_rounding() -> int:
    def look() -> dict[int, tuple[int, float]]:
        sample = census.thinned(census.take(torch.Tensor).instances, _MOST_TENSORS)
        on_host = (each for each in sample if internals.is_plain_on_host(each[0]))
        return {
            internals.data_address(tensor): (tensor.untyped_storage().nbytes(), weight)
            for tensor, weight in on_host
            if tensor.nbytes >= 1 << 20
        }

    large = looks.take(look).items()
    return round(
        sum(
            weight * ((1 << (size - 1).bit_length()) - size) for at, (size, weight) in large if _is_pinned(at)
        )
    )


def _is_pinned(address: int) -> bool:
    """Asked of a stand-in, since asking releases the GIL. Nothing is read, so the memory may have gone."""
    stand_in = internals.storage_at(address, torch.device("cpu"), 1)
    return bool(internals.without_overrides(stand_in.is_pinned))
