"""Runs a generator function in a process of its own, and keeps what it yielded however that process ends."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_check import forks, worker

_OUTPUT_TAIL = 4000
REAP_SECONDS = 5  # a process stuck inside the driver may outlive SIGKILL


@dataclass(frozen=True)
class Outcome:
    items: list[Any]
    error: str | None
    output: str


class Child:
    """Calls `target`, a "module:function" that takes and yields JSON values.

    `origin` is the environment of a new Python, or the address of a fork server. The leader of a group takes
    its descendants with it when it is killed.
    """

    def __init__(
        self,
        target: str,
        arguments: Sequence[object],
        origin: Mapping[str, str] | str,
        *,
        leads_group: bool = False,
    ) -> None:
        self._leads_group = leads_group
        self._folder = tempfile.TemporaryDirectory(prefix="lowtide-gpu-check-")
        # Files, not pipes: reading a pipe would hang on any descendant that still held it open.
        self._items = Path(self._folder.name, "items")
        self._output = Path(self._folder.name, "output")
        self._items.touch()
        call = [target, json.dumps(arguments), str(self._items)]
        self._process: forks.Fork | subprocess.Popen[bytes]
        with self._output.open("wb") as output:
            if isinstance(origin, str):
                self._process = forks.Fork(origin, call, self._output)
            else:
                self._process = subprocess.Popen(
                    worker.command(call),
                    env=origin,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=leads_group,
                )

    def finish(self, timeout: float | None = None) -> Outcome:
        with self._folder:
            try:
                status = self._process.wait(timeout)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                self._kill()
            output = self._output.read_text(errors="replace")[-_OUTPUT_TAIL:]
            *whole_lines, _ = self._items.read_text().split("\n")
        error = f"timed out after {timeout:.0f} s" if status is None else _describe_exit(status, output)
        return Outcome([json.loads(line) for line in whole_lines], error, output)

    def _kill(self) -> None:
        if isinstance(self._process, forks.Fork):
            self._process.close()
            return
        if self._leads_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(REAP_SECONDS)


def _describe_exit(status: int, output: str) -> str | None:
    if status < 0:
        return f"killed by signal {-status} ({signal.strsignal(-status)})"
    if status > 0:
        return (output.strip().splitlines() or [f"exit status {status}"])[-1]
    return None
