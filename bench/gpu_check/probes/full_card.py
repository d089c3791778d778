"""Training on a card that ballast has filled before any kernel was loaded."""

from collections.abc import Iterator
from typing import Any

import torch

from gpu_check.probes import spilling as spilling_probe
from gpu_check.probes.driver import MIB, Driver
from lowtide._native import simulator

_LARGEST_PIECE = 4096 * MIB


def with_room() -> Iterator[tuple[str, Any]]:
    return _train(None)


def fitting(room: int) -> Iterator[tuple[str, Any]]:
    return _train(room)


def spilling(room: int) -> Iterator[tuple[str, Any]]:
    return _train(room, spill="8GiB")


def _train(room: int | None, **options: str) -> Iterator[tuple[str, Any]]:
    spilling_probe.start(**options)
    torch.cuda.init()
    driver = Driver()
    if room is not None:
        _fill(driver, room)
    free_at_start = driver.memory()[0]
    # A new length needs new kernels, and here the longest ones come when the card is already full.
    longest = 192 if simulator.active() else 640
    result = spilling_probe.train([32, 32, longest, 48, longest - 27, 32, longest - 8, 17])
    free_at_end = driver.memory()[0]
    yield from result.items()
    yield "free_bytes_at_start", free_at_start
    yield "free_bytes_at_end", free_at_end
    yield "peak_reserved_bytes", torch.cuda.max_memory_reserved()
    yield "outside_bytes", free_at_start - free_at_end - torch.cuda.memory_reserved()


def _fill(driver: Driver, room: int) -> None:
    """With plain memory, in pieces, since the driver's page tables take some too."""
    page = driver.granularity()
    while (excess := driver.memory()[0] - room) >= page:
        driver.output("cuMemAlloc_v2", min(excess // page * page, _LARGEST_PIECE))
