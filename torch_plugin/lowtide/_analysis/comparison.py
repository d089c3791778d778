"""What changed between two runs. Each is represented by its rank with the highest peak."""

import collections
import difflib
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from lowtide._types.record import Finding
from lowtide._types.report import NO_LINE, Change, Comparison, JobReport, Rank, SnapshotReport

Sizes = Mapping[str, int]


def compare(report: JobReport, baseline: JobReport) -> Comparison:
    """Both must have a rank."""
    now, before = (max(each.ranks, key=lambda rank: rank.peak_live) for each in (report, baseline))
    files = _paired_files(_files(report, now), _files(baseline, before))
    new, gone, kept = _sorted_findings(report.findings, baseline.findings, files)
    views = {
        "kind": (now.kinds_at_peak, before.kinds_at_peak),
        "module": (_modules(now), _modules(before)),
        "line": (_lines(now), _lines(before)),
    }
    if isinstance(report, SnapshotReport) != isinstance(baseline, SnapshotReport):
        # A snapshot's kinds are phases, which a record's cannot be set against.
        is_ours = isinstance(report, SnapshotReport)
        views["kind"] = ({}, before.kinds_at_peak) if is_ours else (now.kinds_at_peak, {})
    changes, notes = {}, list(_caveats(report, baseline))
    for view, (ours, theirs) in views.items():
        names = _paired_lines(ours, theirs, files) if view == "line" else {key: key for key in ours}
        changes[view] = _changes(ours, theirs, names) if ours and theirs else []
        if not (ours and theirs):
            lacking = (
                "Neither run has" if ours == theirs else f"{'The baseline' if ours else 'This run'} lacks"
            )
            notes.append(f"{lacking} memory by {view}, so that is not compared.")
    return Comparison(
        rank=now.rank,
        baseline_rank=before.rank,
        peak_live=_change("live", now.peak_live, before.peak_live),
        peak_reserved=_change("reserved", now.peak_reserved, before.peak_reserved),
        new_findings=new,
        gone_findings=gone,
        kept_findings=kept,
        kinds=changes["kind"],
        modules=changes["module"],
        lines=changes["line"],
        notes=notes,
    )


def _caveats(report: JobReport, baseline: JobReport) -> Iterator[str]:
    for name, each in (("This run", report), ("The baseline", baseline)):
        if each.status or not each.ended or any(rank.exception for rank in each.ranks):
            yield f"{name} failed or has not ended, so it may not have reached its peak."
        yield from (f"{name}: {note}" for note in each.notes)
    if report.simulated != baseline.simulated:
        yield f"Only {'this run' if report.simulated else 'the baseline'} was simulated."


def _change(name: str, now: int, before: int, was: str | None = None) -> Change:
    return Change(name, now, before, now - before, None if was == name else was)


def _changes(now: Sizes, before: Sizes, old_names: Mapping[str, str]) -> list[Change]:
    left = dict(before)
    changes = []
    for name, size in now.items():
        was = old_names.get(name)
        changes.append(_change(name, size, 0 if was is None else left.pop(was, 0), was))
    changes += (_change(name, 0, size) for name, size in left.items())
    return sorted((each for each in changes if each.change), key=lambda each: -abs(each.change))


def _modules(rank: Rank) -> Sizes:
    """Repeated layers count as one, since a change to their code changes them all."""
    sizes: collections.Counter[str] = collections.Counter()
    for owner in rank.owners_at_peak:
        sizes[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", owner.owner)] += owner.bytes
    return sizes


def _lines(rank: Rank) -> Sizes:
    return {**rank.lines_at_peak, NO_LINE: rank.without_line} if rank.lines_at_peak else {}


def _sorted_findings(
    now: Sequence[Finding], before: Sequence[Finding], files: Mapping[str, str]
) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """Those that are new, gone and in both runs. One kind at one line is one finding, on whichever ranks."""
    new, gone, kept = [], [], []
    for kind in dict.fromkeys(each.kind for each in (*now, *before)):
        ours, theirs = ({one.site or "": one for one in each if one.kind == kind} for each in (now, before))
        sizes = [{site: one.bytes or 0 for site, one in each.items()} for each in (ours, theirs)]
        old_sites = _paired_lines(sizes[0], sizes[1], files)
        new += [finding for site, finding in ours.items() if site not in old_sites]
        kept += [finding for site, finding in ours.items() if site in old_sites]
        gone += [finding for site, finding in theirs.items() if site not in old_sites.values()]
    return new, gone, kept


def _place(line: str) -> tuple[str, int]:
    """The file and the number."""
    file, _, number = line.rpartition(":")
    return (file, int(number[:9])) if number.isdecimal() else (line, 0)


def _files(report: JobReport, rank: Rank) -> set[str]:
    lines = [*rank.lines_at_peak, *(finding.site for finding in report.findings if finding.site)]
    return {_place(line)[0] for line in lines}


def _paired_files(now: set[str], before: set[str]) -> dict[str, str]:
    """Each file's path in the baseline, which may be another checkout: the one that ends most alike."""
    candidates = [(_shared_ending(ours, theirs), ours, theirs) for ours in now for theirs in before]
    pairs: dict[str, str] = {}
    for shared_parts, ours, theirs in sorted(candidates, reverse=True):
        if shared_parts and ours not in pairs and theirs not in pairs.values():
            pairs[ours] = theirs
    added, removed = now - pairs.keys(), before - set(pairs.values())
    if len(added) == len(removed) == 1:  # It was renamed, as a copy of a script is.
        pairs[added.pop()] = removed.pop()
    return pairs


def _shared_ending(one: str, other: str) -> int:
    """In parts of a path."""
    are_equal = map(operator.eq, reversed(one.split("/")), reversed(other.split("/")))
    return sum(itertools.takewhile(bool, are_equal))


def _paired_lines(now: Sizes, before: Sizes, files: Mapping[str, str]) -> dict[str, str]:
    """Each line's name in the baseline, if it was there."""
    ours, theirs = _by_file(now), _by_file(before)
    pairs: dict[str, str] = {}
    for file, lines in ours.items():
        pairs.update(_aligned(lines, theirs.get(files.get(file, file), []), now, before))
    return pairs


def _by_file(lines: Iterable[str]) -> dict[str, list[str]]:
    by_file = collections.defaultdict(list)
    for line in sorted(lines, key=_place):
        by_file[_place(line)[0]].append(line)
    return by_file


def _aligned(ours: list[str], theirs: list[str], now: Sizes, before: Sizes) -> Iterator[tuple[str, str]]:
    """Pairs the lines of one file. A record has no source text, so their order and sizes stand in for it."""
    numbers, old_numbers = ([_place(line)[1] for line in each] for each in (ours, theirs))
    if numbers == old_numbers:
        yield from zip(ours, theirs, strict=True)
        return
    sizes, old_sizes = [now[line] for line in ours], [before[line] for line in theirs]
    shift = 0  # of the last line that was paired in order
    for _, i, i_end, j, j_end in difflib.SequenceMatcher(None, sizes, old_sizes, False).get_opcodes():
        if i_end - i == j_end - j:
            yield from zip(ours[i:i_end], theirs[j:j_end], strict=True)
            shift = numbers[i_end - 1] - old_numbers[j_end - 1]
        else:
            expected = {old_numbers[at] + shift: theirs[at] for at in range(j, j_end)}
            yield from (
                (ours[at], expected.pop(numbers[at])) for at in range(i, i_end) if numbers[at] in expected
            )
