"""`lowtide.budget`: limits on what named owners may hold from one iteration to the next."""

from dataclasses import dataclass, field

from lowtide._base.text import format_bytes, shortened
from lowtide._native import core, parse_size


@dataclass
class _Budget:
    size: int
    warned_at: dict[int, int] = field(default_factory=dict)  # by device


by_pattern: dict[str, _Budget] = {}


def budget(pattern: str, size: int | str | None) -> None:
    """Gives a LeakWarning when the owners that match `pattern` hold more than `size` as an iteration ends.

    The pattern is a glob, such as "*.decoder", and covers a module's submodules. It warns again when they
    hold twice as much. A size of None removes the budget.
    """
    if not isinstance(pattern, str):
        raise TypeError(f'A budget\'s pattern is text, such as "*.decoder", not {type(pattern).__name__}')
    if size is None:
        by_pattern.pop(pattern, None)
    else:
        by_pattern[pattern] = _Budget(parse_size(size, "A budget's size"))
        core.set_alarm()


def newly_exceeded() -> list[str]:
    messages = []
    for pattern, limit in list(by_pattern.items()):
        for device, held, largest in core.held_by(pattern.encode(errors="backslashreplace")):
            if held > limit.size and held >= 2 * limit.warned_at.get(device, 0):
                limit.warned_at[device] = held
                messages.append(
                    f"{shortened(pattern)} holds {format_bytes(held)} on cuda:{device}, "
                    f"{format_bytes(held - limit.size)} over its budget of "
                    f"{format_bytes(limit.size)}. The largest owner is {shortened(largest)}."
                )
    return messages
