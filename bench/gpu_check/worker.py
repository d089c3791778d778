"""The inside of a check's or a probe's process: calls a generator function, and writes down each item."""

import importlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from lowtide._torch import clean_exit

PYTHON = (sys.executable, "-X", "faulthandler")


def command(call: Sequence[str]) -> list[str]:
    """Starts a new Python that passes `call` to `run`."""
    return [*PYTHON, "-m", __name__, *call]


def run(target: str, arguments: str, destination: str) -> None:
    clean_exit.start()  # PyTorch's own allocators are probed too.
    module, function = target.split(":")
    items: Iterator[object] = getattr(importlib.import_module(module), function)(*json.loads(arguments))
    with Path(destination).open("a") as file:
        for item in items:
            print(json.dumps(item, allow_nan=False), file=file, flush=True)


if __name__ == "__main__":
    run(*sys.argv[1:])
