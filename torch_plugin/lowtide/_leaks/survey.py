"""The core's survey of the ledgers, as Python objects."""

import ctypes
import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowtide import _core
from lowtide._leaks import sites
from lowtide._text import counted, format_bytes, shortened

PHASES = ("other", "forward", "backward", "optimizer")
_WITH_OWNERS, _WITH_BLOCKS, _IN_WINDOW = 1, 2, 4  # as in python_accounts.cpp


class Confidence(enum.IntEnum):
    """As in verdict.h."""

    SUSPECT = 0
    LEAK = 1
    LASTING = 2


class Moment(NamedTuple):
    steps: int
    calls: int


@dataclass(frozen=True)
class Owner:
    """The live memory of one owner in one phase."""

    owner: str
    phase: str
    device: int
    bytes: int
    blocks: int
    overage: int  # the bytes that earlier iterations left behind


@dataclass(frozen=True)
class Leak:
    """Overage that keeps growing."""

    owner: str
    phase: str
    device: int
    bytes: int
    blocks: int
    first_step: int
    last_step: int
    bytes_per_step: int
    site: str | None = None
    held_by: str | None = None
    fix: str | None = None

    def __str__(self) -> str:
        return "\n".join([f"{headline(self)}.", *details(self)])


def headline(leak: Leak) -> str:
    return (
        f"{shortened(leak.owner)} ({leak.phase}) has kept {format_bytes(leak.bytes_per_step)} per step "
        f"since step {leak.first_step:,}: {format_bytes(leak.bytes)} in {counted(leak.blocks, 'block')} "
        f"on cuda:{leak.device}"
    )


def origin(leak: Leak) -> str:
    parts = (("allocated at", leak.site), ("held by", leak.held_by))
    return ", ".join(f"{words} {shortened(text, 300)}" for words, text in parts if text)


def details(leak: Leak) -> list[str]:
    return [f"  {line}" for line in (origin(leak), leak.fix) if line]


@dataclass(frozen=True)
class Suspect:
    leak: Leak
    confidence: Confidence
    owner_id: int
    addresses: list[int]

    @property
    def account(self) -> tuple[int, str, str]:
        return self.leak.device, self.leak.owner, self.leak.phase


@dataclass
class Survey:
    step: int
    moment: Moment
    blocks: int = 0
    overage: int = 0
    owners: list[Owner] = field(default_factory=list)
    owners_at_peak: list[Owner] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)


def take(*, owners: bool = False, blocks: bool = False, since: Moment | None = None) -> Survey:
    """Each list is largest first. From now until the next survey, suspects with no site are sampled."""
    detail = _WITH_OWNERS * owners | _WITH_BLOCKS * blocks | _IN_WINDOW * (since is not None)
    answer = _core.ask("survey", detail, *map(ctypes.c_uint64, since or (0, 0)))
    survey = Survey(answer["step"], Moment(answer["steps"], answer["calls"]))
    for device in answer["devices"]:
        survey.blocks += device["blocks"]
        survey.overage += device["overage"]
        survey.suspects += (_suspect(device["device"], found) for found in device["leaks"])
        for held in device["owners"]:
            account = held["owner"], held["phase"], device["device"]
            if held["blocks"]:
                survey.owners.append(Owner(*account, held["bytes"], held["blocks"], held["overage"]))
            if held["blocks_at_peak"]:
                survey.owners_at_peak.append(
                    Owner(*account, held["bytes_at_peak"], held["blocks_at_peak"], 0)
                )
    survey.owners.sort(key=lambda owner: -owner.bytes)
    survey.owners_at_peak.sort(key=lambda owner: -owner.bytes)
    survey.suspects.sort(key=lambda suspect: -suspect.leak.bytes)
    sites.sample(any(suspect.leak.site is None for suspect in survey.suspects))
    return survey


def _suspect(device: int, found: dict[str, Any]) -> Suspect:
    names = ("owner", "phase", "bytes", "blocks", "first_step", "last_step", "bytes_per_step")
    leak = Leak(device=device, site=sites.text_of(found["site"]), **{name: found[name] for name in names})
    return Suspect(leak, Confidence(found["confidence"]), found["owner_id"], found["addresses"])
