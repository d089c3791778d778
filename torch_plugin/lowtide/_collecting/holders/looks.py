"""A look reads the program's objects while none of the program's threads or signal handlers runs.

A reference that Lowtide held while one ran would keep alive a tensor that the thread has dropped. So a look
keeps the GIL throughout, is short, and returns plain data. Inside one, do no I/O, import nothing, and call
no operator of PyTorch's, since those release the GIL.
"""

import traceback
from collections.abc import Callable
from typing import TypeVar

from lowtide._base import unpatched
from lowtide._native import core
from lowtide._torch import internals, patches

T = TypeVar("T")

# A look's time is counted on the processor, and a busy machine takes longer than that.
_SLOWDOWN, _SECONDS_TO_MAP = 3, 0.5
_MOST_MILLISECONDS_TO_WAIT = 2000

_under_way: set[object] = set()


def take(look: Callable[[], T], seconds: float = 0) -> T:
    """`seconds` is the most that it searches for, besides mapping the heap."""
    try:
        _under_way.add(look)
        return core.alone(_SLOWDOWN * (seconds + _SECONDS_TO_MAP), lambda: _leaving_nothing(look))
    finally:
        _under_way.discard(look)


def _leaving_nothing(look: Callable[[], T]) -> T:
    try:
        return internals.without_overrides(look)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        patches.free_nodes_without_recursion()  # Each time, since a look may be the first use of a class.


def wait_for_others() -> None:
    """A look that has had to release the GIL may hold what the program has dropped since."""
    for _ in range(_MOST_MILLISECONDS_TO_WAIT):
        if not _under_way:
            return
        unpatched.readable([], 0.001)
