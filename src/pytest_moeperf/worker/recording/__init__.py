"""Writing down what an adapter does with its library, as Python statements that need no adapter.

`imports` hands the adapter proxies in place of the library's modules, `recorder` turns each use of one into a
statement, and `tensors` names the memory that those statements refer to.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...kernels.base import Kernel
from ..trees import named_tensors
from .imports import LibraryImports
from .program import NotRecordable, Program
from .recorder import Recorder
from .tensors import Tensors


@dataclass(frozen=True)
class Recording:
    imports: list[str]
    declarations: list[str]
    """These make the tensors, from literals or from `data`."""
    calls: list[str]
    data: dict[str, Tensor]
    outputs: list[str]
    """An expression for each tensor of the output."""
    changed_inputs: list[str]
    """The variables of the suite's inputs and weights that the library wrote to."""
    raised: str
    """The name of the exception that the library raised, if it did."""


def record(kernel: Kernel, weights: Any, batch: Any, dry_run: bool) -> Recording | str:
    """Load the kernel and make one call. Returns the reason if the statements could not do the same.

    A dry run makes no call of the library, and so gets past a crash.
    """
    program = Program()
    tensors = Tensors(program, named_tensors(weights, "weights") | named_tensors(batch, "batch"))
    recorder = Recorder(program, tensors, dry_run)
    imports = LibraryImports(type(kernel), recorder)
    try:
        with imports.proxied(), recorder.watching_torch():
            kernel.load(weights)
            result = kernel.bind(batch)()
        outputs = recorder.outputs(result, batch.out)
    except NotRecordable as error:
        return str(error)
    declarations, calls = program.needed_for(outputs)
    data = {name: tensor for name, tensor in tensors.data.items() if name in program.used}
    changed_inputs = tensors.changed_inputs()
    return Recording(imports.statements(calls), declarations, calls, data, outputs, changed_inputs, recorder.raised)
