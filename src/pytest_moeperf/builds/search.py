"""Searching a range of commits for the first bad one."""

import math
import sys
from collections.abc import Callable, Iterator

from ..core.text import counted, printable
from .checkout import BuildFailed
from .git import bisection_order, oldest_first


def search(good: str, bad: str, is_bad: Callable[[str], bool | str]) -> Iterator[tuple[list[str], str, dict[str, str]]]:
    """git chooses the commit that splits the rest best. `is_bad` gives a text for one that cannot be judged.

    Before each test and at the end, it gives the commits that may be the first bad one, the last that was found good,
    and what each test showed.
    """
    goods, tested = [good], dict[str, str]()
    while True:
        left = bisection_order(bad, goods)
        yield oldest_first(left), goods[-1], tested
        untested = [commit for commit in left if commit != bad and commit not in tested]
        if not untested:
            return
        commit = untested[0]
        print(f"{counted(len(left), 'commit')} left, about {math.ceil(math.log2(len(left)))} to test", file=sys.stderr)
        try:
            answer = is_bad(commit)
        except BuildFailed as failure:
            answer = str(failure)
        tested[commit] = f"skipped: {answer}" if isinstance(answer, str) else "bad" if answer else "good"
        print(printable(f"{commit[:8]} is {tested[commit]}"), file=sys.stderr, flush=True)
        if answer is True:
            bad = commit
        elif answer is False:
            goods.append(commit)
