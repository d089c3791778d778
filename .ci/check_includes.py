"""Checks that includes run one way through the layers of docs/architecture.md. `make lint` calls this."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

_CORE = {"driver", "backing", "streams", "placement", "policy", "accounting"}
# What each layer may include, besides itself, base/ and the public header.
MAY_INCLUDE: dict[str, set[str]] = {
    "base": set(),
    "driver": {"CUDA"},
    "backing": {"driver"},
    "streams": {"driver"},
    "placement": set(),
    "policy": set(),
    "accounting": {"placement"},
    "device": _CORE,
    "sharing": {"driver", "device"},
    "bridge": {*_CORE, "device"},
    "adapter": {"driver", "accounting", "device", "sharing", "bridge", "CUDA", "LibTorch"},
}
_OUTSIDE = {
    "CUDA": re.compile(r"cuda\w*\.h|driver/library\.h"),
    "LibTorch": re.compile(r"(c10|ATen|torch)/.*"),
}
_INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])(.+?)[>"]', re.MULTILINE)


def reached(header: str, is_quoted: bool, own_layer: str) -> str | None:
    """None for the standard library and the system's headers."""
    if outside := [name for name, pattern in _OUTSIDE.items() if pattern.fullmatch(header)]:
        return outside[0]
    if header == "lowtide/lowtide.h":
        return "base"
    folder = header.partition("/")[0] if "/" in header else own_layer
    is_ours = is_quoted or ("/" in header and folder in (*MAY_INCLUDE, "simulator"))
    return folder if is_ours else None


def faults(root: Path) -> Iterator[str]:
    for folder in ("include", "allocator", "simulator", "torch_plugin/adapter"):
        for file in sorted(
            path for path in (root / folder).rglob("*") if path.suffix in (".c", ".cpp", ".h")
        ):
            layer = file.parent.name
            # The simulator and the public header stand alone.
            alone = {"simulator": {"simulator", "CUDA"}, "lowtide": set()}
            if layer not in MAY_INCLUDE and layer not in alone:
                yield f"{file.relative_to(root)} is in no known layer"
                continue
            allowed = alone[layer] if layer in alone else {layer, "base", *MAY_INCLUDE[layer]}
            for opening, header in _INCLUDE.findall(file.read_text()):
                if (other := reached(header, opening == '"', layer)) and other not in allowed:
                    yield f"{file.relative_to(root)} includes {header}, but {layer} may not include {other}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(ROOT)) or 0)
