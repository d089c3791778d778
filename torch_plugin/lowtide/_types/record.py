"""The lines of a record, and so its schema. docs/reference/record.md explains each key.

A key that an older release did not write must have a default.
"""

import time as clock
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lowtide._types.snapshot import Kinds, Owner, Shape, Snapshot

FORMAT, VERSION = "lowtide-record", 1

# The gravest first. What ends a job comes before what only threatens it.
FINAL_KINDS = ("out_of_memory", "host_spike", "killed", "stall")
WARNING_KINDS = (
    "leak",
    "outside_growth",
    "spill",
    "host_growth",
    "wrong_device",
    "worker_context",
    "workspaces",
)
FINDING_KINDS = (*FINAL_KINDS, *WARNING_KINDS)


@dataclass(frozen=True, kw_only=True)
class Line:
    time: float = field(default_factory=lambda: round(clock.time(), 3), compare=False)


@dataclass(frozen=True)
class Header(Line):
    format: str = FORMAT
    version: int = VERSION
    writer: str = "rank"
    role: str = "main"
    attempt: int | None = None
    rank: int = 0
    world_size: int = 0
    host: str = ""
    pid: int | None = None
    command: tuple[str, ...] = ()
    launch: str | None = None
    job: str | None = None
    simulated: bool = False
    lowtide: str | None = None
    torch: str | None = None


@dataclass(frozen=True)
class Device:
    device: int = 0
    total: int | None = None
    outside: int = 0
    live: int = 0
    reserved: int = 0
    watermark: int = 0
    peak_live: int = 0
    peak_reserved: int = 0
    moves: int = 0
    waits: int = 0
    spills: int = 0
    spilled: int = 0
    kinds: Kinds = field(default_factory=dict)
    piled: int = 0  # what earlier steps left behind and keeps growing. `kinds` count it too


@dataclass(frozen=True)
class Failures:
    """How many allocations have failed, and the last of them."""

    count: int = 0
    step: int = 0
    time: float = 0
    bytes: int = 0
    site: str | None = None
    cause: str | None = None


@dataclass(frozen=True)
class Sample(Line):
    step: int = 0
    devices: tuple[Device, ...] = ()
    host: Kinds = field(default_factory=dict)
    failures: Failures | None = None


@dataclass(frozen=True)
class Step(Line):
    device: int = 0
    step: int = 0
    shape: Shape = ()
    peak: int = 0
    kinds: Kinds = field(default_factory=dict)
    spilled: int = 0
    piled: int = 0  # as for a Device


@dataclass(frozen=True)
class Forecast(Line):
    device: int = 0
    text: str | None = None
    unit: Literal["tokens", "elements"] = "elements"
    points: tuple[tuple[int, int], ...] = ()
    curve: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Owners(Line):
    step: int = 0
    owners: tuple[Owner, ...] = ()
    owners_at_peak: tuple[Owner, ...] = ()
    kinds_at_peak: Kinds = field(default_factory=dict)
    lines_at_peak: Mapping[str, int] = field(default_factory=dict)  # bytes by `file:number`, of large blocks


@dataclass(frozen=True)
class Error(Line):
    count: int  # as in Failures
    snapshot: Snapshot


@dataclass(frozen=True)
class Member:
    """A process of the job."""

    pid: int | None = None
    rank: int | None = None
    role: str = "main"
    private: int = 0
    shared: int = 0


@dataclass(frozen=True)
class Host(Line):
    limit: int | None = None
    available: int | None = None
    processes: tuple[Member, ...] = ()


@dataclass(frozen=True)
class Finding(Line):
    id: str = ""
    kind: str = "unknown"
    rank: int | None = None  # or the writer's
    text: str = ""
    role: str = "main"
    bytes: int | None = None
    site: str | None = None
    stack: str | None = None
    cause: str | None = None
    pid: int | None = None
    host: str | None = None  # The reader fills it in.
    step: int | None = None  # in which a leak was found


@dataclass(frozen=True)
class Withdrawn(Line):
    id: str = ""


@dataclass(frozen=True)
class Crash:
    """The exception that ended a rank."""

    type: str = "Exception"
    text: str = ""
    site: str | None = None
    traceback: str | None = None


@dataclass(frozen=True)
class End(Line):
    status: int | None = None
    exception: Crash | None = None


BY_TYPE = {each.__name__.lower(): each for each in Line.__subclasses__()}
