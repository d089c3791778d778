"""Writes one process's file of a record. docs/reference/record.md has the format."""

import collections
import contextlib
import json
import os
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from lowtide._base import VERSION
from lowtide._base.text import printable
from lowtide._record import identity
from lowtide._types.record import Crash, End, Finding, Header, Line, Withdrawn

_MOST_FINDING_LINES = 2000
_MOST_WAITING = 5000
_LONGEST_TEXT = 32_000


def announce(finding: Finding) -> None:
    say(f"{finding.kind}: {finding.text}" + (f"\n{finding.stack}" if finding.stack else ""))


def say(text: str, indent: str = "  ") -> None:
    """In one write, so that ranks do not interleave."""
    with contextlib.suppress(OSError):
        os.write(2, ("lowtide: " + f"\n{indent}".join(map(printable, text.split("\n"))) + "\n").encode())


def say_stopped(error: Exception, what: str = "watching") -> None:
    say(f"{what} has stopped ({type(error).__name__}: {error}). The job goes on.")


class Schedule:
    """Its interval is a share of the time so far, so a record grows with the run's logarithm."""

    def __init__(self, shortest: float, share: float) -> None:
        self._shortest, self._share = shortest, share
        self._start = self._next = time.monotonic()

    def is_due(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + max(self._shortest, self._share * (now - self._start))
        return True


class Writer:
    """While it cannot write, as on a full disk, lines wait in memory. It says so once."""

    def __init__(self, attempt: Path, header: Header) -> None:
        self.attempt = attempt
        self.host_prefix = re.sub(r"[^\w-]", "_", identity.host())[:64]
        self._path = (
            attempt / f"{self.host_prefix}-{header.writer}-{os.getpid()}-{uuid.uuid4().hex[:6]}.jsonl"
        )
        self._descriptor: int | None = os.open(
            self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666
        )
        self._waiting: collections.deque[bytes] = collections.deque()
        self._has_failed = False
        self._written: dict[str, Finding] = {}
        self._finding_lines = 0
        number = int(attempt.name.rpartition("-")[2])
        self.append(replace(header, attempt=number, host=identity.host(), pid=os.getpid(), lowtide=VERSION))

    def append(self, *entries: Line | bytes) -> None:
        self._waiting += map(encode, entries)
        while len(self._waiting) > _MOST_WAITING:
            del self._waiting[1]  # The first may be the header, or the rest of a line.
        try:
            while self._waiting and self._descriptor is not None:
                written = os.write(self._descriptor, self._waiting[0])
                self._waiting[0] = self._waiting[0][written:]
                if not self._waiting[0]:
                    self._waiting.popleft()
        except OSError as error:
            self._note_failure(error)

    def update(self, newest: list[Line | bytes], findings: Mapping[str, Finding], *, is_last: bool) -> None:
        """Appends what has changed much, and keeps everything up to date in the file beside."""
        self.append()
        for key in self._written.keys() - findings.keys():
            del self._written[key]
            self.append(Withdrawn(key))
        for key, finding in findings.items():
            before = self._written.get(key)
            has_doubled = before is None or (finding.bytes or 0) > 2 * (before.bytes or 0)
            if finding != before and (is_last or (has_doubled and self._finding_lines < _MOST_FINDING_LINES)):
                self._written[key] = finding
                self._finding_lines += 1
                self.append(finding)
        if self._descriptor is not None:
            self._replace_latest([*newest, *findings.values()])

    def _replace_latest(self, entries: Iterable[Line | bytes]) -> None:
        """A reader sees the old lines or the new, never a mixture."""
        try:
            (draft := self._path.with_suffix(".draft")).write_bytes(b"".join(map(encode, entries)))
            draft.replace(self._path.with_suffix(".latest"))
        except OSError as error:
            self._note_failure(error)

    def close(self, status: int | None = None, exception: Crash | None = None) -> None:
        self.append(End(status, exception))
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _note_failure(self, error: OSError) -> None:
        if not self._has_failed:
            say(f"recording in {self.attempt} waits until it can write ({error.strerror}). The job goes on.")
        self._has_failed = True


def encode(entry: Line | bytes) -> bytes:
    if isinstance(entry, bytes):
        return entry
    if isinstance(entry, Finding):
        entry = replace(
            entry, text=entry.text[:_LONGEST_TEXT], stack=entry.stack and entry.stack[:_LONGEST_TEXT]
        )
    fields = {"type": type(entry).__name__.lower(), **vars(entry)}
    return json.dumps(fields, separators=(",", ":"), default=vars).encode() + b"\n"
