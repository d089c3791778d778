"""Gives each module its owner: the root module's class, and the dotted path under it.

Modules are known by `id` and weak reference. Nothing is stored on them, so they pickle and copy as before.
"""

import weakref
from collections.abc import Iterator

import torch
from torch import nn

from lowtide._tagging import native

# The attribute under which each wrapper keeps its module. They add nothing to a name.
_WRAPPED_AS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_WRAPPERS_OF_MODULE = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# FSDP's second version and parametrization swap a module's class for a subclass with one of these prefixes.
_CLASS_PREFIXES = ("FSDP", "Parametrized")


class Entry:
    __slots__ = ("has_parameters", "is_root", "module", "name", "owner", "root", "unchecked_calls")

    def __init__(self, module: nn.Module, name: str, root: nn.Module) -> None:
        key = id(module)
        self.module = weakref.ref(module, lambda _: _forget(key))
        self.name = name
        self.owner = native.acquire_owner(name)
        self.root = weakref.ref(root)
        self.is_root = module is root
        # The hooks remember these, to spare most calls a search.
        self.has_parameters = False
        self.unchecked_calls = 0


entries: dict[int, Entry] = {}
_by_owner: dict[int, Entry] = {}


def name_new(module: nn.Module, caller: int) -> Entry | None:
    """Names a module seen for the first time, and all under it. `caller` is the owner that is running."""
    parent = _by_owner.get(caller)
    if parent and (above := parent.module()) is not None and (root := parent.root()) is not None:
        for name, child in _callable_children(above, parent.name):
            if child is module:  # added since its parent was named
                return _name_tree(module, name, root)
    if isinstance(_unwrapped(module), torch.fx.GraphModule) and (parent or torch._C._current_autograd_node()):
        return None  # a compiled region, which is part of whatever runs it
    return _name_tree(module, _class_name(module), module)


def owners_of_parameters() -> dict[int, int]:
    """By the `id` of each parameter of a known module."""
    return {
        id(parameter): entry.owner
        for entry in list(entries.values())
        if (module := entry.module()) is not None
        for parameter in vars(module).get("_parameters", {}).values()
    }


def _name_tree(top: nn.Module, top_name: str, root: nn.Module) -> Entry:
    members = {id(module) for module in nn.Module.modules(top)}
    pending = [(top_name, top)]
    named: set[int] = set()
    while pending:
        name, module = pending.pop()
        key = id(module)
        # A larger model renames its parts, but a passing slice or pairing of a model's layers does not.
        known_root = entries[key].root() if key in entries else None
        if key not in named and (known_root is None or id(known_root) in members):
            named.add(key)
            _remember(module, name, root)
            pending += reversed(list(_children(module, name)))
    return entries[id(top)]


def _remember(module: nn.Module, name: str, root: nn.Module) -> None:
    key = id(module)
    try:
        _forget(key)
        entries[key] = entry = Entry(module, name, root)
        _by_owner[entry.owner] = entry
        native.add_module(key, entry.owner, entry.is_root)
    except BaseException:  # Ctrl-C too: a module known on one side alone would be entered and never left.
        _forget(key)
        raise


def _forget(key: int) -> None:
    native.remove_module(key)
    if entry := entries.pop(key, None):
        if _by_owner.get(entry.owner) is entry:
            del _by_owner[entry.owner]
        native.release_owner(entry.owner)


def _children(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    wrapped = _wrapped(module)
    for attribute, child in list(vars(module).get("_modules", {}).items()):
        if child is not None:
            yield name if child is wrapped else f"{name}.{attribute}", child


def _callable_children(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    for path, child in _children(module, name):
        yield path, child
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _callable_children(child, path)


def _wrapped(module: nn.Module) -> nn.Module | None:
    children: dict[str, nn.Module] = dict(vars(module).get("_modules", {}).items())
    if isinstance(module, _WRAPPERS_OF_MODULE):
        return children.get("module")
    return next((children[attribute] for attribute in _WRAPPED_AS if attribute in children), None)


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := _wrapped(module)) is not None:
        module = inner
    return module


def _class_name(module: nn.Module) -> str:
    kind: type = type(_unwrapped(module))
    while original := [
        base
        for base in kind.__bases__
        for prefix in _CLASS_PREFIXES
        if kind.__name__ == prefix + base.__name__
    ]:
        kind = original[-1]
    return kind.__name__
