"""The tracker's survey of every device, with the user's lines."""

from dataclasses import replace

from lowtide._collecting import sites
from lowtide._native import core
from lowtide._types.snapshot import Survey

Moment = tuple[int, int]  # steps and calls

is_in_a_test = False  # assert_no_leaks needs the site of every block


def take(
    *, most_owners: int = 0, may_be_old: bool = False, with_caches: bool = False, since: Moment | None = None
) -> Survey:
    """From now until the next survey, the blocks of growth that has no site are sampled.

    Where there are many blocks, only a survey that `may_be_old` is cheap.
    Owners beyond the `most_owners` largest are summed.
    """
    found = core.survey(most_owners, may_be_old, since)
    growth = tuple(
        replace(each, leak=replace(each.leak, site=sites.line_of(each.site)))
        for each in sorted(found.growth, key=lambda each: -each.leak.bytes)
        if with_caches or each.confidence != "cache"
    )
    unsited = (each.smallest_block for each in growth if each.leak.site is None)
    core.sample_suspects_from(0 if is_in_a_test else min(unsited, default=None))
    tables = found.owners, found.owners_at_peak, found.owners_at_highest
    return Survey(found.overage, growth, *(tuple(sorted(each, key=lambda it: -it.bytes)) for each in tables))
