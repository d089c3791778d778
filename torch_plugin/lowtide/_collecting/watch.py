"""Reviews the ledgers every few iterations, and warns of leaks while the job runs."""

import bisect
import collections
import math
import threading
from collections.abc import Iterator
from dataclasses import replace

from lowtide._analysis import leaks
from lowtide._base.errors import LeakWarning
from lowtide._collecting import budgets, evidence, notices, outside, spills, survey
from lowtide._native import core
from lowtide._tagging import switch
from lowtide._types.record import Finding
from lowtide._types.snapshot import Growth, Leak

_MOST_REMEMBERED = 4096

standing: list[Finding] = []  # the leaks that have been warned of and still grow
has_named_cycles = False

_lock = threading.Lock()
_next_review = 0  # in steps and calls together
_had_suspects = False
_warned_at: dict[tuple[int, str, str], int] = {}  # each account's bytes at its last warning
_first_found: dict[tuple[int, str, str], Finding] = {}  # for each account that still grows
# For each device and recent review: the serial of the newest block, and the bytes that had piled up.
_piles: dict[int, collections.deque[tuple[int, int]]] = {}


def piled(device: int, serial: float = math.inf) -> int:
    """The bytes of growth at the last review before the block with this serial was born."""
    if not (reviews := _piles.get(device)):
        return 0
    return reviews[max(0, bisect.bisect(reviews, (serial, 0)) - 1)][1]


def on_iteration() -> None:
    """Tagging calls it when the alarm that it has set rings."""
    if _lock.locked():
        return
    try:
        with _lock:
            tick = sum((clock := core.read_clock()).moment)
            spills.review(clock.step)
            messages = budgets.newly_exceeded()
            if tick >= _next_review and not survey.is_in_a_test:
                messages += _review(clock.step, tick)
            if not (budgets.by_pattern or spills.are_watched):
                core.set_alarm(_next_review, _period(tick), 0 if _had_suspects else outside.INTERVAL)
    except Exception as error:
        return switch.on_fault(error)
    for message in messages:
        notices.add(LeakWarning(message))
    notices.give()


def _period(tick: int) -> int:
    """Short at first, when a fast leak may fill the card in a few dozen steps."""
    return 4 if tick < 256 or _had_suspects else 16


def _review(step: int, tick: int) -> list[str]:
    global _next_review, _had_suspects, standing
    is_steady = not _had_suspects and core.is_steady()
    suspects = [] if is_steady else survey.take(may_be_old=True).growth
    _had_suspects = bool(suspects)
    _next_review = tick + _period(tick)
    outside.sample(step)
    if is_steady:
        return []
    evidence.keep_only(suspects)
    by_device = collections.defaultdict(list)
    for suspect in suspects:
        by_device[suspect.leak.device].append(suspect)
    for device in by_device.keys() | _piles.keys():
        _note_pile(device, leaks.total(each.leak for each in by_device.get(device, ())))
    for account in _first_found.keys() - {suspect.account for suspect in suspects}:
        del _first_found[account]
    found = [each for on_device in by_device.values() for each in _by_holder(on_device, step)]
    standing = [_dated(finding, held) for held, finding in found]
    return [finding.text for held, finding in found if _is_news(held)]


def _note_pile(device: int, size: int) -> None:
    if size != piled(device):
        reviews = _piles.setdefault(device, collections.deque([(0, 0)], _MOST_REMEMBERED))
        reviews.append((core.tally(device).newest, size))


def _dated(finding: Finding, held: list[Leak]) -> Finding:
    """With the time and step of its first review, which the recorder is too slow to see."""
    earlier = [_first_found.setdefault((leak.device, leak.owner, leak.phase), finding) for leak in held]
    first = min(earlier, key=lambda each: each.time)
    return replace(finding, time=first.time, step=first.step)


def _by_holder(suspects: list[Growth], step: int) -> Iterator[tuple[list[Leak], Finding]]:
    """One kept autograd graph leaks in every module, and is still one mistake."""
    if leaks.total(each.leak for each in suspects) < leaks.WORTH_A_WARNING:  # Asking for the room takes time.
        return
    device = suspects[0].leak.device
    room = evidence.room_on(device)
    sure, is_urgent = leaks.sure_among(suspects, room), leaks.is_urgent(suspects, room)
    groups = collections.defaultdict(list)
    for leak in evidence.with_holders(sure):
        search = evidence.search_for(leak)
        if is_urgent or not (search and (search.retries_left or search.holder.is_emptied)):
            groups[leak.held_by].append(leak)
    for name, held in groups.items():
        if (size := leaks.total(held)) >= leaks.WORTH_A_WARNING:
            text = leaks.warning(held, step + room // sum(each.leak.bytes_per_step for each in sure))
            key = f"leak {device} {name}"
            yield held, Finding(key, "leak", text=text, bytes=size, site=held[0].site, step=step)


def _is_news(held: list[Leak]) -> bool:
    if (search := evidence.search_for(held[0])) and search.holder.is_garbage:
        return is_first_word_of_cycles()
    accounts = [(leak.device, leak.owner, leak.phase) for leak in held]
    if leaks.total(held) < 2 * sum(_warned_at.get(account, 0) for account in accounts):
        return False
    _warned_at.update((account, leak.bytes) for account, leak in zip(accounts, held, strict=True))
    for account in list(_warned_at)[:-_MOST_REMEMBERED]:
        del _warned_at[account]
    return True


def is_first_word_of_cycles() -> bool:
    """They are collected whenever they fill the card, so once is enough."""
    global has_named_cycles
    is_first, has_named_cycles = not has_named_cycles, True
    return is_first
