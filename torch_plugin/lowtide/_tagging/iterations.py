"""Decides which module calls and optimizer steps move the clock. See clock.h for what it makes of them."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from lowtide._tagging import native
from lowtide._tagging.names import Entry

_T = TypeVar("_T")

listeners: list[Callable[[], None]] = []


class _Lead(Generic[_T]):
    """A loop may call several models, or step several optimizers. One of them sets the pace: the first seen,
    until it dies or another takes `patience` turns without it."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._turns: dict[int, int] = {}
        self.get: Callable[[], _T | None] = lambda: None

    def takes_turn(self, who: _T, outranks: bool = False) -> bool:
        lead = self.get()
        if lead is not who:
            turns = self._turns[id(who)] = self._turns.get(id(who), 0) + 1
            is_forgotten = turns >= self._patience or len(self._turns) > 4096
            if lead is not None and not outranks and not is_forgotten:
                return False
            self.get = weakref.ref(who)
        self._turns.clear()
        return True


_model: _Lead[nn.Module] = _Lead(patience=16)
_optimizer: _Lead[Optimizer] = _Lead(patience=2)
_model_has_parameters = False
_optimizers_stepped = 0  # since the leading model's last call
_has_one_optimizer = True
optimizer_steps = 0


def on_outermost_call(module: nn.Module, entry: Entry) -> bool:
    """Whether the clock moved."""
    global _model_has_parameters, _optimizers_stepped
    lead = _model.get()
    if module is not lead:
        # Losses, metrics and data transforms are modules too, but they set the pace only if no model does.
        has_parameters = entry.has_parameters or next(nn.Module.parameters(module), None) is not None
        entry.has_parameters = has_parameters
        if lead is not None and _model_has_parameters and not has_parameters:
            return False
        if not _model.takes_turn(module, outranks=has_parameters and not _model_has_parameters):
            return False
        _model_has_parameters = has_parameters
    else:
        _model.takes_turn(module)
    if (adapter := native.adapter) is None:
        return False
    if adapter.backward_has_run() and _step_was_skipped(module):
        adapter.count_optimizer_step()
    _optimizers_stepped = 0
    adapter.count_call()
    return True


def on_optimizer_step(optimizer: Optimizer) -> bool:
    """Whether the clock moved."""
    global optimizer_steps, _optimizers_stepped, _has_one_optimizer
    optimizer_steps += 1
    _optimizers_stepped += 1
    if not _optimizer.takes_turn(optimizer):
        _has_one_optimizer = False
        return False
    if native.adapter is not None:
        native.adapter.count_optimizer_step()
    return True


def notify() -> None:
    for listener in listeners:
        listener()


def _step_was_skipped(model: nn.Module) -> bool:
    """A backward pass whose gradients were dropped, with no step, still ended an iteration."""
    if _optimizers_stepped or not _has_one_optimizer:
        return False
    if (optimizer := _optimizer.get()) is not None:
        trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    else:  # The first steps are the likeliest to overflow.
        trained = [p for p in nn.Module.parameters(model) if p.requires_grad and torch.is_grad_enabled()]
    return bool(trained) and all(parameter.grad is None for parameter in trained)
