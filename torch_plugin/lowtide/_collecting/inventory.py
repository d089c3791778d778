"""`lowtide.holders`: who keeps the live memory alive."""

import dataclasses
import sys
import warnings

from lowtide._base.text import counted, format_bytes
from lowtide._native import core
from lowtide._torch import checks

_SECONDS = 20


@dataclasses.dataclass(frozen=True, repr=False)
class Held:
    """The live memory that one thing keeps alive on one device."""

    bytes: int
    blocks: int
    device: int
    held_by: str
    fix: str | None  # for a holder that nobody meant to be one, such as a traceback

    def __repr__(self) -> str:
        text = f"{format_bytes(self.bytes)} in {counted(self.blocks, 'block')} on cuda:{self.device}"
        return f"{text}, held by {self.held_by}" + (f". {self.fix}" if self.fix else "")


class _Lines(list[Held]):
    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "[]"


def holders() -> list[Held]:
    """What keeps the live device memory alive, largest first. A block that several hold is counted once."""
    if not checks.is_installed():
        if checks.why_not_installed:  # It is empty where the user has switched Lowtide off.
            message = (
                f"lowtide.holders() is empty, since Lowtide is not installed: {checks.why_not_installed}."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return _Lines()
    found = (held for each in core.used_devices() for held in _on(each.device))
    return _Lines(sorted(found, key=lambda held: -held.bytes))


def _on(device: int) -> list[Held]:
    import torch

    from lowtide._collecting import holders as search  # It imports torch.
    from lowtide._torch import internals

    blocks = core.largest_blocks(device, sys.maxsize)
    workspaces = [block.bytes for block in blocks if block.kind == "cublas_workspaces"]
    sizes = {block.address: block.bytes for block in blocks if block.kind != "cublas_workspaces"}
    groups = search.divide(
        sizes,
        _SECONDS,
        is_in_backward=internals.is_in_backward(),
        has_autocast=torch.is_autocast_enabled(),
        is_thorough=True,
    )
    found = [
        Held(sum(map(sizes.__getitem__, group)), len(group), device, holder.text, holder.role and holder.fix)
        for holder, group in groups
    ]
    if workspaces:
        found.append(Held(sum(workspaces), len(workspaces), device, "cuBLAS, as its workspaces", None))
    return found
