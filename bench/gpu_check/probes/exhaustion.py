"""Fills the whole card through Lowtide, and carries on.

Only small copies touch the memory: loading a kernel needs room, and the simulator performs them too.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpu_check.probes import chunks
from gpu_check.probes.driver import MIB, ChunkKind, Driver

_LARGE_BLOCK, _LAST_BLOCK = 512 * MIB, 32 * MIB
_STAMP_BYTES = 256


def run_out() -> Iterator[tuple[str, object]]:
    driver, kinds = chunks.start()
    chunk = kinds["large"]
    _is_stamped(_stamped(_STAMP_BYTES * 2, 0), 0)  # The first copies set up the driver's own buffers.
    torch.cuda.empty_cache()
    free_at_start, total = driver.memory()
    yield "chunk_bytes", chunk.size
    yield "free_bytes_at_start", free_at_start

    blocks: dict[int, Tensor] = {}
    refusal = _fill(blocks, _LARGE_BLOCK, total)
    large_blocks = len(blocks)
    refusal = refusal and _fill(blocks, _LAST_BLOCK, total)
    yield "refusal", refusal
    yield "live_bytes_when_refused", torch.cuda.memory_allocated()
    yield "refused_bytes", _LAST_BLOCK

    # A neighbour takes the rest, so the next refusal is the driver's whatever its "free" figure says.
    rest = _take_the_rest(driver, kinds["small"])
    yield "bytes_left_for_others", len(rest) * kinds["small"].size
    yield "free_bytes_that_nobody_can_have", driver.memory()[0]
    yield "refused_again", _try(_LARGE_BLOCK) is None
    for handle in rest:
        driver.must("cuMemRelease", handle)

    # Only the holes' chunks can serve this. Each may lose one at either end and one to a margin.
    holes = range(0, large_blocks, 2)
    for number in holes:
        del blocks[number]
    gathered = _try(len(holes) * (_LARGE_BLOCK - 3 * chunk.size))
    yield "gathered_bytes", 0 if gathered is None else _stamp(gathered, -1).nbytes
    yield "damaged_blocks", sum(not _is_stamped(tensor, number) for number, tensor in blocks.items())

    del gathered
    blocks.clear()
    torch.cuda.empty_cache()
    yield "free_bytes_at_end", driver.memory()[0]
    ones = torch.ones(1024, 1024, device="cuda")
    yield "computes_afterwards", bool(((ones @ ones).cpu() == len(ones)).all())


def _fill(blocks: dict[int, Tensor], size: int, total: int) -> str | None:
    """Returns the start of the error's message, or None if more than the card's size was handed out."""
    while torch.cuda.memory_allocated() <= total:
        try:
            blocks[len(blocks)] = _stamped(size, len(blocks))
        except torch.OutOfMemoryError as error:
            return str(error).partition("\n")[0]
    return None


def _try(size: int) -> Tensor | None:
    try:
        return chunks.block(size)
    except torch.OutOfMemoryError:
        return None


def _take_the_rest(driver: Driver, kind: ChunkKind) -> list[int]:
    handles = []
    while (handle := driver.try_create(kind)) is not None:
        handles.append(handle)
    return handles


def _pattern(number: int) -> Tensor:
    return torch.full((_STAMP_BYTES // 8,), number + 1000, dtype=torch.int64).view(torch.uint8)


def _ends(tensor: Tensor) -> tuple[Tensor, Tensor]:
    return tensor[:_STAMP_BYTES], tensor[-_STAMP_BYTES:]


def _stamp(tensor: Tensor, number: int) -> Tensor:
    for end in _ends(tensor):
        end.copy_(_pattern(number))
    return tensor


def _stamped(size: int, number: int) -> Tensor:
    return _stamp(chunks.block(size), number)


def _is_stamped(tensor: Tensor, number: int) -> bool:
    return all(torch.equal(end.cpu(), _pattern(number)) for end in _ends(tensor))
