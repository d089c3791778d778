"""The adapter's label stack and the core's owners, and the switch that turns accounting off."""

import contextlib
import ctypes
import warnings
from collections.abc import Callable
from types import ModuleType

from lowtide import _core
from lowtide._text import shortened

NO_OWNER = 0
_LONGEST_NAME = 16_384


# What a thread can be inside of, as in label_stack.h. An enum's members are too slow to read in a hook.
MODULE, SCOPE, GROWING_SCOPE, OPTIMIZER, CLOSURE = range(5)

library: ctypes.PyDLL | None = None  # the adapter, once accounting has been on; calls to it keep the GIL
adapter: ModuleType | None = None  # the functions of hook_calls.cpp; None while accounting is off
why_off = "Lowtide is not installed with tagging on"
on_switch_off: list[Callable[[], None]] = []


def switch_on(loaded: ctypes.CDLL) -> None:
    global adapter, library
    library = ctypes.PyDLL(loaded._name, handle=loaded._handle)
    calls = ModuleType("lowtide.adapter")
    library.lowtide_adapter_add_hook_calls(ctypes.py_object(calls))
    adapter = calls
    adapter.set_tagging(1)


def switch_off(fault: Exception | None) -> None:
    """A fault in accounting must never stop the job, so it costs the accounting and one warning."""
    global adapter, why_off
    calls, adapter = adapter, None
    if calls is None and "fault" in why_off:
        return
    if calls is not None:
        calls.set_tagging(0)
        calls.remove_all_modules()  # or their hooks would still take locks, which a fork may have left held
    _core.library().lowtide_switch_accounting_off()
    for forget in on_switch_off:
        forget()
    if fault is not None:
        why_off = f"accounting was switched off after a fault ({type(fault).__name__}: {shortened(fault)})"
        with contextlib.suppress(RuntimeWarning):  # A filter may have made warnings errors.
            warnings.warn(f"Lowtide's {why_off}. The job is not affected.", RuntimeWarning, stacklevel=2)


def acquire_owner(name: str) -> int:
    encoded = name[:_LONGEST_NAME].encode(errors="backslashreplace")
    owner = int(_core.library().lowtide_acquire_owner(encoded, ctypes.c_size_t(len(encoded))))
    if owner < 0:
        raise MemoryError("no room for an owner's name")
    return owner


def release_owner(owner: int) -> None:
    _core.library().lowtide_release_owner(owner)


def add_module(key: int, owner: int, is_root: bool) -> None:
    if adapter is not None and not adapter.add_module(key, owner, is_root):
        raise MemoryError("no room for a module")


def remove_module(key: int) -> None:
    if adapter is not None:
        adapter.remove_module(key)


def enter(kind: int, owner: int = NO_OWNER) -> None:
    if adapter is not None:
        adapter.enter(kind, owner)


def leave(kind: int, owner: int = NO_OWNER) -> None:
    if adapter is not None:
        adapter.leave(kind, owner)
