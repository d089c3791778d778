"""The thread that samples a rank twice a second, and writes its status, its record and its own findings."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from lowtide._analysis.explanation import Explanation
from lowtide._base import frames, unpatched
from lowtide._collecting import failures, outside, sites
from lowtide._native import core, simulator
from lowtide._record import identity, status, writer
from lowtide._record.writer import Schedule, Writer
from lowtide._recorder import Launch, ending, entries, findings, host_memory, wrong_device
from lowtide._recorder.link import Link
from lowtide._torch import checks, internals, patches
from lowtide._types.messages import Goodbye, Status
from lowtide._types.record import Crash, Finding, Header, Line, Sample
from lowtide._types.snapshot import Failure, Snapshot

_INTERVAL = 0.5
_SECONDS_TO_LEARN_THE_RANK = 10
_MOST_SECONDS_ALONE = 0.2

_Waits = Iterator[tuple[list[int], float]]  # for `core.start_thread`


def start_with_cuda(record: Path | None, launch: Launch | None) -> None:
    own_launch = uuid.uuid4().hex  # Forked children share it.
    internals.when_cuda_starts(_guarded()(lambda: _Recorder(record, launch, own_launch).start()))


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        writer.say_stopped(error, "watching this process")


def _encoded(make: Callable[..., Iterable[Line]], *arguments: object) -> list[bytes]:
    """Python times its collections by a count of all threads' objects. Those made alone do not count."""
    return core.alone(_MOST_SECONDS_ALONE, lambda: [*map(writer.encode, make(*arguments))])


class _Recorder:
    def __init__(self, record: Path | None, launch: Launch | None, own_launch: str) -> None:
        self._record = launch.lasting(record) if launch and record else record
        self._launch_id = launch.id if launch else own_launch
        # Under another allocator it sees no progress, which the watcher would take for a stall.
        self._link = Link(launch) if launch and checks.is_installed() else None
        self._pid = os.getpid()
        self._started = time.monotonic()
        self._cuda_started_at = frames.calling_site()
        self._place = identity.place()
        self._writer: Writer | None = None
        self._samples, self._owners = Schedule(1, 1 / 400), Schedule(5, 1 / 12)
        self._devices, self._errors = Schedule(1, 1 / 50), Schedule(10, 1 / 2)
        self._computes_on: set[int] = set()
        self._findings: dict[str, Finding] = {}
        self._strays: dict[str, Finding] = {}
        self._announced: set[str] = set()
        self._own = findings.OwnFindings(self._ticks)
        self._ending: Crash | None = None
        self._allocations = 0
        self._has_failed_to_open = False
        self._replays = 0
        self._is_ending = False
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._has_ended = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def start(self) -> None:
        failures.listeners.append(self._on_out_of_memory)
        if torch.cuda.device_count() > 1:
            sites.sample_growth_except_on(())
        if self._link:
            internals.never_compile([patches.count_graph_replays(self._count_replay)])
        atexit.register(self._finish)
        # A child of multiprocessing leaves by os._exit, and runs only these.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=-100)
        core.start_thread(self._run())

    def _count_replay(self) -> None:
        self._replays += 1

    def _ticks(self) -> int:
        """Without tagging, allocations stand in for calls and steps."""
        if core.is_tagging():
            return sum(core.read_clock().moment) + self._replays
        return sum(device.allocations for device in core.used_devices()) // 16 + self._replays

    def _finish(self) -> None:
        if os.getpid() == self._pid and not self._is_ending:
            with contextlib.suppress(Exception):
                self._ending = ending.exception()
            self._is_ending = True
            with contextlib.suppress(OSError):
                os.eventfd_write(self._wake, 1)
            unpatched.readable([self._has_ended], 5)  # It may be behind a device that will never answer.

    def _run(self) -> _Waits:
        with _guarded():
            while not self._is_ending:
                self._update(is_last=False)
                yield from self._answer_until(time.monotonic() + _INTERVAL)
            self._update(is_last=True)
        if self._link:  # Also after a fault, or the silence would pass for a stall.
            crash = self._ending and replace(self._ending, traceback=None)
            self._link.send(Goodbye("end", crash, self._place.world_size if self._place else 1))
        if self._writer:
            self._writer.close(exception=self._ending)
        with contextlib.suppress(OSError):
            os.eventfd_write(self._has_ended, 1)

    def _answer_until(self, deadline: float) -> _Waits:
        while (left := deadline - time.monotonic()) > 0:
            yield [self._wake, *(self._link.descriptors() if self._link else ())], left
            if unpatched.readable([self._wake], 0):
                os.eventfd_read(self._wake)
                return
            if self._link:
                self._link.answer()

    def _update(self, is_last: bool) -> None:
        self._place = identity.place() or self._place
        now = self._status()
        if self._devices.is_due() or is_last:
            self._check_devices(now)
        if not core.is_tagging() and now.allocations != self._allocations:  # Or else reviews do this.
            outside.sample(now.step)
        self._allocations = now.allocations
        self._findings = {**self._strays, **self._own.collect(now, self._ending)}
        waited_enough = time.monotonic() - self._started > _SECONDS_TO_LEARN_THE_RANK
        if self._record and (self._place or now.ticks or self._findings or waited_enough or is_last):
            self._open_record(self._record)
        attempt = str(self._writer.attempt) if self._writer else None
        now = replace(now, computes_on=self._cards(), attempt=attempt)
        if self._link:
            self._link.send(now)
        if self._writer:
            self._write(self._writer, now, is_last)

    def _status(self) -> Status:
        clock, used = core.read_clock(), core.used_devices()
        return Status(
            step=clock.step,
            ticks=self._ticks(),
            allocations=sum(device.allocations for device in used),
            # A hook in a backward pass may put a gradient anywhere.
            computing=tuple(each.device for each in used if each.has_run_forward)
            or tuple(each.device for each in used if each.has_run_backward),
            devices=tuple(map(entries.device, used)),
            failures=self._own.failures,
            cuda_started_at=self._cuda_started_at,
            pid=self._pid,
            recorder=threading.get_native_id(),
            is_daemon=multiprocessing.current_process().daemon,
            host=identity.host(),
            rank=self._place.rank if self._place else 0,
            memory=host_memory.read(),
            spill_reserved=sum(device.spill_reserved for device in used),
        )

    def _cards(self) -> tuple[str, ...]:
        return tuple(map(wrong_device.card, self._computes_on))

    def _open_record(self, record: Path) -> None:
        """After a failure, such as a full disk, it is tried again at each update."""
        where = self._place or identity.Place(0, 1)
        job = identity.job_name(where, self._launch_id)
        header = Header(
            role="worker" if findings.is_a_loaders_worker() else "main",
            rank=where.rank,
            world_size=where.world_size,
            command=tuple(map(str, sys.argv)),
            launch=self._launch_id,
            job=job,
            simulated=simulator.active(),
            torch=str(torch.__version__),
        )
        try:
            attempt = identity.claim_attempt(record, job, where.rank, self._launch_id)
            self._writer, self._record = Writer(attempt, header), None
        except OSError as error:
            if not self._has_failed_to_open:
                writer.say(f"cannot record in {record} for now ({error.strerror}). The job goes on.")
            self._has_failed_to_open = True

    def _write(self, record: Writer, now: Status, is_last: bool) -> None:
        sample = Sample(now.step, now.devices, now.memory, now.failures)
        if self._samples.is_due() or is_last:
            record.append(sample)
        ordinals, open_steps = [each.device for each in now.devices] if core.is_tagging() else [], []
        for *closed, last in (_encoded(entries.steps, each) for each in ordinals):
            record.append(*closed, *[last] * is_last)
            open_steps.append(last)
        # At exit the program's variables may be gone, but the peak is final.
        if ordinals and ((now.ticks and self._owners.is_due()) or is_last):
            record.append(*_encoded(lambda: [entries.owners()]), *_encoded(entries.forecasts))
        error = self._own.unwritten_error
        if error and "out_of_memory" in self._findings and (is_last or self._errors.is_due()):
            self._own.unwritten_error = None
            record.append(error)
        record.update([now, sample, *open_steps], self._findings, is_last=is_last)

    def _check_devices(self, now: Status) -> None:
        if not self._place or self._place.world_size == 1 or not core.is_tagging():
            if now.ticks:
                sites.sample_growth_except_on(range(64))
            return
        self._computes_on.update(now.computing)
        sites.sample_growth_except_on(self._computes_on)
        me, contexts = replace(now, computes_on=self._cards()), core.contexts()
        # Sharing a GPU looks like a mistake until the ranks on the other GPUs have started.
        for device in self._computes_on:
            self._strays.pop(f"wrong_device {device}", None)
        if not wrong_device.may_have_strayed(me, contexts):
            return
        peers = self._link.peers if self._link else ()
        if len(peers) < 2 and self._writer:  # Each rank has its own launcher, or none.
            files = self._writer.attempt.glob(f"{self._writer.host_prefix}-rank-*.latest")
            peers = tuple(status.read_peers(files))
        for finding in wrong_device.find(me, contexts, peers):
            known = self._strays.get(finding.id)
            if finding.id not in self._announced:
                self._announced.add(finding.id)
                writer.announce(finding)
            if known is None or (finding.bytes or 0) > (known.bytes or 0):
                self._strays[finding.id] = finding

    def _on_out_of_memory(self, failure: Failure, snapshot: Snapshot | None, why: Explanation) -> None:
        if self._own.on_failure(failure, snapshot, why):  # It may be killed before the next update.
            os.eventfd_write(self._wake, 1)
