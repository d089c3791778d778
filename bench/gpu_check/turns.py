"""Lets several processes take turns on the card, so that a drift in its speed affects them all alike."""

import contextlib
import socket
from collections.abc import Iterator

_SIGNAL = b"."
_ARRIVAL_SECONDS = 60


class Turns:
    """A process's side. All must take the same number of turns."""

    def __init__(self, address: str) -> None:
        self._conductor = socket.socket(socket.AF_UNIX)
        self._conductor.connect(address)

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """The others stand still throughout."""
        self._report_and_wait()
        yield
        self._report_and_wait()

    def close(self) -> None:
        self._conductor.close()

    def _report_and_wait(self) -> None:
        self._conductor.sendall(_SIGNAL)
        if not self._conductor.recv(1):
            raise ConnectionError("the process that gives out the turns has ended")


def conduct(listener: socket.socket, count: int) -> None:
    """Gives out turns until every process has left. The order rotates, and goes on without one that dies."""
    listener.settimeout(_ARRIVAL_SECONDS)
    with contextlib.ExitStack() as connections:
        members: list[socket.socket] = []
        with contextlib.suppress(TimeoutError):
            while len(members) < count:
                members.append(connections.enter_context(listener.accept()[0]))
        while members := [member for member in members if _reports(member)]:
            for member in members:
                _release(member)
                _reports(member)
            for member in members:
                _release(member)
            members.append(members.pop(0))


def _reports(member: socket.socket) -> bool:
    try:
        return bool(member.recv(1))
    except ConnectionError:
        return False


def _release(member: socket.socket) -> None:
    with contextlib.suppress(ConnectionError):
        member.sendall(_SIGNAL)
