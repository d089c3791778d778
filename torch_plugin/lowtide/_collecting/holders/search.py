"""A search from variables to blocks, nearest first.

An edge costs 1, and a container's n-th item log2(n) more. So a data set gets about as much attention as
a short list beside it. Edges inside an autograd graph are nearly free: a leaking graph is a long chain.

The program stands still meanwhile. So unless the search is thorough, it is a glance, which ends after a
fixed time whatever the size of the heap.
"""

import heapq
import itertools
import math
import time
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from lowtide._base import signals
from lowtide._collecting.holders import edges, raw, scopes, tensors
from lowtide._collecting.holders.paths import CYCLES, Edge, Hits, Scope, Step, Via
from lowtide._native import core

BLOCK_HOLDERS = (tensors.TENSOR, tensors.STORAGE)

_GLANCE = 0.09  # seconds
_SECONDS_FOR_NEXT_HIT = 0.01  # A part that keeps finding blocks may overrun its share of the time.
_SECONDS_FOR_A_LAST_RESORT = 0.02
# By which the search leaves the user's variables, unnamed holders, libraries' frames, and their modules.
_SHARES_OF_TIME = (0.7, 0.75, 0.8, 1)
_EDGES_PER_TURN = 32
_DEEPEST_PATH = 32
_GRAPH_EDGE_COST = 1 / 128
_CODE_COST = 3  # Functions and classes are many, and seldom hold tensors.
_MODULE_COST = 1 / 16  # Or a glance would spend its time on opening libraries' modules, and go into none.
_LEAVES = (int, float, complex, bool, str, bytes, range, type(None), types.CodeType, types.ModuleType)
_NATIVE_CODE = (types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType)
_IGNORED = frozenset(map(id, _LEAVES + _NATIVE_CODE))  # By id, as a metaclass may define __hash__.

# The cost, a tie-breaker, the step that the work starts from, and the work: one edge to follow, or the edges
# that remain, with the cost of their owner and how many have been taken.
_Queue = list[tuple[float, int, Step | None, Edge | tuple[Iterator[Edge], float, int]]]

# Libraries' modules are too many for one glance, so each search begins where the last fruitless one ended.
_libraries_passed = 0


class Search:
    def __init__(
        self,
        groups: Iterable[Collection[int]],
        *,
        wants_all: bool = False,
        is_in_backward: bool = False,
        by_id: bool = False,
        is_thorough: bool = False,
    ) -> None:
        """The groups are of the addresses of blocks or, with `by_id`, of the ids of any objects."""
        self._by_id, self._is_thorough = by_id, is_thorough
        self.hits: list[Hits] = []
        self.is_complete = False  # What it has not found, Python does not hold.
        self.has_seen_variables = False  # What it has not found, no variable of the user's holds.
        self.was_finding = False  # when its time ran out
        self._wanted: dict[int, tuple[Hits, ...]] = {}
        for addresses in map(set, groups):
            self.hits.append(hits := Hits(len(addresses), wants_all))
            shared = {address: (*self._wanted[address], hits) for address in addresses & self._wanted.keys()}
            self._wanted |= dict.fromkeys(addresses, (hits,)) | shared
        self._wanted.pop(0, None)
        self._undecided = sum(hits.decisive > 0 for hits in self.hits)
        classes, ids = ((), set(self._wanted)) if by_id else (BLOCK_HOLDERS, set())
        self._heap = core.map_heap(classes, ids, is_thorough)
        self._roots = scopes.Roots()
        self._last_hit = -math.inf
        self._seen = self._roots.covered  # Holds the objects, so that no id is reused.
        self._readers: dict[int, tuple[list[edges.Reader], bool]] = {}
        self._order = itertools.count()
        self._in_libraries = False
        self._libraries_begun = 0
        self._read_graphs = is_in_backward or not scopes.is_backward_running()

    def run(self, seconds: float) -> None:
        """The time is this thread's own, so a busy machine does not change the result."""
        global _libraries_passed
        roots, start = self._roots, time.thread_time()
        planned = seconds if self._is_thorough else min(seconds, _GLANCE)
        end = start + planned
        skipped = _libraries_passed % max(1, len(roots.library_modules))
        modules = roots.library_modules[skipped:] + roots.library_modules[:skipped]
        libraries = self._queue((self._library_edges(*each) for each in modules), _MODULE_COST)
        # A library's inner frames have only arguments, under names that mean nothing to the user.
        library_frames = self._queue(roots.library_frames, cost_of_each=2)
        queues = [self._queue(roots.user), self._queue(roots.unnamed), library_frames, libraries]
        for share, queue in zip(_SHARES_OF_TIME, queues, strict=True):
            self._in_libraries = queue is libraries
            self._drain(queue, start + share * planned, end)
            if self._has_enough():
                break
        self.was_finding = self._last_hit + _SECONDS_FOR_NEXT_HIT >= end
        if not (self._has_enough() or self._by_id or self.was_finding):
            queues.append(self._queue([iter([(Via.VARIABLE, ("", CYCLES), self._heap.dead())])]))
            self._drain(queues[-1], time.thread_time() + _SECONDS_FOR_A_LAST_RESORT, end)
        for queue in queues:
            self._drain(queue, end, end)
        has_seen_all = self._read_graphs and not (self._heap.has_sampled or any(queues))
        self.is_complete = not self._undecided or has_seen_all
        self.has_seen_variables = self._read_graphs and not any(queues[:3])
        if not self._has_enough():
            _libraries_passed = skipped + self._libraries_begun

    def _has_enough(self) -> bool:
        return all(len(hits.steps) >= min(hits.credible, hits.decisive) for hits in self.hits)

    def _library_edges(self, name: str, namespace: dict[str, Any]) -> Iterator[Edge]:
        self._libraries_begun += 1
        if not self._heap.leads_nowhere(namespace):
            leading = [each for each in dict.items(namespace) if not self._leads_nowhere(each[1])]
            yield from scopes.variable_edges(leading, Scope(name))

    def _queue(self, starts: Iterable[Iterator[Edge]], cost_of_each: float = 0) -> _Queue:
        return [
            (index * cost_of_each, next(self._order), None, (scope, index * cost_of_each, 0))
            for index, scope in enumerate(starts)
        ]

    def _drain(self, queue: _Queue, deadline: float, if_finding: float) -> None:
        while queue and self._undecided:
            if time.thread_time() >= max(deadline, min(if_finding, self._last_hit + _SECONDS_FOR_NEXT_HIT)):
                return
            cost, _, step, work = heapq.heappop(queue)
            try:
                if type(work[0]) is Via:
                    self._visit(queue, cost, step, *work)
                else:
                    self._expand(queue, step, *work)
            except Exception as error:  # One object that is half built is only a dead end.
                signals.reraise_if_the_programs(error)  # On a Python that cannot hold handlers back.

    def _visit(
        self, queue: _Queue, cost: float, parent: Step | None, via: Via, label: Any, target: Any
    ) -> None:
        if id(target) in self._seen or self._is_left_for_later(target):
            return
        is_in_graph = via is Via.GRAPH or (parent is not None and parent.via is Via.GRAPH)
        if not is_in_graph and self._leads_nowhere(target):
            return
        self._seen[id(target)] = target
        if parent and (parent.via is Via.GRAPH or parent.depth >= _DEEPEST_PATH):
            step = parent
        else:
            step = Step(parent, via, label, target, parent.depth + 1 if parent else 0)
        if id(type(target)) not in self._readers:
            has_block = raw.is_a(target, *BLOCK_HOLDERS)
            self._readers[id(type(target))] = edges.readers_for(target, self._read_graphs), has_block
        readers, has_block = self._readers[id(type(target))]
        for address in [id(target)] if self._by_id else tensors.addresses(target) if has_block else ():
            for hits in self._wanted.pop(address, ()):
                hits.steps[address] = step
                if len(hits.steps) <= hits.decisive:
                    self._last_hit = time.thread_time()
                self._undecided -= len(hits.steps) == hits.decisive
        self._expand(queue, step, (edge for reader in readers for edge in reader(target)), cost, 0)

    def _expand(
        self, queue: _Queue, step: Step | None, remaining: Iterator[Edge], base: float, taken: int
    ) -> None:
        in_graph = step is not None and step.via is Via.GRAPH
        nearest = base + math.log2(1 + taken / _EDGES_PER_TURN)
        turn_ends = taken + _EDGES_PER_TURN
        for edge in itertools.islice(remaining, _EDGES_PER_TURN):
            taken += 1
            via, _, target = edge
            cls = type(target)
            if id(cls) in _IGNORED or id(target) in self._seen:
                continue
            if via is Via.ITEM:
                cost = base + 1 + math.log2(taken)
            elif cls is types.FunctionType or cls is type:
                cost = nearest + _CODE_COST
            else:
                cost = nearest + (_GRAPH_EDGE_COST if in_graph and via is not Via.ATTRIBUTE else 1)
            heapq.heappush(queue, (cost, next(self._order), step, edge))
        if taken == turn_ends:
            cost = base + math.log2(1 + (taken if via is Via.ITEM else taken / _EDGES_PER_TURN))
            heapq.heappush(queue, (cost, next(self._order), step, (remaining, base, taken)))

    def _leads_nowhere(self, target: Any) -> bool:
        """The collector does not see into a graph, or into a frame that is running."""
        return (
            self._heap.leads_nowhere(target)
            and type(target) is not types.FrameType
            and "next_functions" not in raw.class_namespace(type(target))
        )

    def _is_left_for_later(self, target: Any) -> bool:
        """Modules are roots of their own, and a library's classes are reached from its modules."""
        if raw.is_a(target, type) and not self._in_libraries:
            module = raw.class_namespace(target).get("__module__")
            return type(module) is not str or module not in self._roots.user_modules
        return raw.is_a(target, types.ModuleType)
