"""Adds holders to suspects. A search takes time, so a leak is searched for again only if that may help."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from lowtide._collecting import survey
from lowtide._native import core
from lowtide._types.snapshot import Growth, Leak

if TYPE_CHECKING:
    from lowtide._collecting.holders import Holder

_SECONDS = 0.2  # A glance ends sooner.
_SECONDS_IN_A_TEST = 8
_MOST_RETRIES = 5  # at later reviews, for a holder that a glance has not found


class _Search(NamedTuple):
    holder: "Holder"
    leak: Leak  # as it stood then
    retries_left: int


_searches: dict[tuple[int, str, str], _Search] = {}


def with_holders(suspects: Sequence[Growth], since: survey.Moment | None = None) -> list[Leak]:
    """Their leaks, less those in a bounded container that will be full before the card is.

    `since` is the start of a user's test, which can wait for a thorough search.
    """
    if due := {suspect.account for suspect in suspects if _is_due(suspect)}:
        from lowtide._collecting import holders  # It imports torch.

        fresh = [each for each in survey.take(since=since, with_caches=True).growth if each.account in due]
        groups = {suspect.account: suspect.addresses for suspect in fresh}
        found = holders.find(groups, _SECONDS_IN_A_TEST if since else _SECONDS, is_thorough=bool(since))
        for suspect in fresh:
            holder, earlier = found[suspect.account], _searches.get(suspect.account)
            left = max(0, earlier.retries_left - 1) if earlier else _MOST_RETRIES
            is_open = holder in (holders.CUT_SHORT, holders.ELSEWHERE)
            _searches[suspect.account] = _Search(holder, suspect.leak, left if is_open else 0)
    return [_as_known(suspect.leak) for suspect in suspects if not _is_bounded(suspect.leak)]


def search_for(leak: Leak) -> _Search | None:
    return _searches.get((leak.device, leak.owner, leak.phase))


def room_on(device: int) -> int:
    """How far the peak of recent steps can still rise."""
    card, recent = core.card(device), core.fitted_passes(device, most=32)
    return max(0, card.usable - max([card.live, *(each.at_peak.total for each in recent)]))


def keep_only(suspects: Sequence[Growth]) -> None:
    for account in _searches.keys() - {suspect.account for suspect in suspects}:
        _searches.pop(account, None)


def _is_due(suspect: Growth) -> bool:
    search = _searches.get(suspect.account)
    if search is None or suspect.leak.first_step > search.leak.last_step:
        return True
    may_have_changed = search.holder.room is not None or not search.holder.fix
    has_doubled = suspect.leak.bytes >= 2 * search.leak.bytes
    return search.retries_left > 0 or (may_have_changed and has_doubled)


def _as_known(leak: Leak) -> Leak:
    if (search := search_for(leak)) is None:
        return leak
    return dataclasses.replace(leak, held_by=search.holder.text, fix=search.holder.fix or None)


def _is_bounded(leak: Leak) -> bool:
    if (search := search_for(leak)) is None or search.holder.room is None:
        return False
    return search.leak.bytes * search.holder.room - leak.bytes < room_on(leak.device)
