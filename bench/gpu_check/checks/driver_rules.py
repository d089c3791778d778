"""The rules that Lowtide relies on, and whether the simulator enforces what the card does."""

import itertools
from collections.abc import Generator, Iterator
from typing import Any

from gpu_check.framework import Finding, Gpu, check, expect, figure, skip
from gpu_check.probes.driver import CAPTURE_MODES, SUCCESS
from gpu_check.probes.rules import CALLERS

_GROWTH_CALLS = ("cuMemCreate", "cuMemMap", "cuMemSetAccess")
_RELIED_ON = (
    "map a whole handle",
    "set access over two mappings",
    "unmap two mappings",
    *(
        f"global capture, relaxed thread: {call}: {result}"
        for call in _GROWTH_CALLS
        for result in ("call", "end_capture")
    ),
)


@check
def driver_rules(gpu: Gpu) -> Iterator[Finding]:
    codes = yield from _result_codes(gpu)
    yield figure("result_codes", codes)
    refused = [f"{name} gave {codes.get(name)}" for name in _RELIED_ON if codes.get(name) != SUCCESS]
    yield gpu.expect_of_driver(
        "ranged calls work, and memory can grow during a capture", not refused, ", ".join(refused)
    )

    simulated = yield from _result_codes(Gpu(simulated=True))
    differences = {
        name: {"card": code, "simulator": simulated[name]}
        for name, code in codes.items()
        if simulated.get(name, code) != code
    }
    yield figure("differences", differences)
    # A stricter simulator costs a needless precaution. A laxer one passes code that fails on a card.
    lax = [name for name in differences if simulated[name] == SUCCESS]
    claim = "the simulator refuses whatever the card refuses"
    yield (
        skip(claim, "needs a card")
        if gpu.simulated
        else expect(claim, not lax, f"it allows {'; '.join(lax)}")
    )


def _result_codes(gpu: Gpu) -> Generator[Finding, None, dict[str, Any]]:
    codes = yield from gpu.probe("rules:memory")
    for mode, caller in itertools.product(CAPTURE_MODES, CALLERS):
        calls = yield from gpu.probe("rules:capture", mode, caller)
        for call, results in calls.items():
            codes |= {f"{mode} capture, {caller}: {call}: {result}": code for result, code in results.items()}
    return codes
