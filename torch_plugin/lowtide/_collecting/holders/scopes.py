"""The variables of frames and modules, where the search starts."""

import itertools
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from lowtide._base.frames import is_user_file, outward
from lowtide._collecting.holders import raw
from lowtide._collecting.holders.paths import HANDLED, HISTORY, Edge, Scope, Via
from lowtide._native import core

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_FRAMES, _LEAST_DEPTH = 8192, 16


def scope_of(code: CodeType, role: str = "") -> Scope:
    return Scope(
        f"{role}{code.co_name}(), {os.path.basename(code.co_filename)}", code.co_filename, code.co_name
    )


def variable_edges(variables: Iterable[tuple[Any, Any]], scope: Scope) -> Iterator[Edge]:
    for name, value in variables:
        if type(name) is str and name != "__builtins__":
            yield Via.VARIABLE, (name, scope), value


def _is_history(name: object) -> bool:
    return type(name) is str and re.fullmatch(r"Out|_oh|_{1,3}|_[0-9]+", name) is not None


def _stacks() -> list[list[FrameType]]:
    """Reading a frame makes an object of it, so among many threads all but the main one are cut short."""
    innermost, main = sys._current_frames(), threading.main_thread().ident
    most = max(_LEAST_DEPTH, _MOST_FRAMES // len(innermost))
    try:
        return [
            [*itertools.islice(outward(top), None if at == main else most)] for at, top in innermost.items()
        ]
    finally:
        innermost.clear()  # It holds this very frame, which would be a cycle.


def is_backward_running() -> bool:
    """It releases saved tensors without the GIL, so another thread must not read them meanwhile."""
    return any(frame.f_code.co_name == "_engine_run_backward" for stack in _stacks() for frame in stack)


class Roots:
    """Every scope's variables, with the user's apart from libraries'."""

    def __init__(self) -> None:
        self.user: list[Iterator[Edge]] = []
        # What keeps memory only once the user's own variables have let go.
        self.unnamed = [variable_edges([("", each) for each in sys._current_exceptions().values()], HANDLED)]
        self.library_frames: list[Iterator[Edge]] = []
        self.library_modules: list[tuple[str, dict[str, Any]]] = []
        self.user_modules: set[str] = set()
        self.covered: dict[int, object] = {}  # The frames and namespaces behind those variables, by id.
        for stack in _stacks():
            self._add_stack([f for f in stack if not f.f_code.co_filename.startswith(_OWN_FOLDER)])
            stack.clear()  # It holds this very frame, which would be a cycle.
        for module in list(sys.modules.values())[::-1]:
            if raw.is_a(module, ModuleType):
                namespace = raw.field(ModuleType, "__dict__", module)
                file = namespace.get("__file__")
                self._add_globals(namespace, file if type(file) is str else None)

    def _add_stack(self, stack: list[FrameType]) -> None:
        # Outermost first: a caller's `metric` says more than its callee's `self`.
        for frame in reversed(stack):
            code = frame.f_code
            self.covered[id(frame)] = frame
            edges = variable_edges(core.variables_of(frame), scope_of(code))
            if is_user_file(code.co_filename):
                self._add_globals(frame.f_globals, code.co_filename)
                self.user.append(edges)
            else:
                self.library_frames.append(edges)

    def _add_globals(self, namespace: dict[str, Any], file: str | None) -> None:
        if id(namespace) in self.covered:
            return
        self.covered[id(namespace)] = namespace
        name = dict.get(namespace, "__name__")
        name = name if type(name) is str else "a module"
        if name != "__main__" and not (file and is_user_file(file)):
            self.library_modules.append((name, namespace))
            return
        self.user_modules.add(name)
        variables, file = dict.items(namespace), file or name
        if "_oh" in namespace:  # IPython keeps every cell's result.
            self.unnamed.append(variable_edges((each for each in variables if _is_history(each[0])), HISTORY))
            named = (each for each in variables if not _is_history(each[0]))
            self.user.append(variable_edges(named, Scope("the notebook")))
        else:
            self.user.append(variable_edges(variables, Scope(os.path.basename(file), file)))
