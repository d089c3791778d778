"""Breaks the core on purpose, one way at a time and in a copy, and shows which tests notice.

make breakages [ARGS="PART OF A NAME"]
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "build/breakages"
JOBS = os.environ.get("JOBS") or str(os.cpu_count())
PROGRAMS = ("lowtide_core_tests", "lowtide_hit_tests", "lowtide_soak_tests")
QUICK_SECONDS = 0.3

# Each is a file under allocator/, a piece of it, and what to put there instead.
BREAKAGES = {
    "unmap without waiting": (
        "placement/search.cpp",
        "visit(block, piece, freed_in);",
        "visit(block, piece, user != nullptr ? freed_in : Epoch::kNeverUsed);",
    ),
    "lend a hole before its fence": ("placement/search.cpp", " && hole->freed_in <= search.safe", ""),
    "take a site before its fence": ("placement/search.cpp", "block->lane == user", "user != nullptr"),
    "keep a part's older free time": (
        "placement/layout.cpp",
        "free_times_->assign(hole.span(), hole.freed_in);",
        "(void)hole;",
    ),
    "take a planned place before its fence": (
        "placement/search.cpp",
        "site.freed_in = newest_in(near, site.place.span, &lane);",
        "(void)lane;",
    ),
    "take a planned place from another stream's hole": (
        "heaps/memory.cpp",
        "Block* hole = Layout::hole_over(lane, *place);",
        "Block* hole = nullptr;\n"
        "for (auto& each : lane.layout.lanes()) hole = hole ? hole : Layout::hole_over(each.second, *place);",
    ),
    "pack two live blocks together": ("planning/packing.cpp", " || is_in_the_way(index, other)", ""),
    "take an early fence in a capture": (
        "heaps/memory.cpp",
        " || driver::is_capturing(stream)) return;",
        ") return (void)stream;",
    ),
    "fence beside captures that cannot be seen": (
        "heaps/memory.cpp",
        "if (!may_fence_early()) return pace.stop();",
        "",
    ),
    "wait again for a fence that is overdue": (
        "streams/fences.cpp",
        "overdue_ = in_flight_.front().epoch;",
        "{}",
    ),
    "map a pool beside a library that takes handles": (
        "heaps/memory.h",
        " && surroundings.may_map_pools()",
        "",
    ),
    "release what a graph's pool has outgrown": ("heaps/release.cpp", "!pool.captured_on.empty() || ", ""),
    "pass the limit beside a segment under way": ("heaps/memory.h", " + being_created", ""),
    "pin while a capture begins": (
        "arenas/fixed_arena.cpp",
        "shared().captures.block_in(mutex,",
        "unlocked(mutex,",
    ),
    "lend a graph's block": ("heaps/miss.cpp", " || !lender->lends_when_out_of_memory", ""),
    "lend what a stream that captured has freed": ("heaps/memory.h", ", .anchored = &pools.anchored()", ""),
    "lend it before the last replay ends": (
        "heaps/memory.cpp",
        "arena->mark_freed(hole, fences.now());",
        "{}",
    ),
    "release a pool that is in use": ("heaps/release.cpp", "pool.uses == 0 && (only", "(only"),
    "skip a rollback": ("backing/chunk_map.cpp", "if (half_mapped_.size != 0) unmap(half_mapped_);", ""),
    "keep chunks that were not mapped": (
        "heaps/miss.cpp",
        "const Finally afterwards([&] { memory_.supply.release(); });",
        "",
    ),
    "map no margin": ("heaps/memory.cpp", "tuning.margin}", "0}"),
    "ignore record_stream": ("device/device.cpp", "block->used_by_other_streams = true;", ""),
    "merge into the older epoch": (
        "placement/layout.h",
        "std::max(block->freed_in, absorbed->freed_in)",
        "std::min(block->freed_in, absorbed->freed_in)",
    ),
    "trust a fence that has not passed": ("streams/fences.cpp", "driver::has_finished(found->event)", "true"),
    "trust a wait that failed": ("streams/fences.cpp", "found->thread.get();", ""),
    "reuse a captured block before the join": (
        "streams/captured_uses.cpp",
        "past.nodes.contains(node)",
        "node != nullptr",
    ),
    "forget a use from before the capture": ("streams/deferred_frees.cpp", " && use.may_be_captured", ""),
    "fence during a capture": (
        "streams/fences.cpp",
        "captures_.any_open() || is_overdue()",
        "is_overdue()",
    ),
    "begin a capture beside a blocking call": ("streams/captures.h", "(blocking_calls_ > 0)", "(false)"),
    "wait with no deadline": ("streams/fences.cpp", "waited > patience * deadline_.at(now())", "false"),
    "block with the lock held": ("streams/captures.h", "unlocked(mutex, call);", "(void)mutex, call();"),
    "trust the free figure": (
        "backing/supply.cpp",
        "top_up(in_one_piece, in_one_piece)",
        "in_one_piece == 0",
    ),
    "accept a second free": ("device/device.cpp", "return block != nullptr;", "return true;"),
    "pass the limit": ("heaps/miss.cpp", "growth > memory_.room_within_limit()", "false"),
    "move a chunk that a live block touches": (
        "placement/search.cpp",
        "round_down(span.end(), grain.chunk)",
        "round_up(span.end(), grain.chunk)",
    ),
    "strand idle chunks before out of memory": (
        "heaps/heap.h",
        "search.effort = std::max(search.effort, Effort::kEveryHole);",
        "",
    ),
    "lose an event": ("streams/deferred_frees.cpp", "device.events.give_back(marker.event);", ""),
    "never adopt another stream's holes": ("placement/search.cpp", "seen < kCandidates;", "seen < 0;"),
    "leave the context pushed": ("driver/gpu.cpp", "});\n  try_twice(pop_context);\n}", "});\n}"),
    "free without the lock": (
        "device/device.cpp",
        "free(Address address) noexcept {\n  const Lock lock(mutex_);",
        "free(Address address) noexcept {",
    ),
    "paging: swap without waiting for the copy": (
        "paging/mover.cpp",
        "  join(page);\n  Block* const from",
        "  page.arrival = nullptr;\n  Block* const from",
    ),
    "paging: copy without waiting for the writer": (
        "streams/bus.cpp",
        "order(own, stream);",
        "(void)stream;",
    ),
    "paging: fence one stream while another waits for a copy": (
        "paging/mover.cpp",
        "callbacks_.on_work(page.stream);",
        "",
    ),
    "paging: fence one stream while another thread is about to launch": (
        "paging/pager.cpp",
        "last_streams_[std::this_thread::get_id()] = stream;",
        "last_streams_[{}] = stream;",
    ),
    "paging: keep a copy through a write": (
        "paging/pager_operators.cpp",
        "    return mover_.drop_copy(*page);\n  // `.data`",
        "    return;\n  // `.data`",
    ),
    "paging: let a second stream use a block that a tensor is leaving": (
        "paging/mover.cpp",
        "bus_.leave(from->span(), page.stream);",
        "",
    ),
    "paging: fetch into a block that a second stream still reads": (
        "paging/mover.cpp",
        "if (until == Epoch::kNeverUsed) return true;",
        "if (until <= fences.now()) return true;",
    ),
    "paging: fetch into a block that a graph still reads": (
        "paging/pager.cpp",
        " || may_graph_have(*block))",
        ")",
    ),
    "paging: fetch beside a write": (
        "paging/mover.cpp",
        "if (!may_swap(page, own_holds)) return false;",
        "if (page.block == nullptr) return (void)own_holds, false;",
    ),
    "paging: trust a choice made before the lock was released": (
        "paging/pager.cpp",
        "return may_page() && may_leave(page);",
        "return page.block != nullptr;",
    ),
    "paging: reuse a parked weight's address": (
        "paging/mover.cpp",
        " || !page.keeps_address || ",
        " || true || ",
    ),
}


def build(*targets):
    command = ["cmake", "--build", "--preset", "dev", "-j", JOBS, "--target", *targets]
    subprocess.run(command, cwd=COPY, check=True, capture_output=True)


def run_tests(*options):
    command = [
        "ctest",
        "--test-dir",
        COPY / "build/dev/tests/core",
        "-j",
        JOBS,
        "--stop-on-failure",
        *options,
    ]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout


def run_all_tests():
    build(*PROGRAMS)
    return run_tests("--timeout", "180")


def failures(output):
    return re.findall(r"^\s+\d+ - (\S+ \((?!Skipped).*\))", output, re.MULTILINE)


def quick_tests(output):
    """Their numbers, as ctest's -I takes them."""
    passed = re.findall(r"Test +#(\d+): .* Passed +([\d.]+) sec", output)
    return ",".join(["0,0,0", *(number for number, seconds in passed if float(seconds) < QUICK_SECONDS)])


@contextlib.contextmanager
def broken_in_copy(path, sound, broken):
    file = COPY / "allocator" / path
    text = file.read_text()
    try:
        file.write_text(text.replace(sound, broken))
        yield
    finally:
        file.write_text(text)


def main(python, wanted=""):
    shutil.copytree(
        ROOT, COPY, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "build", "__pycache__")
    )
    for path, *_ in BREAKAGES.values():  # The copy has its old times, and objects may be from a broken run.
        (COPY / "allocator" / path).touch()
    subprocess.run(["cmake", "--preset", "dev", f"-DPython_EXECUTABLE={python}"], cwd=COPY, check=True)
    sound_run = run_all_tests()
    if failing := failures(sound_run):
        sys.exit(f"Tests fail with nothing broken: {', '.join(failing)}")

    def run_quick_tests():
        build("lowtide")  # The tests load it as a shared library, so they need no build.
        return run_tests("--timeout", "30", "-I", quick_tests(sound_run))

    # All have the quick round first, since the full one leaves broken inline code in the tests' programs.
    missed = [name for name in BREAKAGES if wanted in name]
    for run in (run_quick_tests, run_all_tests):
        for name in missed.copy():
            with broken_in_copy(*BREAKAGES[name]):
                failing = failures(run())
            if failing:
                print(f"{name}: {', '.join(failing)}", flush=True)
                missed.remove(name)
    sys.exit(f"No test noticed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main(sys.executable, " ".join(sys.argv[1:]))
