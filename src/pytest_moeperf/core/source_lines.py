"""Which lines of the kernels' source have run, and which have not."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

# Lines that are further apart than this have more than a comment between them.
WIDEST_GAP = 8


@dataclass(frozen=True)
class SourceLines:
    """Of one file, as far as the kernels that were launched came from it. Both sets are empty if that is not known."""

    path: str
    ran: frozenset[int]
    missed: frozenset[int]


def merged(parts: Iterable[SourceLines]) -> list[SourceLines]:
    """One value for each file. A line has run if it has in any part."""
    ran, missed = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for part in parts:
        ran[part.path] |= part.ran
        missed[part.path] |= part.missed
    return [SourceLines(path, frozenset(ran[path]), frozenset(missed[path] - ran[path])) for path in sorted(ran)]


def missed_ranges(lines: SourceLines) -> list[range]:
    ranges: list[range] = []
    for number in sorted(lines.missed):
        gap = range(ranges[-1].stop, number) if ranges else None
        if gap is not None and len(gap) <= WIDEST_GAP and lines.ran.isdisjoint(gap):
            ranges[-1] = range(ranges[-1].start, number + 1)
        else:
            ranges.append(range(number, number + 1))
    return ranges
