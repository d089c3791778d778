"""Warnings that wait for a thread of the program's, and for a moment outside any allocation."""

import collections
import warnings

from lowtide._base import frames
from lowtide._native import core
from lowtide._record import identity

_waiting: collections.deque[Warning] = collections.deque()


def add(notice: Warning) -> None:
    _waiting.append(notice)
    core.set_alarm()


def give() -> None:
    while _waiting:
        notice, place = _waiting.popleft(), identity.place()
        rank = f"Rank {place.rank}: " if place and place.world_size > 1 else ""
        warnings.warn(f"{rank}{notice}", type(notice), stacklevel=frames.stack_level_of_user())
