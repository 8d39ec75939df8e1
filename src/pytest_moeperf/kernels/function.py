"""An adapter around a test's own function, which runs inside pytest."""

import re
from collections.abc import Callable

from ..core.arithmetic import Arithmetic
from ..core.memory import Memory
from ..ops import Case
from .base import Call
from .spec import KernelSpec
from .torch_base import TorchKernel


class Function(TorchKernel):
    function: Callable[[], object]
    requires = ""

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        return Memory()

    def isa(self, case: Case, call: Call) -> str:
        """The function may use other libraries too, so this says whose instruction set it is."""
        return f"{super().isa(case, call)} (torch)"

    def load(self, weights: object) -> None:
        pass

    def bind(self, batch: object) -> Call:
        return self.function


def function_spec(function: Call, title: str, case: Case, arithmetic: Arithmetic) -> KernelSpec:
    """`function` returns its output, or fills the `out` of the test's batch and returns None."""
    return KernelSpec(Function).with_parameters(
        name=f"function.{re.sub(r'[^A-Za-z0-9_]', '', title)}",
        operation=case.op,
        formats=(case.format,),
        arithmetic=arithmetic,
        function=staticmethod(function),
    )
