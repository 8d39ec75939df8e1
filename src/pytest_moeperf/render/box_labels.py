"""Names that fit under the boxes of pytest-benchmark's histograms, whose titles already give the workload."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

from ..runs.saved import case_name

# pytest-benchmark adds the run to a name, as in " (0001_ad74707)", and cuts the whole at 50 characters.
ROOM = 50 - len(" (0001_ad74707)")
# A name that is too long keeps this much of its end. Any built-in kernel still fits before it.
TAIL = 6


@dataclass(frozen=True)
class Box:
    test: str
    """The test's name, with its id."""
    kernel: str
    """With its setting, as in kt.llamafile@m_block=16."""
    format: str
    tokens: object = None
    test_file: str = ""

    @property
    def adapter(self) -> str:
        return self.kernel.partition("@")[0]

    @property
    def function(self) -> str:
        """It is empty for the suite's own benchmark."""
        return self.test.partition("[")[0] if case_name(self.test) == self.test else ""

    @property
    def settings(self) -> list[str]:
        return self.kernel.split("@")[1:]

    @property
    def words(self) -> list[str]:
        """All that may tell it from another box of its adapter."""
        parameters = self.test.partition("[")[2].removesuffix("]").replace(self.kernel, "", 1)
        file = PurePath(self.test_file).name.replace(".py", "")
        words = [self.function, *self.settings, *re.findall(r"[^-]+", parameters), file]
        return [word for word in dict.fromkeys(words) if word]


def labels(boxes: Sequence[Box]) -> list[str]:
    """For the boxes of one histogram."""
    return [_label(box, [other for other in boxes if other.adapter == box.adapter]) for box in boxes]


def _label(box: Box, namesakes: Sequence[Box]) -> str:
    """The kernel, then what tells the box from its namesakes, and then as much of the rest as fits."""
    shared = set(box.words).intersection(*(other.words for other in namesakes))
    chosen = set(box.words) - shared
    formats = [word for word in box.words if word == box.format or word.startswith(f"{box.format}_g")]
    for word in (*formats, *box.settings, box.function, f"t{box.tokens}"):
        if len(_joined(box, chosen | {word})) <= ROOM:
            chosen.add(word)
    if len(label := _joined(box, chosen)) <= ROOM:
        return label
    # The kernel goes first here, so that the cut spares it.
    label = "-".join([box.adapter, *(word for word in box.words if word in chosen)])
    return label if len(label) <= ROOM else f"{label[: ROOM - TAIL - 1]}…{label[-TAIL:]}"


def _joined(box: Box, chosen: set[str]) -> str:
    parameters = "-".join([box.adapter, *(word for word in box.words if word in chosen and word != box.function)])
    return f"{box.function}[{parameters}]" if box.function and box.function in chosen else parameters
