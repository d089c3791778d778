"""The events of a trace, as native/trace.h reads them."""

import enum
import struct

EVENT = struct.Struct("=HHIQ")  # kind, stream, slot, bytes


class Kind(enum.IntEnum):
    ALLOCATE = 0
    FREE = 1
    RECORD_STREAM = 2
    EMPTY_CACHE = 3
    STEP = 4


def count_steps(trace: bytes) -> int:
    return sum(kind == Kind.STEP for kind, *_ in EVENT.iter_unpack(trace))


def live_bytes(trace: bytes) -> tuple[int, int]:
    """At the peak and at the end. They are the program's own figures, so no allocator can move them."""
    sizes: dict[int, int] = {}
    live = peak = 0
    for kind, _, slot, size in EVENT.iter_unpack(trace):
        if kind == Kind.ALLOCATE:
            sizes[slot] = size
            live += size
            peak = max(peak, live)
        elif kind == Kind.FREE:
            live -= sizes.pop(slot)
    return peak, live


class Writer:
    """Writes a trace as a program would make it. A block is named by its slot. Stream 0 is the default."""

    def __init__(self) -> None:
        self.events = bytearray()
        self._slots = 0
        self._spare_slots: list[int] = []

    def allocate(self, size: float, stream: int = 0) -> int:
        slot = self._spare_slots.pop() if self._spare_slots else self._slots
        self._slots = max(self._slots, slot + 1)
        self.events += EVENT.pack(Kind.ALLOCATE, stream, slot, max(1, int(size)))
        return slot

    def free(self, *slots: int) -> None:
        for slot in slots:
            self._spare_slots.append(slot)
            self.events += EVENT.pack(Kind.FREE, 0, slot, 0)

    def record_stream(self, slot: int, stream: int) -> None:
        self.events += EVENT.pack(Kind.RECORD_STREAM, stream, slot, 0)

    def empty_cache(self) -> None:
        self.events += EVENT.pack(Kind.EMPTY_CACHE, 0, 0, 0)

    def end_step(self) -> None:
        self.events += EVENT.pack(Kind.STEP, 0, 0, 0)
