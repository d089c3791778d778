"""A fence must cover all earlier work, or a move corrupts values, and block no later work, or a job hangs."""

import statistics
from collections.abc import Iterator
from typing import Any

from gpu_check.framework import Finding, Gpu, check, expect, figure, skip, table
from gpu_check.repeats import ratios, with_spread

_NO_FENCE = "this driver has no cuCtxRecordEvent"
# How many hardware queues the streams share: CUDA's default, and what Megatron asks for.
_CONNECTIONS = {"8 connections": "8", "1 connection": "1"}
_MOST_SLOWDOWN = 1.03


@check
def work_after_fence(gpu: Gpu) -> Iterator[Finding]:
    for name, connections in _CONNECTIONS.items():
        variables = {"CUDA_DEVICE_MAX_CONNECTIONS": connections}
        found = yield from gpu.probe("fences:behind_a_receive", variables=variables)
        yield figure(name, found)
        if found.get("has_fence") is False:
            yield skip(f"{name}: work runs while an earlier fence is pending", _NO_FENCE)
        if "passes_afterwards" not in found:
            continue
        for stream, result in found["later_work"].items():
            claim = f"{name}: work on {stream} runs while an earlier fence is pending"
            if not result["runs_without_fence"]:
                yield skip(claim, "it is blocked even with no fence")
            elif not (result["runs_after_fence"] or result["runs_after_event"]):
                yield skip(claim, "an ordinary event on the held stream blocks it too")
            else:
                otherwise = "the fence blocks it, and an ordinary event does not"
                yield gpu.expect_of_driver(claim, result["runs_after_fence"], otherwise)
        yield from _covers(gpu, found, f"{name}: ", "a kernel on another stream")


@check
def work_beside_a_wait(gpu: Gpu) -> Iterator[Finding]:
    found = yield from gpu.probe("fences:beside_a_wait")
    if "returns_early" not in found:
        return
    yield from (figure(name, value) for name, value in found.items())
    yield gpu.expect_of_driver(
        "work runs while another thread waits", found["later_work_runs"], "it is blocked"
    )
    yield gpu.expect_of_driver("the wait covers earlier work", not found["returns_early"], "it ended first")


@check
def fence_across_cards(gpu: Gpu) -> Iterator[Finding]:
    work = "a stream whose last entry waits for the other card"
    if gpu.cards < 2:
        yield skip(f"a fence covers {work}", "needs two cards")
        return
    found = yield from gpu.probe("fences:across_cards")
    yield from (figure(name, value) for name, value in found.items())
    if found.get("has_fence") is False:
        yield skip(f"a fence covers {work}", _NO_FENCE)
    if "passes_afterwards" not in found:
        return
    yield expect(
        "with no such wait, a fence ignores the other card",
        found["passes_with_no_wait"],
        "it stays pending, so nothing is proved",
    )
    yield from _covers(gpu, found, "", work)


@check
def early_fences(gpu: Gpu) -> Iterator[Finding]:
    found = yield from gpu.probe("early_fences:step_times")
    yield from (figure(name, value) for name, value in found.items())
    if found.get("has_fence") is False:
        yield skip("fences do not slow a step", _NO_FENCE)
    if "training" not in found:
        return
    rows = [("", "step ms", "over nothing")]
    for work in ("overlapping kernels", "training"):
        for way, times in found[work].items():
            slowdowns = ratios(times, found[work]["nothing"])
            rows.append((f"{work}, {way}", with_spread(times, 2), with_spread(slowdowns, 3)))
            if way.startswith("fences"):
                yield gpu.expect_on_card(
                    f"{work}: with {way}, a step takes at most {_MOST_SLOWDOWN} times as long",
                    statistics.median(slowdowns) <= _MOST_SLOWDOWN,
                    f"it is {with_spread(slowdowns, 3)} times",
                )
    yield table(f"Several streams, and {found['fences_per_step']} events or fences a step, on {gpu}", rows)


def _covers(gpu: Gpu, found: dict[str, Any], prefix: str, work: str) -> Iterator[Finding]:
    for claim, holds, otherwise in (
        ("taking a fence does not block the host", found["returns_at_once"], "it outlasted the kernel"),
        (f"a fence covers {work}", not found["passes_early"], "it passed while the kernel ran"),
        ("the fence passes once the kernel has ended", found["passes_afterwards"], "it stays pending"),
    ):
        yield gpu.expect_of_driver(prefix + claim, holds, otherwise)
