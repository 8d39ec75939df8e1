"""What the references of all floating-point operations share."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from .base import Reference
from .rounding import Emulation
from .verdict import Expected, Verdict, judge, row_noise


@dataclass(eq=False)
class RowReference(Reference):
    """Outputs are rows, and those of all the calls are judged together."""

    _expected: dict[Arithmetic, Expected] = field(default_factory=dict, init=False)

    @abstractmethod
    def compute(self, emulation: Emulation) -> Expected: ...

    def expected(self, arithmetic: Arithmetic) -> Expected:
        if arithmetic not in self._expected:
            expected = self.compute(Emulation(arithmetic, self.batches[0].out.dtype))
            self._expected[arithmetic] = replace(expected, is_coarse=arithmetic.is_coarse)
        return self._expected[arithmetic]

    def prepare(self, arithmetic: Arithmetic) -> Expected:
        return self.expected(arithmetic)

    def judge(self, outputs: Iterable[Tensor], arithmetic: Arithmetic, first: int = 0) -> Verdict:
        return judge(torch.cat(list(outputs)), self.expected(arithmetic).from_call(first))

    def noise(self, arithmetic: Arithmetic) -> Tensor:
        return row_noise(self.expected(arithmetic))

    def first_exact(self) -> Tensor:
        expected = self.expected(Arithmetic())
        return expected.exact[: expected.calls[0]].clone()
