"""Looks up the user's line for a few allocations of each suspect owner. The core keeps their numbers.

The callbacks run inside an allocation. python_callbacks.cpp says what becomes of their exceptions.
"""

import atexit
import ctypes
import threading
from collections.abc import Callable, Iterable

from lowtide import _frames
from lowtide._tagging import native

_MOST_SITES = 65_535

_sites: list[str | None] = [None]
_numbers: dict[str | None, int] = {None: 0}
_lock = threading.RLock()
_is_exiting = False
_growth_observer: Callable[[int, int], None] | None = None


def text_of(number: int) -> str | None:
    return _sites[number]


def sample(wanted: bool) -> None:
    if native.library is not None:
        callback = ctypes.py_object(_find_site) if wanted and not _is_exiting else None
        native.library.lowtide_adapter_set_site_finder(callback)


def observe_growth(observer: Callable[[int, int], None]) -> None:
    """It is given the device and size of each allocation that misses."""
    global _growth_observer
    _growth_observer = observer
    ignore_growth_on(())


def ignore_growth_on(devices: Iterable[int]) -> None:
    if native.library is not None:
        callback = ctypes.py_object(_on_growth) if _growth_observer and not _is_exiting else None
        mask = ctypes.c_uint64(sum(1 << device for device in devices))
        native.library.lowtide_adapter_observe_growth(callback, mask)


def _on_growth(device: int, size: int) -> int:
    if _growth_observer is not None:
        _growth_observer(device, size)
    return 0


def _find_site() -> int:
    site = _frames.calling_site()
    with _lock:
        if site not in _numbers and len(_sites) < _MOST_SITES:
            _sites.append(site)
            _numbers[site] = len(_sites) - 1
        return _numbers.get(site, 0)


@atexit.register
def _stop() -> None:
    """A thread that asks for the GIL while Python shuts down never gets it."""
    global _is_exiting
    _is_exiting = True
    sample(False)
    ignore_growth_on(())
