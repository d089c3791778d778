"""The simulated GPU: starts processes on it, and reads its meter from inside one."""

import ctypes
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from lowtide import _native
from lowtide._base.errors import LowtideError


def settings(mib: int | None = None, devices: int | None = None) -> dict[str, str]:
    """The variables that size the simulated machine. It reads them at the first CUDA call."""
    given = {"LOWTIDE_SIM_MIB": mib, "LOWTIDE_SIM_DEVICES": devices}
    return {name: str(value) for name, value in given.items() if value is not None}


def environment(mib: int | None = None, devices: int | None = None) -> dict[str, str]:
    """The whole environment for a child process that is to run on the simulator."""
    variables = {**os.environ, **settings(mib, devices)}
    folder = _loadable(_native.folder() / "simulated_gpu")
    for name, entry in (("LD_PRELOAD", folder / "libcuda.so.1"), ("LD_LIBRARY_PATH", folder)):
        others = [other for other in variables.get(name, "").split(":") if other and other != str(entry)]
        variables[name] = ":".join([str(entry), *others])
    return variables


def active() -> bool:
    """Whether this process runs on the simulator."""
    return hasattr(ctypes.CDLL(None), "lowtide_sim_used")


class Meter:
    """The functions of simulator/control.h."""

    def __init__(self) -> None:
        self._process = ctypes.CDLL(None)

    def used(self, device: int = 0) -> int:
        return self.read("used", device)

    def peak(self, device: int = 0) -> int:
        return self.read("peak", device)

    def has_context(self, device: int = 0) -> bool:
        return bool(self.read("has_context", device))

    def calls(self, function: str) -> int:
        return self.read("calls", function.encode())

    def hazards(self) -> int:
        return self.read("hazards")

    def stalls(self) -> int:
        return self.read("stalls")

    def last_hazard(self) -> str:
        function = self._process["lowtide_sim_last_hazard"]
        function.restype = ctypes.c_char_p
        return str(function().decode())

    def fail(self, function: str, code: int, *, skip: int = 0, times: int = 1) -> None:
        """Lets `skip` calls through, then fails `times` of them (-1: all) with a CUDA error code."""
        self.call("fail", function.encode(), ctypes.c_size_t(skip), ctypes.c_size_t(times), code)

    def block(self, stream: int) -> None:
        """Queues work that does not end until `unblock`. A stream is `torch.cuda.Stream.cuda_stream`."""
        self.call("block", ctypes.c_void_p(stream))

    def unblock(self, stream: int) -> None:
        self.call("unblock", ctypes.c_void_p(stream))

    def start_clock(self, bus_bytes_a_second: float) -> None:
        self.call("start_clock", ctypes.c_double(bus_bytes_a_second))

    def keep_pace(self, speed: float) -> None:
        """Above zero, polling no longer skips ahead, and modelled time passes at `speed` times wall time."""
        self.call("keep_pace", ctypes.c_double(speed))

    def work(self, stream: int, host_seconds: float, card_seconds: float, device: int = 0) -> None:
        """Queues a kernel that takes the host, and then the card, so long in modelled time."""
        self._work(device, stream, host_seconds, card_seconds)

    def seconds(self, device: int = 0) -> float:
        """When all the work queued so far will have ended, in modelled time."""
        return self._read_time("seconds", device)

    def host_seconds(self) -> float:
        return self._read_time("host_seconds")

    def read(self, name: str, *arguments: object) -> int:
        """Calls any `size_t lowtide_sim_<name>(...)`."""
        function = self._process[f"lowtide_sim_{name}"]
        function.restype = ctypes.c_size_t
        return int(function(*arguments))

    def call(self, name: str, *arguments: object) -> None:
        """Calls any `void lowtide_sim_<name>(...)`. Pass pointers and sizes as ctypes values."""
        self._process[f"lowtide_sim_{name}"](*arguments)

    @functools.cached_property
    def _work(self) -> Callable[[int, int, float, float], None]:
        """Looked up once, since a benchmark calls it for every operator."""
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_double, ctypes.c_double)
        return prototype(("lowtide_sim_work", self._process))

    def _read_time(self, name: str, *arguments: object) -> float:
        function = self._process[f"lowtide_sim_{name}"]
        function.restype = ctypes.c_double
        return float(function(*arguments))


def meter() -> Meter:
    if not active():
        raise LowtideError("This process is not running on the simulated GPU, so there is no meter to read.")
    return Meter()


@functools.cache
def _loadable(folder: Path) -> Path:
    """The loader's variables cannot quote their separators, so such a path is reached through a link.

    The link stays behind, since the job and its children may outlive this process.
    """
    if not set(str(folder)) & set(" :;"):
        return folder
    link = Path(tempfile.mkdtemp(prefix="lowtide-"), "simulator")
    link.symlink_to(folder)
    return link
