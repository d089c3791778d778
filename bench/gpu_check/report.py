"""The results file, and its summary on the terminal."""

import json
import platform
import textwrap
from collections import Counter
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import lowtide
from gpu_check.framework import FAILED, PASSED, SKIPPED, Finding
from gpu_check.isolation import Outcome

_FORMAT = 1
_LONGEST_FIGURE = 300


class Report:
    """Rewritten whole after every change, so the file is complete and valid whenever the run ends."""

    def __init__(self, path: Path, names: list[str], *, simulated: bool) -> None:
        self._path = path
        self._checks: dict[str, dict[str, Any]] = {
            name: {"status": SKIPPED, "reason": "not reached"} for name in names
        }
        self._document: dict[str, Any] = {
            "format": _FORMAT,
            "source": "simulator" if simulated else "card",
            "status": FAILED,
            "error": "the run did not finish",
            "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "hardware": {},
            "versions": {
                "lowtide": lowtide.__version__,
                "torch": _version("torch"),
                "python": platform.python_version(),
                "platform": platform.platform(),
            },
            "checks": self._checks,
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    def describe_machine(self, hardware: dict[str, Any]) -> None:
        self._document["hardware"] = hardware
        self._save()

    def add(self, name: str, outcome: Outcome, seconds: float) -> None:
        claims = [item for item in outcome.items if "claim" in item]
        failures = [f"{claim['claim']}: {claim['reason']}" for claim in claims if claim["status"] == FAILED]
        error = outcome.error or (None if claims else "the check claims nothing")
        failures += [error] if error else []
        skipped = dict.fromkeys(claim["reason"] for claim in claims if claim["status"] == SKIPPED)
        entry: dict[str, Any] = {"status": PASSED}
        if failures:
            entry = {"status": FAILED, "reason": "; ".join(failures), "output": outcome.output}
        elif skipped:  # Passing the claims that only prepare a question does not answer it.
            entry = {"status": SKIPPED, "reason": ", ".join(skipped)}
        figures = {item["figure"]: item["value"] for item in outcome.items if "figure" in item}
        self._checks[name] = entry | {"seconds": round(seconds, 1), "claims": claims, "figures": figures}
        self._save()

        held = sum(claim["status"] == PASSED for claim in claims)
        print(f"\n{name}: {entry['status']} in {seconds:.0f} s; {held} of {len(claims)} claims passed")
        _print_figures(figures, [item for item in outcome.items if "table" in item])
        for claim in claims:
            if claim["status"] != PASSED:
                print(f"  {claim['status']:8}{claim['claim']} ({claim['reason']})")
        print(f"  {FAILED:8}{error}\n" if error else "", end="")
        print(textwrap.indent(entry.get("output", ""), "  | "), end="", flush=True)

    def close(self, error: str | None) -> bool:
        """Returns whether the run passed."""
        passed = error is None and all(entry["status"] != FAILED for entry in self._checks.values())
        self._document |= {"status": PASSED if passed else FAILED, "error": error}
        self._save()
        counts = Counter(entry["status"] for entry in self._checks.values())
        print("\nChecks: " + ", ".join(f"{counts[status]} {status}" for status in (PASSED, FAILED, SKIPPED)))
        if failed := [name for name, entry in self._checks.items() if entry["status"] == FAILED]:
            print(f"To repeat those that failed: --only {','.join(failed)}")
        return passed

    def _save(self) -> None:
        self._path.write_text(json.dumps(self._document, indent=1) + "\n")


def _print_figures(figures: dict[str, Any], tables: list[Finding]) -> None:
    for found in tables:
        print(f"  {found['table']}\n{textwrap.indent(_aligned(found['rows']), '  ')}")
    if not tables:
        for name, value in figures.items():
            print(f"  {name}: {textwrap.shorten(_plain(value), _LONGEST_FIGURE, placeholder=' ...')}")


def _plain(value: object) -> str:
    if value in ({}, []):
        return "none"
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(
        f"{key} ({_plain(each)})" if isinstance(each, dict) else f"{key} {each}"
        for key, each in value.items()
    )


def _aligned(rows: list[list[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = (
        f"  {row[0]!s:{widths[0]}}"
        + "".join(f"  {cell!s:>{width}}" for cell, width in zip(row[1:], widths[1:], strict=True))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
