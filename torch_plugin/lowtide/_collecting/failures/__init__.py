"""What happens when an allocation fails: dead cycles are collected, and then the error is explained."""

import atexit
import contextlib
import threading
from collections.abc import Callable

from lowtide._analysis import explanation
from lowtide._analysis.explanation import Explanation
from lowtide._base.text import shortened
from lowtide._collecting import spills
from lowtide._collecting.failures import garbage, snapshot
from lowtide._collecting.failures.allowance import Allowance
from lowtide._native import core
from lowtide._torch import internals, patches
from lowtide._types.snapshot import Failure, Snapshot

_TICKS_OF_GETTING_ON = 8  # calls and steps with no error, after which a program is no longer probing

listeners: list[Callable[[Failure, Snapshot | None, Explanation], None]] = []

_lock = threading.Lock()  # Threads often fail together.
_closer_looks = Allowance()
_failed_at = 0
_ticks_to_forgive = _TICKS_OF_GETTING_ON


def start(may_spill: bool) -> None:
    spills.is_on = may_spill
    internals.never_compile([spills.on_spill])
    patches.count_gradient_assignments()
    core.start_advising(_collect, _explain, spills.on_spill)
    atexit.register(core.stop_advising)
    atexit.register(spills.at_exit)


def _collect(failure: Failure) -> bool:
    with _lock:
        return garbage.collect(failure)


def _explain(failure: Failure) -> str:
    global _failed_at, _ticks_to_forgive
    taken, now = None, sum(core.read_clock().moment)
    if now - _failed_at >= _ticks_to_forgive:
        # A loop that skips a batch every few steps gets on too, and must not pay for a look each time.
        _ticks_to_forgive = 2 * _ticks_to_forgive if _closer_looks.is_in_debt() else _TICKS_OF_GETTING_ON
        _closer_looks.forgive()
    _failed_at = now
    try:
        with _lock, _closer_looks.spending() as may_look_closely:
            why = explanation.of(taken := snapshot.take(failure, may_look_closely))
    except Exception as error:
        fault = f"{type(error).__name__}: {shortened(error)}"
        why = Explanation("unknown", f"Lowtide could not explain this ({fault}).")
    for listener in listeners:
        with contextlib.suppress(Exception):
            listener(failure, taken, why)
    return f"\n{why.text}"
