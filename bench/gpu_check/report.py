"""The results file, and its summary on the terminal."""

import json
import platform
import textwrap
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import lowtide
from gpu_check.framework import FAILED, PASSED, SKIPPED
from gpu_check.isolation import Outcome

_FORMAT = 1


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
        failures += [outcome.error] if outcome.error else []
        entry: dict[str, Any] = {"status": PASSED}
        if failures:
            entry = {"status": FAILED, "reason": "; ".join(failures), "output": outcome.output}
        elif claims and all(claim["status"] == SKIPPED for claim in claims):
            entry = {"status": SKIPPED, "reason": claims[0]["reason"]}
        figures = {item["figure"]: item["value"] for item in outcome.items if "figure" in item}
        self._checks[name] = entry | {"seconds": round(seconds, 1), "claims": claims, "figures": figures}
        self._save()

        print(f"{name}: {entry['status']} in {seconds:.0f} s")
        for claim in claims:
            print(
                f"  {claim['status']:8}{claim['claim']}"
                + (f" ({claim['reason']})" if "reason" in claim else "")
            )
        print(f"  {FAILED:8}{outcome.error}\n" if outcome.error else "", end="")
        print(textwrap.indent(entry.get("output", ""), "  | "), end="", flush=True)

    def close(self, error: str | None) -> bool:
        """Returns whether the run passed."""
        passed = error is None and all(entry["status"] != FAILED for entry in self._checks.values())
        self._document |= {"status": PASSED if passed else FAILED, "error": error}
        self._save()
        return passed

    def _save(self) -> None:
        self._path.write_text(json.dumps(self._document, indent=1) + "\n")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
