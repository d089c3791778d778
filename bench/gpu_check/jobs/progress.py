"""What a job tells its check. The jobs are ordinary scripts, which know nothing of Lowtide."""

import argparse
import json
import math
import time
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("facts", type=Path, help="the file to write at the end")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--tiny", action="store_true", help="a model for the simulator")
    return parser.parse_args()


def preferring_cudnn() -> AbstractContextManager[object]:
    """As PyTorch does by default on an H100."""
    return sdpa_kernel(_KERNELS, set_priority=True)


class Progress:
    """Keeps nothing for each step, which would be a leak."""

    def __init__(self) -> None:
        self._steps = 0
        self._attention: list[str] = []
        self._first_loss = self._start = math.nan
        self._last_loss = torch.tensor(math.nan)

    def add(self, loss: Tensor) -> None:
        """Call before backward."""
        if not self._steps:
            self._attention = _attention_kernels(loss)
            self._first_loss, self._start = loss.item(), time.perf_counter()
        self._steps += 1
        self._last_loss = loss.detach()

    def save(self, path: Path) -> None:
        last_loss = self._last_loss.item()
        facts = {
            "allocator": torch.cuda.get_allocator_backend(),
            "attention": self._attention,
            "steps": self._steps,
            "seconds": round(time.perf_counter() - self._start, 1),
            "losses": f"{self._first_loss:.3f} to {last_loss:.3f}",
            "learned": last_loss < self._first_loss,
        }
        path.write_text(json.dumps(facts))


def _attention_kernels(loss: Tensor) -> list[str]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return sorted({node.name() for node in seen if "Attention" in node.name()})
