"""A server that imports PyTorch once and forks a process for each probe, since importing takes seconds."""

import contextlib
import ctypes
import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Client, Connection
from pathlib import Path

from gpu_check import worker

_PRELOADED = ("torch", "torch._dynamo")  # Every optimizer imports the second.


@contextlib.contextmanager
def server(environment: Mapping[str, str]) -> Iterator[str]:
    """Yields the server's address at once. A request waits until the imports are done."""
    with tempfile.TemporaryDirectory(prefix="lowtide-gpu-check-") as folder:
        address = str(Path(folder, "forks"))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen()
            process = subprocess.Popen(
                [*worker.PYTHON, "-m", __name__, str(listener.fileno())],
                env=environment,
                stdin=subprocess.PIPE,  # The server ends when this closes, even if we are killed.
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        with process:
            try:
                yield address
            finally:
                process.kill()


class Fork:
    """Stands for a `subprocess.Popen` of a worker. The worker and its group die with this object's owner."""

    def __init__(self, address: str, call: Sequence[str], output: Path) -> None:
        self._connection = Client(address)
        self._connection.send((call, output))

    def wait(self, timeout: float | None) -> int:
        if not self._connection.poll(timeout):
            raise subprocess.TimeoutExpired("a forked probe", timeout or 0)
        return int(self._connection.recv())

    def close(self) -> None:
        self._connection.close()


def _serve(listener: socket.socket) -> tuple[list[str], Path]:
    """Returns only in a worker, with its request. So the worker exits as any Python program does."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with listener:
        while True:
            if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
                os._exit(0)
            connection = Connection(listener.accept()[0].detach())
            if os.fork() == 0:
                break
            connection.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with connection:
        call, output = connection.recv()
        if pid := os.fork():
            _supervise(pid, connection)
    os.setpgid(0, 0)
    return call, output


def _supervise(pid: int, connection: Connection) -> None:
    """Reports the worker's status. Kills its group and exits once the requester has hung up."""

    def report() -> None:
        with contextlib.suppress(OSError):
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    try:
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # The worker does so too. Either may come first.
        threading.Thread(target=report, daemon=True).start()
        connection.poll(None)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os._exit(0)


def _driver_has_started() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except OSError:
        return False


def _main(descriptor: int) -> None:
    for name in _PRELOADED:
        importlib.import_module(name)
    is_unsafe = _driver_has_started()
    call, output = _serve(socket.socket(fileno=descriptor))
    with open(os.devnull) as nothing, output.open("ab") as file:
        for source, target in ((nothing, 0), (file, 1), (file, 2)):
            os.dup2(source.fileno(), target)
    if is_unsafe:  # Some import started CUDA, which a forked process cannot use.
        os.execv(sys.executable, worker.command(call))
    worker.run(*call)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
