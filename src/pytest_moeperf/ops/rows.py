"""What the references of all floating-point operations share."""

from abc import abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from ..arithmetic import Arithmetic
from ..verdict import Expected, Verdict, judge
from .base import Reference
from .emulation import Emulation


class RowReference(Reference):
    """Outputs are rows, and those of all the calls are judged together."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._expected: dict[Arithmetic, Expected] = {}

    @abstractmethod
    def compute(self, emulation: Emulation) -> Expected: ...

    def expected(self, arithmetic: Arithmetic) -> Expected:
        if arithmetic not in self._expected:
            self._expected[arithmetic] = self.compute(Emulation(arithmetic, self._dtype))
        return self._expected[arithmetic]

    def prepare(self, arithmetic: Arithmetic) -> Expected:
        return self.expected(arithmetic)

    def judge(self, outputs: Iterable[Tensor], arithmetic: Arithmetic, first: int = 0) -> Verdict:
        return judge(torch.cat(list(outputs)), self.expected(arithmetic).from_call(first))

    def first_exact(self) -> Tensor:
        expected = self.expected(Arithmetic())
        return expected.exact[: expected.calls[0]].clone()
