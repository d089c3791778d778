"""Whether a list is emptied now and then, as for each epoch. Until it is, only its source can tell."""

import ast
import functools
import linecache
import warnings

from lowtide._collecting.holders.paths import Scope
from lowtide._native import core

_SECONDS_TO_PARSE = 1


@functools.lru_cache(maxsize=256)
def happens_in_a_loop(name: str, scope: Scope) -> bool:
    try:
        return _is_emptied(name, scope, core.alone(_SECONDS_TO_PARSE, _parse, scope.file or ""))
    except (SyntaxError, ValueError, RecursionError):  # A long expression is a deep tree.
        return False


def _is_emptied(name: str, scope: Scope, tree: ast.Module) -> bool:
    functions = [node for node in ast.walk(tree) if getattr(node, "name", "") == scope.function]
    loops = [
        node
        for body in (functions if scope.function else [tree])
        for node in ast.walk(body)
        if isinstance(node, ast.For | ast.While)
    ]
    emptyings = {
        f"{name}.clear()",
        f"del {name}[:]",
        *(f"{name} = {each}" for each in ("[]", "{}", "list()")),
    }
    return any(text in emptyings for loop in loops for node in ast.walk(loop) for text in _statements(node))


def _parse(file: str) -> ast.Module:
    """Call it alone: threads share warnings' filters, and linecache swallows a handler's TimeoutError."""
    source = "".join(core.not_alone(linecache.getlines, file))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _statements(node: ast.AST) -> list[str]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            return [f"{ast.unparse(a)} = {ast.unparse(b)}" for a, b in zip(names, values, strict=False)]
        case ast.Assign() | ast.Delete() | ast.Expr():
            return [ast.unparse(node)]
    return []
