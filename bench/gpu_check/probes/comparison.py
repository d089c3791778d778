"""A workload's peak memory and step times under one allocator, in turns with the others."""

import contextlib
from collections.abc import Iterator

import torch

from gpu_check.probes import session
from gpu_check.probes.workloads import WORKLOADS, Job, Workload
from gpu_check.turns import Turns
from lowtide._native import simulator

_REPEATS = 5  # after the first round, in which the allocator grows


def measure(contender: str, address: str, workload: str) -> Iterator[tuple[str, object]]:
    with contextlib.closing(Turns(address)) as turns:
        session.start(contender)
        yield from _measure(WORKLOADS[workload], contender, turns).items()


def _measure(workload: Workload, contender: str, turns: Turns) -> dict[str, object]:
    rounds, steps = (3, 1) if simulator.active() else (1 + _REPEATS, workload.steps)
    sizes = workload.sizes(rounds * steps)
    # Libraries load kernels and build plans for each new size, which would drown the allocator's share.
    Job(workload).train(sizes[:1] if simulator.active() else dict.fromkeys(sizes))
    session.start_afresh()

    before, job, times = session.lowtide_counts(contender), Job(workload), []
    torch.cuda.synchronize()  # before another process's turn begins
    for first in range(0, len(sizes), steps):
        with turns.take():
            times.append(session.milliseconds(job.train, sizes[first : first + steps]) / steps)
    stats = torch.cuda.memory_stats()
    return {
        "peak_live_bytes": stats["requested_bytes.all.peak"],
        "peak_reserved_bytes": stats["reserved_bytes.all.peak"],
        "steps_per_round": steps,
        "first_step_ms": times[0],
        "step_ms": times[1:],
        **session.counts_since(before, contender),
    }
