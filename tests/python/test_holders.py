"""The search for what holds a block. Host tensors' storages have addresses too, so no GPU is needed."""

import collections
import functools
import gc
import queue
import sys
import threading
import types
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lowtide._collecting.holders import NATIVE, emptying, find, paths, search


def blocks(count=12):
    return [torch.ones(8) for _ in range(count)]


def addresses(tensors):
    return [tensor.untyped_storage().data_ptr() for tensor in tensors]


def holder_of(group):
    return find({"leak": group}, seconds=20, is_thorough=True)["leak"]


class Slotted:
    __slots__ = ("empty", "kept")

    def __init__(self, kept):
        self.kept = kept


def with_attribute(owner, kept):
    owner.kept = kept
    return owner


def suspended(kept):
    yield


def in_exception(kept):
    try:
        raise ValueError
    except ValueError as error:
        return error


def in_hook(kept):
    module = torch.nn.Identity()
    module.register_forward_hook(lambda *_: kept)
    return module


def in_gradients(kept):
    weights = [torch.zeros(8, requires_grad=True) for _ in kept]
    for weight, gradient in zip(weights, kept, strict=True):
        weight.grad = gradient
    return weights


def in_layers(kept):
    return torch.nn.Sequential(*(with_attribute(torch.nn.Identity(), kept[i::4]) for i in range(4)))


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (list, "the list `box` in test_names_the_container(), test_holders.py"),
        (set, "the set `box`"),
        (dict.fromkeys, "the dict `box`"),
        (lambda kept: {"train": kept}, "the list `box['train']`"),
        (lambda kept: [{"logits": tensor} for tensor in kept], "the list `box`"),
        (lambda kept: [tensor.untyped_storage() for tensor in kept], "the list `box`"),
        (Slotted, "the list `box.kept`"),
        (lambda kept: with_attribute(threading.local(), kept), "the list `box.kept`"),
        (lambda kept: with_attribute(torch.ones(1), kept), "the list `box.kept`"),
        (lambda kept: type("Registry", (), {"kept": kept, "__module__": __name__})(), "the list `box.kept`"),
        (lambda kept: with_attribute(torch.nn.Identity(), kept).forward, "the list `box.kept`"),
        (lambda kept: functools.partial(print, kept), "the list `box.args[0]`"),
        (lambda kept: lambda default=kept: None, "`default` in the default arguments of"),
        (suspended, "the list `kept` in suspended()"),
        (
            in_exception,
            "the traceback of `box` in test_names_the_container(), test_holders.py, through the list `kept`",
        ),
        (in_hook, "a hook on `box` in test_names_the_container(), test_holders.py, through the list `kept`"),
        (in_gradients, "the list `box`"),
        (in_layers, "the list `box.*.kept`"),
    ],
)
def test_names_the_container(wrap, expected):
    kept = blocks()
    group, box = addresses(kept), wrap(kept)
    del kept
    assert expected in holder_of(group).text
    del box


def test_globals_of_the_user_and_of_libraries():
    for module, place in ((sys.modules[__name__], "test_holders.py"), (torch.nn, "torch.nn")):
        module.outputs = blocks()
        try:
            group = addresses(module.outputs)
            assert holder_of(group).text == f"the list `outputs` in {place}"
        finally:
            del module.outputs


def test_another_threads_variable():
    groups, done = queue.Queue(), threading.Event()

    def work():
        results = blocks()
        groups.put(addresses(results))
        done.wait()

    threading.Thread(target=work).start()
    try:
        assert "`results` in work()" in holder_of(groups.get()).text
    finally:
        done.set()


class Saves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, x):
        ctx.save_for_backward(x)
        return weight + x


@pytest.mark.parametrize(
    "multiply", [torch.mul, Saves.apply, functools.partial(checkpoint, torch.mul, use_reentrant=False)]
)
def test_groups_in_one_graph_share_a_holder(multiply):
    weight, running_total, groups = torch.ones(8, requires_grad=True), 0, collections.defaultdict(list)
    for step in range(300):
        x = torch.ones(8)
        groups[step % 5] += addresses([x])
        running_total = running_total + multiply(weight, x).sum()
    found = find(groups, seconds=20, is_thorough=True)
    assert found.keys() == groups.keys()
    (holder,) = set(found.values())
    assert holder.text.startswith("the autograd graph of `running_total`")
    assert "no_grad" in holder.fix


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: torch.ones(()), ".item()"),
        (lambda: torch.ones(8, 8)[0], ".clone()"),
        (lambda: torch.ones(8, requires_grad=True) + 1, ".detach()"),
        (lambda: torch.ones(8), "to the host"),
    ],
)
def test_fix_fits(make, fix):
    kept = [make() for _ in range(8)]
    assert fix in holder_of(addresses(kept)).fix


def test_room_of_bounded_containers():
    recent, unbounded, waiting = collections.deque(blocks(), 48), collections.deque(blocks()), queue.Queue(36)
    cached = functools.lru_cache(24)(lambda _: torch.ones(8))
    for _ in range(12):
        waiting.put(torch.ones(8))
    held = (recent, unbounded, waiting.queue, map(cached, range(12)))
    found = find(dict(enumerate(map(addresses, held))), seconds=20, is_thorough=True)
    assert [holder.room for holder in found.values()] == [4, None, 3, 2]


def test_a_group_held_elsewhere_is_not_blamed_on_its_newest_block():
    newest = torch.ones(8)
    assert holder_of([*addresses([newest]), *range(1, 40)]) is NATIVE


def test_dead_cycles_are_named_and_not_collected():
    gc.disable()
    try:
        box = Slotted(blocks())
        box.empty, group, watched = box, addresses(box.kept), weakref.ref(box.kept[0])
        del box
        assert holder_of(group).text == "dead reference cycles through `Slotted` objects"
        assert watched() is not None
    finally:
        gc.enable()


def test_the_time_to_find_dead_cycles_is_not_taken_from_their_search(monkeypatch):
    now, make = [0.0], search.core.map_heap

    def slow_map(*arguments):
        heap = make(*arguments)

        def dead():
            now[0] += 10
            return heap.dead()

        return types.SimpleNamespace(leads_nowhere=heap.leads_nowhere, has_sampled=False, dead=dead)

    monkeypatch.setattr(search, "time", types.SimpleNamespace(thread_time=lambda: now[0]))
    monkeypatch.setattr(search.core, "map_heap", slow_map)
    gc.disable()
    try:
        box = Slotted(blocks())
        box.empty, group = box, addresses(box.kept)
        del box
        assert find({0: group}, seconds=1)[0].is_garbage
    finally:
        gc.enable()


def test_huge_data_does_not_starve_the_search():
    dataset = [(None,)] * 10_000_000
    state = types.SimpleNamespace(data=dataset, a=Slotted(Slotted(blocks(200))))
    assert "`state.a.kept.kept`" in find({0: addresses(state.a.kept.kept)}, seconds=2)[0].text


def test_odd_names_stay_short_text():
    box = {"\x1b[2J\n" * 10_000: Slotted(blocks())}
    text = holder_of(addresses(next(iter(box.values())).kept)).text
    assert text.isprintable() and len(text) < 400 and ".kept`" in text


def test_a_source_that_is_too_deep_to_read_is_taken_to_empty_nothing(tmp_path):
    (file := tmp_path / "long.py").write_text(f"for i in steps:\n    total = {'+'.join('i' * 600)}\n")
    assert not emptying.happens_in_a_loop("kept", paths.Scope("long.py", str(file)))


def test_runs_no_user_code():
    calls = []

    def spies(base, names):
        def spy(name):
            return lambda *args: (calls.append(name), getattr(base, name)(*args))[1]

        return {name: spy(name) for name in names if hasattr(base, name)}

    names = ("__getattribute__", "__iter__", "__len__", "__eq__", "__hash__", "__repr__", "items")
    meta = type("Meta", (type,), spies(type, names))
    lies = {name: property(lambda _, name=name: calls.append(name)) for name in ("__class__", "__dict__")}

    def hostile(base, *args):
        return meta("Hostile", (base,), spies(base, names) | lies | {"__module__": __name__})(*args)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            calls.append("__torch_function__")

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, *args, **kwargs):
            calls.append("__torch_dispatch__")

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [1], calls.append):
        others = [torch.ones(2, requires_grad=True).sin(), torch.ones(2).to_sparse()]
    others += [hostile(base) for base in (object, dict, set, tuple, collections.deque)]
    others.append({hostile(str, "key"): torch.ones(2).as_subclass(Subclass)})
    box = hostile(list, blocks())
    group = addresses(box)
    with Mode():
        calls.clear()
        found = find({"leak": group, "missing": [1]}, seconds=1)
        assert calls == []
    assert "the Hostile `box`" in found["leak"].text


def test_keeps_nothing_alive():
    gc.disable()
    try:
        kept = blocks()
        watched = weakref.ref(kept[0])
        holder_of(addresses(kept))
        del kept
        assert watched() is None
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_leaves_variables_alone_when_called_from_a_profile_callback():
    def interrupted(kept):
        len(kept)
        return kept

    def callback(frame, event, argument):
        if event == "c_call" and argument is len:
            find({0: [1]}, seconds=0.01)

    sys.setprofile(callback)
    try:
        assert interrupted([1]) == [1]
    finally:
        sys.setprofile(None)
