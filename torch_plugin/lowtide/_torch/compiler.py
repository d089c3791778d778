"""Finds a C++20 compiler and builds the adapter with it."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from lowtide import _native
from lowtide._base.errors import LowtideError
from lowtide._base.text import printable
from lowtide._torch import headers, sources
from lowtide._torch.checks import SUPPORTED_TORCH, TorchBuild

FLAGS = (
    "-std=c++20",
    "-DNDEBUG",
    "-O2",
    "-fPIC",
    "-fno-plt",
    "-fvisibility=hidden",
    "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
)
_TORCH_LIBRARIES = ("libc10.so", "libc10_cuda.so", "libtorch_cpu.so", "libtorch_cuda.so")
_CXX20_PROBE = "#include <span>\ntemplate <class T> concept Any = true;\nstd::span<int> probe;\n"
_FIX = (
    "Install g++ 11 or newer (`apt install g++`) or name a compiler in CXX. Or run `lowtide doctor` where "
    "there is one, and point LOWTIDE_CACHE at the cache that it fills."
)


def find() -> list[str]:
    """The command in CXX, or else the first compiler on PATH that knows C++20."""
    need = "Lowtide needs a C++20 compiler to build its PyTorch adapter"
    if chosen := os.environ.get("CXX", "").strip():
        try:
            command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError:
            command = [chosen]
        if not shutil.which(command[0]):
            raise LowtideError(f"{need}, and CXX names '{printable(chosen)}', which was not found. {_FIX}")
        commands = [command]
    else:
        commands = [[path] for name in ("c++", "g++", "clang++") if (path := shutil.which(name))]
        if not commands:
            raise LowtideError(f"{need}, and found none on PATH. {_FIX}")
    for command in commands:
        if _run([*command, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"], _CXX20_PROBE).returncode == 0:
            return command
    raise LowtideError(f"{need}, and {printable(shlex.join(commands[0]))} cannot compile C++20. {_FIX}")


def compile_flags(torch: TorchBuild) -> list[str]:
    flags = [*FLAGS, *(f"-I{folder}" for folder in sources.include_folders())]
    torch_folders = (torch.folder / "include", torch.folder / "include/torch/csrc/api/include")
    for folder in (*torch_folders, *headers.cuda_include_folders(torch)):
        flags += ["-isystem", str(folder)]
    return flags


def library_names(torch: TorchBuild) -> list[str]:
    return [*_TORCH_LIBRARIES, f"libcudart.so.{torch.cuda_major}"]


def installed_libraries(torch: TorchBuild) -> list[Path]:
    return [*(torch.folder / "lib" / name for name in _TORCH_LIBRARIES), *_loaded_cuda_runtime(torch)]


def adapter_command(torch: TorchBuild, libraries: list[Path]) -> list[str]:
    """Compiles standard input. It records no run path, so the result outlives a move of the environment:
    each library that it needs is in the process before it is loaded."""
    linked = ["-Wl,--no-as-needed", *map(str, (_native.library_path(), *libraries))]
    return [*find(), *compile_flags(torch), "-shared", "-x", "c++", "-", "-x", "none", *linked]


def build(command: list[str], torch: TorchBuild, output: Path, log: Path) -> None:
    command = [*command, "-o", str(output)]
    result = _run(command, sources.unity_source())
    if result.returncode == 0:
        return
    log.write_text(f"{shlex.join(command)}\n{result.stdout}", encoding="utf-8", errors="backslashreplace")
    lines = result.stdout.splitlines() or [f"the compiler ended with status {result.returncode}"]
    errors = [line for line in lines if "error" in line] or lines
    excerpt = "".join(f"  {printable(line)}\n" for line in errors[:5])
    fix = (
        "Try another compiler by naming it in CXX."
        if torch.is_tested
        else f"This Lowtide is known to work with {SUPPORTED_TORCH}: use one of those, or upgrade Lowtide."
    )
    raise LowtideError(
        f"Lowtide's adapter did not compile against PyTorch {torch.version}:\n{excerpt}"
        f"{fix} The compiler's whole output is in {printable(log)}"
    )


def _loaded_cuda_runtime(torch: TorchBuild) -> list[Path]:
    """PyTorch's own copy: a second runtime would keep a separate last error."""
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        path = Path(line.split(maxsplit=5)[-1])
        if path.name.startswith(f"libcudart.so.{torch.cuda_major}"):
            return [path]
    return []


def _run(command: list[str], source: str) -> subprocess.CompletedProcess[str]:
    # What is preloaded into the job (a sanitizer, the simulated GPU) is not meant for the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        return subprocess.run(
            command,
            input=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=environment,
        )
    except OSError as error:
        raise LowtideError(f"Lowtide cannot run the compiler ({printable(error)}). {_FIX}") from None
