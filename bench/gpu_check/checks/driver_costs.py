"""What the driver's calls cost, and how that compares with the costs that Lowtide's design assumes."""

from collections.abc import Iterator

from gpu_check.framework import Finding, Gpu, check, figure
from suite.driver_work import MICROSECONDS

_REPEATS = 15
_REPEATS_DURING_KERNEL = 3


def _unit(gpu: Gpu) -> Finding:
    whose = "the simulator's own, which say nothing of a card" if gpu.simulated else "measured on the card"
    return figure("unit", f"median microseconds, {whose}")


@check(timeout=60, order=20)
def idle_costs(gpu: Gpu) -> Iterator[Finding]:
    repeats = 1 if gpu.simulated else _REPEATS
    yield _unit(gpu)
    by_size = yield from gpu.probe("costs:idle", repeats)
    yield figure("by_size", by_size)
    yield figure("modelled", MICROSECONDS)
    yield figure("over_modelled", {size: _over_modelled(costs) for size, costs in by_size.items()})
    yield figure("ranged", (yield from gpu.probe("costs:ranged", repeats)))
    yield figure("fence", (yield from gpu.probe("costs:fence", repeats)))


def _over_modelled(costs: dict[str, float]) -> dict[str, float]:
    return {call: round(costs[call] / modelled, 2) for call, modelled in MICROSECONDS.items()}


@check(timeout=90, order=40)
def costs_during_kernel(gpu: Gpu) -> Iterator[Finding]:
    found = yield from gpu.probe("busy:during_kernel", 1 if gpu.simulated else _REPEATS_DURING_KERNEL)
    yield _unit(gpu)
    yield from (figure(name, value) for name, value in found.items())
    if (late := found.get("calls_begun_after_the_kernel")) is not None:
        yield gpu.expect_on_card(
            "every call begins while the kernel runs", late == 0, f"{late} began after it"
        )
    if fence := found.get("fence"):
        yield gpu.expect_on_card(
            "taking a fence does not block",
            fence["returned_before_the_kernel_ended"],
            "it outlasted the kernel",
        )
        yield gpu.expect_on_card(
            "a fence covers a kernel on another stream",
            fence["pending_during_the_kernel"],
            "it passed too early",
        )
