"""Taking advice about our options out of text for a pull request, whose readers did not run the command.

This works on the words, since reasons also come from saved runs and from other processes. It decides nothing.
"""

import re
from dataclasses import replace

from ..runs.comparison import Comparison

_OURS = r"(?<![\w-])--((moe|benchmark|allow)-|(time|build|threshold|no-accuracy)(?![\w-]))|`moeperf "
_ASIDE = re.compile(rf" \([^()]*({_OURS})[^()]*\)")
_SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z`])")


def without_advice(text: str) -> str:
    """Drop each aside and each clause that names an option or a command of ours."""
    kept = []
    for sentence in _SENTENCE_BREAK.split(_ASIDE.sub("", text)):
        clauses = sentence.removesuffix(".").split("; ")
        if facts := [clause for clause in clauses if not re.search(_OURS, clause)]:
            kept.append("; ".join(facts) + ("." if sentence.endswith(".") else ""))
    return " ".join(kept)


def for_a_pull_request(comparison: Comparison) -> Comparison:
    return replace(
        comparison,
        cases=[replace(case, note=without_advice(case.note)) for case in comparison.cases],
        unmatched=[replace(case, reason=without_advice(case.reason)) for case in comparison.unmatched],
        notes=[note for note in map(without_advice, comparison.notes) if note],
    )


def with_advice(comparison: Comparison) -> list[str]:
    """The lines that lose something for a pull request, in full."""
    lines = [*(case.note for case in comparison.cases), *map(str, comparison.unmatched), *comparison.notes]
    return [line for line in dict.fromkeys(lines) if line != without_advice(line)]
