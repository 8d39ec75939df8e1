"""What the kernel gave, and the test of whether a mistake that is made on purpose gives the same."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..verdict import unwritten_elements
from .calls import Call, Rows
from .plain import Plain

# A suspect must come within this many times the kernel's noise, or else leave next to nothing of the error.
NOISE_MULTIPLE, NEXT_TO_NOTHING = 1.8, 0.02
# In any case it may leave at most this share of the error.
LEFT_OVER = 0.4
# A suspect that gives this share of the wrong rows is a cause in those.
MOST_OF_THE_ROWS = 0.75
# A row is wrong from this many times its noise on.
WRONG_MULTIPLE = 2.5
# The suspects that give the worst row are run on this many rows, or on as many as have this many weights.
MOST_ROWS, MOST_WEIGHTS = 512, 1 << 28


@dataclass(frozen=True, eq=False)
class Suspect:
    cause: str
    plain: Plain
    calls: Callable[[], Sequence[Call]] | None = None
    """The calls that the kernel makes in effect, if those are not the true ones."""


@dataclass(frozen=True, eq=False)
class Evidence:
    correct: Plain
    calls: Sequence[Call]
    got: Tensor
    expected: Tensor
    noise: Tensor
    """For each row, the relative error that the kernel's arithmetic explains."""

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.calls)

    @cached_property
    def errors(self) -> Tensor:
        return distances(self.got, self.expected)

    @cached_property
    def wrong(self) -> Tensor:
        """The numbers of some wrong rows, the worst first. A NaN tells nothing of where it came from."""
        wrong = (self.errors.isfinite() & (self.errors > WRONG_MULTIPLE * self.noise)).nonzero()[:, 0]
        wrong = _spread(wrong, self.most_rows // 2)
        # A row of zeros has the least to tell, since many mistakes give it.
        return wrong[(self.errors[wrong] * self.got[wrong].any(1)).argsort(descending=True, stable=True)]

    @cached_property
    def right(self) -> Tensor:
        return _spread((self.errors <= WRONG_MULTIPLE * self.noise).nonzero()[:, 0], self.most_rows // 2)

    @property
    def most_rows(self) -> int:
        return max(min(MOST_ROWS, MOST_WEIGHTS // (self.correct.expert_size * self.rows.places.shape[1])), 2)

    def left_over(self, rows: Tensor, output: Tensor) -> float:
        """How far this output is from those wrong rows, as a share of how far it may be."""
        errors = self.errors[rows]
        limits = torch.maximum(NOISE_MULTIPLE * self.noise[rows], NEXT_TO_NOTHING * errors)
        left = distances(self.got[rows], output)
        return max(rms(left / limits), rms(left) / (LEFT_OVER * rms(errors)))

    def verified(self, suspects: Iterable[Suspect]) -> tuple[str | None, str | None]:
        """Of the suspects that give wrong rows, those that give every row, and those that miss some."""
        throughout: dict[str, float] = {}
        somewhere: dict[str, float] = {}
        # The very worst row may be a special one, such as that which reads past the end.
        typical = self.wrong[len(self.wrong) // 8, None]
        for suspect in suspects:
            rows = Rows.of(suspect.calls()) if suspect.calls else self.rows
            # One row rules out nearly all of them. It may be noisier than the rest.
            if self.left_over(typical, suspect.plain.output(rows[typical])) > 2:
                continue
            output = suspect.plain.output(rows[self.wrong])
            if (left := self.left_over(self.wrong, output)) > 1:
                by_row = torch.tensor([*map(self.left_over, self.wrong.split(1), output.split(1))])
                if (by_row <= 1).float().mean() >= MOST_OF_THE_ROWS:
                    somewhere.setdefault(suspect.cause, 1)
                continue
            spoilt = distances(self.got[self.right], suspect.plain.output(rows[self.right]))
            is_contradicted = (spoilt > 2 * WRONG_MULTIPLE * self.noise[self.right]).any()
            (somewhere if is_contradicted else throughout).setdefault(suspect.cause, left)
        return _best(throughout), _best(somewhere)

    def scope(self) -> str:
        """Words to begin a cause with, if the wrong rows are just those of one expert."""
        ids = torch.cat([call.by_row(call.ids) for call in self.calls])
        for expert in ids[self.wrong[0]].tolist():
            has_it = (ids == expert).any(1)
            if len(self.right) and has_it[self.wrong].all() and not has_it[self.right].any():
                return f"in expert {expert}, "
        return ""

    def call_of(self, row: int) -> tuple[int, int]:
        """The number of the row's call, and its own number in there."""
        number = 0
        while row >= (count := len(self.calls[number].by_row(self.calls[number].ids))):
            number, row = number + 1, row - count
        return number, row

    def name_of(self, row: int) -> str:
        number, row = self.call_of(row)
        judged = self.calls[number].judged
        name = f"token {row}" if judged is None else f"row {int(judged.nonzero()[row])}"
        return f"{name} of call {number}" if len(self.calls) > 1 else name


def without_unwritten(output: Tensor) -> Tensor:
    """What a kernel never wrote, it left out."""
    return torch.where(unwritten_elements(output) & output.isnan(), 0, output.float())


def distances(got: Tensor, expected: Tensor) -> Tensor:
    """Each row's error, relative to the larger of the two. It is infinite if either has a NaN."""
    got, expected = got.double(), expected.double()
    size = torch.maximum(got.norm(dim=1), expected.norm(dim=1))
    return torch.where(size == 0, 0, (got - expected).norm(dim=1) / size).nan_to_num(torch.inf, torch.inf).float()


def rms(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def _spread(rows: Tensor, most: int) -> Tensor:
    return rows if len(rows) <= most else rows[torch.linspace(0, len(rows) - 1, most).round().long()]


def _best(left_over: dict[str, float]) -> str | None:
    """Two mistakes may give the same output, as do the next and the previous of two groups."""
    least = min(left_over.values(), default=0)
    return ", or ".join([cause for cause, left in left_over.items() if left <= 1.2 * least][:2]) or None
