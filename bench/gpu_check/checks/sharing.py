"""A shared tensor is the same memory in both processes, for as long as either holds it."""

from collections.abc import Iterator

from gpu_check.framework import Finding, Gpu, check, expect, figure
from lowtide._demo.contenders import LOWTIDE


@check(timeout=60, order=54)
def shared_tensor(gpu: Gpu) -> Iterator[Finding]:
    found = yield from gpu.probe("sharing:share", under=LOWTIDE)
    yield from (figure(name, value) for name, value in found.items())
    if "live_bytes_at_end" not in found:
        return  # the probe's failure is already a finding
    yield expect("the parent's chunks move", found["moves"] > 0, "none moved, so nothing is proved")
    for name, claim in (
        ("child_read", "the child reads what the parent wrote"),
        ("parent_read", "the parent reads what the child wrote"),
        ("child_read_after_free", "the tensor outlives the parent's reference"),
    ):
        yield expect(claim, found[name], "the values differ")
    status, live = found["child_status"], found["live_bytes_at_end"]
    yield expect("the child ends cleanly", status == 0, f"its status is {status}")
    yield expect("the memory comes back", live == 0, f"{live} bytes are still live")
