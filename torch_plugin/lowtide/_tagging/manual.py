"""`lowtide.scope` and `lowtide.step`. Both do nothing while tagging is off."""

import functools
import inspect
import operator
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast

from lowtide._native import core

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Until tagging starts, when torch may not even be imported. From then on, only while Dynamo traces.
_has_no_effect: Callable[[], bool] = lambda: True  # noqa: E731
_on_iteration: Callable[[], None]


def step(number: int | None = None) -> None:
    """Ends an iteration, and gives the next one this number if there is one.

    Iterations are counted without it. After the first call, only these calls count.
    """
    if _has_no_effect():
        return
    if number is not None:
        number = operator.index(number)
        if abs(number) >= 1 << 62:
            raise ValueError(f"lowtide.step() cannot count as far as {number}")
    if core.is_tagging() and core.count_manual_step(number):
        _on_iteration()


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
        self._may_grow = bool(may_grow)

    # A signal's handler may raise after any call in here. The scope must be over even then.
    def __enter__(self) -> None:
        if not _has_no_effect():
            try:
                core.enter_scope(self._name, self._may_grow)
            except BaseException:
                core.leave_scope(self._name, self._may_grow)
                raise

    def __exit__(self, *_exception: object) -> None:
        if not _has_no_effect():
            core.leave_scope(self._name, self._may_grow)

    # A `try` cannot cover a function's entry, and torch.compile cannot trace a function in C.
    core.make_uninterrupted(__exit__)

    def __call__(self, function: _Function) -> _Function:
        def plain(*arguments: object, **keywords: object) -> object:
            if _has_no_effect():  # Some versions cannot enter a context manager made outside the graph.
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


def start(is_compiling: Callable[[], bool], on_iteration: Callable[[], None]) -> None:
    global _has_no_effect, _on_iteration
    _has_no_effect, _on_iteration = is_compiling, on_iteration
