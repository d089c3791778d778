"""Deterministic training through two long steps: with room, or spilling."""

import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import lowtide
from contenders import LOWTIDE
from gpu_check.probes import determinism, language, session

_BATCH = 32


def with_room(lengths: list[int]) -> Iterator[tuple[str, Any]]:
    _start(lengths)
    yield from _train(lengths).items()


def spilling(lengths: list[int], card: int) -> Iterator[tuple[str, Any]]:
    _start(lengths, spill="4GiB")
    torch.cuda.set_per_process_memory_fraction(card / torch.cuda.get_device_properties(0).total_memory)
    yield from _train(lengths).items()


def _start(lengths: list[int], **options: str) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # required for a deterministic cuBLAS
    session.start(LOWTIDE.name, **options)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # It would add a pass over the bus.
    _train(sorted(set(lengths)))  # Loads the kernels, which would otherwise be timed.
    session.start_afresh()


def _train(lengths: list[int]) -> dict[str, Any]:
    network = language.model(width=256, layers=2)
    optimizer = torch.optim.AdamW(network.parameters())
    losses: list[float] = []
    seconds: list[float] = []
    spills: list[int] = []
    for length in lengths:
        torch.cuda.synchronize()
        start = time.perf_counter()
        ids = language.text(_BATCH, length)
        with sdpa_kernel(SDPBackend.MATH):
            loss = language.loss(network(ids), ids)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the card
        seconds.append(time.perf_counter() - start)
        spills.append(lowtide.metrics()["spills"] - sum(spills))
        del ids, loss
    return {
        "losses": [loss.hex() for loss in losses],
        "weights": determinism.digest(network.parameters()),
        "learned": losses[-1] < losses[0],
        "seconds": seconds,
        "spills": spills,
        "spilled_at_end": lowtide.metrics()["spilled"],
    }
