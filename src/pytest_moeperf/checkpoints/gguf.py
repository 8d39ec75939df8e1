"""A layer of a GGUF file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..core.errors import BadInput
from ..models.gguf_file import EXPERTS, read_gguf
from ..models.model import Model
from .reader import Reader, matrix_shape, own_rows
from .stored import Blocks, Floats, Stored

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufReader(Reader):
    def __init__(self, path: Path, layer: int | None) -> None:
        self._tensors = read_gguf(path).tensors
        if not (layers := {int(found[1]) for name in self._tensors if (found := EXPERTS.fullmatch(name))}):
            raise BadInput("no tensor is named like the experts', such as blk.0.ffn_down_exps.weight")
        self.choose(layers, layer)
        self._fused = f"blk.{self.layer}.ffn_gate_up_exps.weight" in self._tensors

    def has(self, matrix: str, bias: bool = False) -> bool:
        return self._name(matrix, "bias" if bias else "weight") in self._tensors

    def stored(self, matrix: str, expert: int, model: Model) -> Stored:
        stored = self._read(self._name(matrix), (model.experts, *matrix_shape(matrix, model, self._fused)), expert)
        return stored.of_rows(own_rows(matrix, model, self._fused))

    def bias(self, matrix: str, expert: int, model: Model) -> Tensor:
        shape = (model.experts, matrix_shape(matrix, model, self._fused)[0])
        return self._read(self._name(matrix, "bias"), shape).decode()[expert, own_rows(matrix, model, self._fused)]

    def tensor_name(self, matrix: str, expert: int) -> str:
        return self._name(matrix)

    def sample(self) -> Tensor:
        name = self._name("down")
        return self._read(name, self._tensors[name].shape, 0).data[:8]

    def router(self, model: Model) -> tuple[Tensor, Tensor | None, Tensor | None] | None:
        def read(name: str, *shape: int) -> Tensor | None:
            full = f"blk.{self.layer}.{name}"
            return self._read(full, shape).decode().view(shape) if full in self._tensors else None

        if (matrix := read("ffn_gate_inp.weight", model.experts, model.hidden)) is None:
            return None
        return matrix, read("ffn_gate_inp.bias", model.experts), read("exp_probs_b.bias", model.experts)

    def _name(self, matrix: str, part: str = "weight") -> str:
        return f"blk.{self.layer}.ffn_{'gate_up' if self._fused and matrix != 'down' else matrix}_exps.{part}"

    def _read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Stored:
        """The bytes are read and not mapped, so that they are given back once they have been used."""
        if (tensor := self._tensors.get(name)) is None:
            raise BadInput(f"the checkpoint has no {name}")
        if tensor.shape != shape:
            raise BadInput(f"{name} is {[*tensor.shape]}, but the file's settings make it {[*shape]}")
        if tensor.offset + tensor.size > tensor.file.stat().st_size:
            raise BadInput(f"{tensor.file} is damaged, or not downloaded whole: it ends before {name} does")
        size = tensor.size // (1 if expert is None else shape[0])
        content = np.fromfile(tensor.file, np.uint8, size, offset=tensor.offset + size * (expert or 0))
        rows = torch.from_numpy(content).view(shape[-2] if len(shape) > 1 else 1, -1)
        if tensor.type_name in FLOATS:
            return Floats(rows.view(FLOATS[tensor.type_name]))
        try:
            Blocks(rows[:1], tensor.type_id).decode()
        except (NotImplementedError, ValueError) as error:
            raise BadInput(
                f"{name} is {tensor.type_name}, which the gguf package cannot decode here: {error}"
            ) from error
        return Blocks(rows, tensor.type_id)
