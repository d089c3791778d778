"""Each tensor that comes from a loader's worker keeps a file open, so keeping them all ends a job."""

import contextlib
import os
import resource

from lowtide._recorder import inspection
from lowtide._types.record import Finding

_LEAST = 256  # Batches that wait their turn have some.
_TOO_MANY_FOR_ANY_LIMIT = 4096


class Descriptors:
    def __init__(self) -> None:
        self._next_look = _LEAST
        self._has_found = False

    def look(self, rank: int) -> Finding | None:
        """Returns a finding at most once."""
        if self._has_found:
            return None
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        try:
            # Newer kernels give the count as the folder's size.
            count = os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))
            if count < max(self._next_look, min(limit // 2, _TOO_MANY_FOR_ANY_LIMIT)):
                return None
            self._next_look = count + count // 8
            shared = sum(map(_is_for_a_tensor, os.listdir("/proc/self/fd")))
        except OSError:
            return None
        if 2 * shared < count:
            return None
        self._has_found = True
        text = (
            f"Rank {rank} has {count:,} descriptors open, of the {limit:,} that it may. {shared:,} are for "
            f"tensors from workers that are kept{inspection.holder_of_shared_tensors()}. "
            "Fix: Keep a `.clone()` of each, which has none."
        )
        return Finding("descriptors", "host_growth", rank, text)


def _is_for_a_tensor(descriptor: str) -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/fd/{descriptor}").startswith("/dev/shm/torch_")
    return False
