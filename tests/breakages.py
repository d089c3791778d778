"""Breaks the core on purpose, one way at a time and in a copy, and shows which tests notice.

make breakages [ARGS="PART OF A NAME"]
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Each is a file under allocator/, a piece of it, and what to put there instead.
BREAKAGES = {
    "unmap without waiting": (
        "device/expandable_arena.cpp",
        "find_idle_runs(*this, search)",
        "find_idle_runs(*this, {search.chunk_size, Epoch::kEndOfTime, search.thorough})",
    ),
    "lend a hole before its fence": ("placement/layout.cpp", "if (hole->freed_in > safe) continue;", ""),
    "lend a graph's block": ("device/miss.cpp", " || !lender->lends_when_out_of_memory", ""),
    "release a pool that is in use": ("device/device_release.cpp", "pool.uses == 0 && (only", "(only"),
    "skip a rollback": ("backing/chunk_map.cpp", "if (half_mapped_.size != 0) unmap(half_mapped_);", ""),
    "keep chunks that were not mapped": (
        "device/expandable_arena.cpp",
        "~EmptyHanded() { chunks_.release_in_hand(); }",
        "",
    ),
    "ignore record_stream": ("device/device.cpp", "block->used_by_other_streams = true;", ""),
    "merge into the older epoch": (
        "placement/layout.h",
        "std::max(block->freed_in, absorbed->freed_in)",
        "std::min(block->freed_in, absorbed->freed_in)",
    ),
    "trust a fence that has not passed": (
        "streams/fences.cpp",
        " && driver::has_finished(in_flight_.front().event)",
        "",
    ),
    "fence during a capture": (
        "device/miss.h",
        "stream_is_capturing_ || device_.pools_.is_capturing()",
        "stream_is_capturing_",
    ),
    "wait with no deadline": (
        "device/miss.cpp",
        "if (waited > deadline) return fences.give_up_on(*fence);",
        "",
    ),
    "accept a second free": (
        "device/device.cpp",
        " || block->state != BlockState::kLive) return false;\n  retire",
        ") return false;\n  retire",
    ),
    "pass the limit": (
        "device/miss.cpp",
        "std::min(card.free, minus_or_zero(device_.limit_locked(), device_.reserved_bytes()))",
        "card.free",
    ),
    "move a chunk that a live block touches": (
        "device/expandable_arena.cpp",
        "whole = chunks_.within(part)",
        "whole = part.size == 0 ? part : chunks_.around(part)",
    ),
    "release part of a long chunk": (
        "device/expandable_arena.cpp",
        "chunks_.around({whole.end() - taken, taken})",
        "outer({whole.end() - taken, taken}, shape_.chunk_size)",
    ),
    "lose an event": ("streams/deferred_frees.cpp", "device.events.give_back(marker.event);", ""),
    "leave a destroyed stream its slivers": ("placement/layout.cpp", "other.blocks_out == 0", "false"),
    "leave the context pushed": ("driver/gpu.cpp", "});\n  insist(pop_context);\n}", "});\n}"),
    "free without the lock": (
        "device/device.cpp",
        "free(Address address) noexcept {\n  const Lock lock(mutex_);",
        "free(Address address) noexcept {",
    ),
}


def failing_tests(copy):
    jobs = str(os.cpu_count())
    subprocess.run(
        ["cmake", "--build", "--preset", "dev", "-j", jobs], cwd=copy, check=True, capture_output=True
    )
    tests = ["ctest", "--preset", "dev", "-j", jobs, "--timeout", "180", "--stop-on-failure"]
    result = subprocess.run(tests, cwd=copy, capture_output=True, text=True, errors="replace")
    return re.findall(r"^\s+\d+ - (\S+ \(.*\))", result.stdout, re.MULTILINE)


def main(python, wanted=""):
    copy = ROOT / "build/breakages"
    shutil.copytree(
        ROOT, copy, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "build", "__pycache__")
    )
    for path, *_ in BREAKAGES.values():  # The copy has its old times, and objects may be from a broken run.
        (copy / "allocator" / path).touch()
    subprocess.run(["cmake", "--preset", "dev", f"-DPython_EXECUTABLE={python}"], cwd=copy, check=True)
    if failing := failing_tests(copy):
        sys.exit(f"Tests fail with nothing broken: {', '.join(failing)}")
    missed = []
    for name, (path, sound, broken) in BREAKAGES.items():
        if wanted not in name:
            continue
        file = copy / "allocator" / path
        text = file.read_text()
        try:
            file.write_text(text.replace(sound, broken))
            failing = failing_tests(copy)
        finally:
            file.write_text(text)
        print(f"{name}: {', '.join(failing) or 'NOT CAUGHT'}", flush=True)
        missed += [name] * (not failing)
    sys.exit(f"No test noticed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main(sys.executable, " ".join(sys.argv[1:]))
