"""An adapter around a test's own function, which runs inside pytest."""

import re
from collections.abc import Callable

from torch import Tensor

from ..arithmetic import Arithmetic
from ..cases.case import Case
from ..cases.memory import Memory
from .base import Call, Kernel


def adapter_for(
    function: Callable[[], object], title: str, out: Tensor, case: Case, rounding: Arithmetic
) -> type[Kernel]:
    """`function` returns its output, or fills `out` and returns None."""

    class Function(Kernel):
        name = f"function.{re.sub(r'[^A-Za-z0-9_]', '', title)}"
        operation = case.op
        formats = (case.format,)
        arithmetic = rounding

        @classmethod
        def memory(cls, case: Case, weight_bytes: int) -> Memory:
            return Memory()

        def load(self, weights: object) -> None:
            pass

        def bind(self, batch: object) -> Call:
            return function if function() is not None else lambda: (function(), out)[1]

    # Adapters are found by name.
    globals()[Function.__name__] = Function
    return Function
