"""A rank's end of its channel to `lowtide run`."""

import ctypes
import itertools
import json
import os
import sys
import threading
from collections.abc import Callable

from lowtide._base import frames
from lowtide._collecting import pinned
from lowtide._native import core
from lowtide._record import channel, identity, writer
from lowtide._recorder import Launch
from lowtide._recorder.inspection import Inspector
from lowtide._types.messages import TO_A_RANK, Frame, Inspect, Message, Peer, Peers, Remark, Thread, Threads

_MOST_FRAMES = 100
_PAUSE_MICROSECONDS = 25_000


class Link:
    def __init__(self, launch: Launch) -> None:
        self.peers: tuple[Peer, ...] = ()
        self._inspector = Inspector()
        self._channel: channel.Channel | None = None
        try:
            self._channel = channel.connect(launch.id)
            os.register_at_fork(after_in_child=self._channel.close)
        except OSError as error:
            if launch.machine == identity.machine():  # Elsewhere there is none to reach.
                _say_unwatched(f"cannot reach `lowtide run` ({error.strerror or error})")

    def descriptors(self) -> list[int]:
        return [self._channel.fileno()] if self._channel else []

    def send(self, sent: Message) -> None:
        if self._channel:
            self._channel.send(sent)

    def answer(self) -> None:
        if self._channel is None:
            return
        # Questions pile up while this thread cannot run, and one answer serves them all.
        for asked in {each.type: each for each in self._channel.receive(TO_A_RANK)}.values():
            match asked:
                case Peers(peers=peers):
                    self.peers = peers
                case Inspect(seconds=seconds):
                    self.send(Remark("inspect", _excused(self._inspector.explain, seconds)))
                case Message("threads"):
                    known = {thread.ident: thread for thread in threading.enumerate()}
                    self.send(Threads("threads", core.alone(1, _other_threads, known)))
                case Message("pinned"):
                    self.send(Remark("pinned", _excused(pinned.describe)))
                case Message("pause"):
                    ctypes.PyDLL(None).usleep(_PAUSE_MICROSECONDS)  # It keeps the GIL.
                    self.send(Message("pause"))
        if not self._channel.is_open:
            self._channel = None
            _say_unwatched("has lost `lowtide run`")


def _excused(look: Callable[..., str | None], *arguments: object) -> str | None:
    try:
        return look(*arguments)
    except Exception as error:
        return f"Lowtide could not look closer ({type(error).__name__})."


def _other_threads(known: dict[int | None, threading.Thread]) -> tuple[Thread, ...]:
    """As many as a message holds. Call it alone: a frame that is held keeps its variables."""
    innermost, threads, room = sys._current_frames(), [], channel.LONGEST_MESSAGE - 1000
    # gevent patches `get_ident`. This very frame would form a cycle.
    del innermost[next(at for at, frame in innermost.items() if frame.f_code is _other_threads.__code__)]
    for ident in sorted(innermost, key=lambda ident: ident != threading.main_thread().ident):
        stack, thread = itertools.islice(frames.outward(innermost[ident]), _MOST_FRAMES), known.get(ident)
        lines = tuple(Frame(each.f_code.co_filename, each.f_lineno, each.f_code.co_name) for each in stack)
        described = Thread(thread.native_id, thread.name, lines) if thread else Thread(None, None, lines)
        if (room := room - len(json.dumps(described, default=vars)) - 2) < 0:
            break
        threads.append(described)
    return tuple(threads)


def _say_unwatched(why: str) -> None:
    writer.say(
        f"process {os.getpid()} {why}, so nothing is watching it for stalls, host memory or its death."
    )
