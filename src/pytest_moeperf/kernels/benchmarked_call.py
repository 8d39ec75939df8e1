"""The call that a test gives `moe_benchmark`. It may close over anything, so it runs inside pytest."""

import re
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.memory import Memory
from ..ops import Case
from .base import FEATURES, Call, Kernel
from .locations import Location
from .spec import KernelSpec
from .torch_base import TorchKernel


@dataclass(frozen=True)
class Part:
    """An argument that is the case's weights or batch, or lies within them."""

    path: tuple[str, ...]
    """Such as ("weights", "gate", "data")."""


@dataclass(frozen=True, eq=False)
class FunctionCall:
    """A call of a test's function, in the terms in which another process can make it."""

    home: Location | None
    """None if the function cannot be imported, as a lambda cannot."""
    arguments: tuple[object, ...]

    @classmethod
    def of(cls, function: object, arguments: Sequence[object], weights: object, batch: object) -> Self:
        parts = dict([*_parts(weights, ("weights",)), *_parts(batch, ("batch",))])
        return cls(Location.of(function), tuple(parts.get(id(value), value) for value in arguments))

    @property
    def fits_any_case(self) -> bool:
        """Any other tensor or number may have been derived from this very case."""
        return all(isinstance(value, Part | str | bool | torch.dtype | None) for value in self.arguments)


def _parts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[int, Part]]:
    if isinstance(value, Tensor) or is_dataclass(value):
        yield id(value), Part(path)
    for field in fields(value) if is_dataclass(value) else ():
        yield from _parts(getattr(value, field.name), (*path, field.name))


class Function(TorchKernel):
    function: Callable[[], object]
    call: FunctionCall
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


class ImportedFunction(Kernel):
    """The same function as an ordinary adapter, whose library is the function's module."""

    call: FunctionCall
    features = FEATURES

    def load(self, weights: object) -> None:
        self.weights = weights

    def bind(self, batch: object) -> Call:
        assert self.call.home is not None
        function = self.call.home.load()
        roots = {"weights": self.weights, "batch": batch}
        arguments = [
            reduce(getattr, value.path[1:], roots[value.path[0]]) if isinstance(value, Part) else value
            for value in self.call.arguments
        ]
        return lambda: function(*arguments)


def importable_spec(spec: KernelSpec) -> tuple[KernelSpec, bool] | str:
    """For a `function_spec`, one that a worker can run, and whether it takes other cases. Or why there is none."""
    parameters: dict[str, Any] = {name: value for name, value in spec.parameters if name != "function"}
    call: FunctionCall = parameters["call"]
    root = call.home and call.home.root
    if not (call.home and root):
        return "a script can import only a function that is defined at the top of a module"
    if not all(isinstance(value, Part | Tensor | int | float | str | torch.dtype | None) for value in call.arguments):
        return "a script can pass only tensors, numbers, strings, and the case's weights and batch"
    is_installed = str(root) in sysconfig.get_paths().values()
    parameters["requires"] = call.home.module
    imported = KernelSpec(ImportedFunction, tuple(parameters.items()), spec.process)
    return imported.with_process(build=None if is_installed else root), call.fits_any_case


def function_spec(function: Call, call: FunctionCall, title: str, case: Case, arithmetic: Arithmetic) -> KernelSpec:
    """`function` returns its output, or fills the `out` of the test's batch and returns None."""
    return KernelSpec(Function).with_parameters(
        name=f"function.{re.sub(r'[^A-Za-z0-9_]', '', title)}",
        operation=case.op,
        formats=(case.format,),
        arithmetic=arithmetic,
        function=staticmethod(function),
        call=call,
    )
