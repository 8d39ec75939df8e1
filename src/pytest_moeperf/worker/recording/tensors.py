"""The tensors of a script: a variable for each piece of memory that the library gets, and what it held then."""

import inspect
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ..buffers import OUTPUT_BAND, Layout
from ..guards import checksum
from .program import NotRecordable, Program

# A tensor that takes no more characters than this is written out, since a reader may see the fault in a few ids.
MAX_LITERAL = 48


class Address(int):
    """What `data_ptr()` gave. It knows its tensor, since the address of an empty one is 0."""

    tensor: Tensor


@dataclass
class _Memory:
    tensor: Tensor
    hint: str
    is_output: bool = False
    name: str = ""
    """Empty until a statement refers to it."""
    checksum: int = 0
    """That of its contents at that time."""

    def holds(self, tensor: Tensor) -> bool:
        inner, outer = _addresses(tensor), _addresses(self.tensor)
        return tensor is self.tensor or (inner.start in outer and inner.stop <= outer.stop)


class Tensors:
    def __init__(self, program: Program, given: dict[str, Tensor]) -> None:
        """`given` has the suite's own tensors, by paths such as weights.gate.data."""
        self._program = program
        self._given = [_Memory(tensor, _hint(path), path.startswith("batch.out")) for path, tensor in given.items()]
        self._memories = list(self._given)
        self._addressed: list[Tensor] = []
        self._origins = {_start(memory.tensor): memory.hint for memory in self._given}
        """For each storage, the suite's tensors that it was computed from, after which its variable is named."""
        self.data: dict[str, Tensor] = {}

    def is_in_script(self, tensor: Tensor) -> bool:
        """From then on the library may write to it, so whatever else is done with it belongs in the script too."""
        return any(memory.name and _overlap(memory.tensor, tensor) for memory in self._memories)

    def changed_inputs(self) -> list[str]:
        inputs = [memory for memory in self._given if memory.name and not memory.is_output]
        return [memory.name for memory in inputs if checksum(memory.tensor.cpu()) != memory.checksum]

    def note_origin(self, result: object, operands: list[object]) -> None:
        sources = [_start(operand) for operand in operands if isinstance(operand, Tensor)]
        if isinstance(result, Tensor) and _start(result) not in sources:
            origins = dict.fromkeys(self._origins.get(source, "") for source in sources)
            self._origins[_start(result)] = "_".join(filter(None, origins))[:MAX_LITERAL]

    def address_of(self, tensor: Tensor, value: int) -> Address:
        address = Address(value)
        address.tensor = tensor
        self._addressed.append(tensor)
        return address

    def address_code(self, address: int, hint: str) -> str | None:
        """None for a number that is no address within a tensor."""
        if isinstance(address, Address):
            return f"{self.code(address.tensor, hint)}.data_ptr()"
        for tensor in self._addressed:
            if address in _addresses(tensor):
                return f"{self.code(tensor, hint)}.data_ptr() + {address - tensor.data_ptr()}"
        return None

    def code(self, tensor: Tensor, hint: str) -> str:
        memory = next((memory for memory in self._memories if memory.holds(tensor)), None)
        if memory is None:
            whole = tensor if tensor._base is None else tensor._base
            if self.is_in_script(whole):
                raise NotRecordable("its adapter gives the library tensors that overlap")
            memory = _Memory(whole, hint or _variable_of(whole) or self._origins.get(_start(whole)) or "tensor")
            self._memories.append(memory)
        if not memory.name:
            self._declare(memory)
        return _view_code(tensor, memory)

    def _declare(self, memory: _Memory) -> None:
        tensor, layout = memory.tensor.detach(), Layout.of(memory.tensor)
        name = memory.name = self._program.new_name(memory.hint)
        memory.checksum = checksum(tensor.cpu())
        if tensor.dtype in (torch.int64, torch.uint64) and self._holds_addresses(tensor):
            raise NotRecordable("its adapter keeps addresses in a tensor")
        is_dense = tensor.is_contiguous() and not layout.skew
        span = tensor.as_strided((layout.extent,), (1,)).cpu()
        contents = tensor.cpu() if is_dense else torch.cat([span.new_zeros(layout.skew), span])
        shape, comment = tuple(contents.shape), ""
        if memory.is_output and contents.is_floating_point() and contents.itemsize > 1:
            code = f"torch.full({shape}, torch.nan, dtype={tensor.dtype})"
        elif _is_short(contents):
            code = f"torch.tensor({contents.tolist()}, dtype={tensor.dtype})"
        else:
            self.data[name] = contents.clone(memory_format=torch.contiguous_format)
            code, comment = f'data["{name}"]', f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        if tensor.device.type != "cpu":
            code += f'.to("{tensor.device.type}")'
        code = f'placed("{name}", {code}, fill=0x{OUTPUT_BAND:X})' if memory.is_output else f'placed("{name}", {code})'
        if not is_dense:
            code += f"[{layout.skew}:].as_strided({layout.shape}, {layout.strides})"
        self._program.declare(name, code, comment)

    def _holds_addresses(self, tensor: Tensor) -> bool:
        values = tensor.view(torch.int64)
        ranges = [_addresses(other) for other in self._addressed]
        return any(((values >= addresses.start) & (values < addresses.stop)).any() for addresses in ranges)


def _is_short(tensor: Tensor) -> bool:
    if not 0 < tensor.numel() <= MAX_LITERAL or tensor.itemsize == 1:
        return False
    return bool(tensor.isfinite().all()) and len(str(tensor.tolist())) <= MAX_LITERAL


def _view_code(tensor: Tensor, memory: _Memory) -> str:
    whole, offset = memory.tensor, tensor.data_ptr() - memory.tensor.data_ptr()
    if (offset, tensor.dtype, tensor.shape, tensor.stride()) == (0, whole.dtype, whole.shape, whole.stride()):
        return memory.name
    code = f"{memory.name}.as_strided(({Layout.of(whole).extent},), (1,))"
    if whole.is_contiguous():
        code = f"{memory.name}.view(-1)"
    if tensor.dtype != whole.dtype:
        code += f".view({tensor.dtype})"
    if offset:
        code += f"[{offset // tensor.itemsize}:]"
    return f"{code}.as_strided({tuple(tensor.shape)}, {tensor.stride()})"


def _addresses(tensor: Tensor) -> range:
    return range(tensor.data_ptr(), tensor.data_ptr() + Layout.of(tensor).extent * tensor.itemsize)


def _start(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _overlap(first: Tensor, second: Tensor) -> bool:
    ours, theirs = _addresses(first), _addresses(second)
    return first is second or max(ours.start, theirs.start) < min(ours.stop, theirs.stop)


def _hint(path: str) -> str:
    return re.sub(r"^\w+\.|\.data$", "", path)


def _variable_of(tensor: Tensor) -> str:
    """What the adapter calls it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            for name, value in frame.f_locals.items():
                if value is tensor:
                    return str(name)
        frame = frame.f_back
    return ""
