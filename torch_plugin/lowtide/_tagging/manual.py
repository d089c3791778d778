"""`lowtide.scope` and `lowtide.step`. Both do nothing while tagging is off."""

import ctypes
import functools
import inspect
import operator
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from lowtide import _core
from lowtide._tagging import native

_Function = TypeVar("_Function", bound=Callable[..., Any])


def step(number: int | None = None) -> None:
    """Ends an iteration, and gives the next one this number if there is one.

    Iterations are counted without it. After the first call, only these calls count.
    """
    if _is_compiling():
        return
    if number is not None:
        number = operator.index(number)
        if abs(number) >= 1 << 62:
            raise ValueError(f"lowtide.step() cannot count as far as {number}")
    if native.adapter is not None:
        from lowtide._tagging import iterations

        _core.library().lowtide_count_manual_step(
            None if number is None else ctypes.byref(ctypes.c_int64(number))
        )
        iterations.notify()


class scope:
    """Names the owner of what this thread allocates outside any module. A context manager, or a decorator.

    With `may_grow=True` nothing allocated inside, by modules too, is ever called a leak.
    """

    def __init__(self, name: str, *, may_grow: bool = False) -> None:
        if not isinstance(name, str):
            raise TypeError(
                f'lowtide.scope() takes a name, as in @lowtide.scope("eval"), not {type(name).__name__}'
            )
        self._name = name
        self._may_grow = may_grow
        # A list, since one scope may be entered again from inside itself, or from other threads.
        self._owners: list[int] = []

    def __enter__(self) -> None:
        if not _is_compiling():
            _enter(self)

    def __exit__(self, *_exception: object) -> None:
        if not _is_compiling():
            _leave(self)

    def __call__(self, function: _Function) -> _Function:
        def plain(*arguments: object, **keywords: object) -> object:
            if _is_compiling():  # Some versions cannot enter a context manager made outside the graph.
                return function(*arguments, **keywords)
            with self:
                return function(*arguments, **keywords)

        def generator(*arguments: object, **keywords: object) -> Generator[Any, Any, Any]:
            return (yield from _Resumed(self, function(*arguments, **keywords)))

        async def coroutine(*arguments: object, **keywords: object) -> object:
            return await _Resumed(self, function(*arguments, **keywords))

        wrapper: Callable[..., object] = plain
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        return cast(_Function, functools.wraps(function)(wrapper))


class _Resumed:
    """A generator or coroutine that is inside a scope while it runs, and not while it is suspended."""

    def __init__(self, inside: scope, suspended: Any) -> None:
        self._inside, self._suspended = inside, suspended

    def __iter__(self) -> Generator[Any, Any, Any]:
        return cast(Generator[Any, Any, Any], self)

    __await__ = __iter__

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: object) -> Any:
        with self._inside:
            return self._suspended.send(value)

    def throw(self, *exception: object) -> Any:
        with self._inside:
            return self._suspended.throw(*exception)

    def close(self) -> None:
        with self._inside:
            self._suspended.close()


def _is_compiling() -> bool:
    """Replaced by PyTorch's own when tagging starts. Until then torch may not even be imported."""
    return False


def _enter(entered: scope) -> None:
    try:
        if native.adapter is not None:
            entered._owners.append(owner := native.acquire_owner(entered._name))
            native.enter(native.GROWING_SCOPE if entered._may_grow else native.SCOPE, owner)
    except Exception as error:
        native.switch_off(error)


def _leave(entered: scope) -> None:
    if entered._owners:
        owner = entered._owners.pop()
        native.leave(native.GROWING_SCOPE if entered._may_grow else native.SCOPE, owner)
        native.release_owner(owner)
