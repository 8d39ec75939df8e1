"""An adapter around a test's own function, which runs inside pytest."""

import re
from collections.abc import Callable

from torch import Tensor

from ..arithmetic import Arithmetic
from ..memory import Memory
from ..ops import Case
from .base import Call, Kernel
from .spec import KernelSpec


class Function(Kernel):
    function: Call
    own_output: Callable[[], Tensor]

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        return Memory()

    def load(self, weights: object) -> None:
        pass

    def bind(self, batch: object) -> Call:
        function, out = self.function, self.own_output()
        return function if function() is not None else lambda: (function(), out)[1]


def function_spec(function: Call, title: str, out: Tensor, case: Case, arithmetic: Arithmetic) -> KernelSpec:
    """`function` returns its output, or fills `out` and returns None."""
    return KernelSpec(Function).with_parameters(
        name=f"function.{re.sub(r'[^A-Za-z0-9_]', '', title)}",
        operation=case.op,
        formats=(case.format,),
        arithmetic=arithmetic,
        function=staticmethod(function),
        own_output=staticmethod(lambda: out),
    )
