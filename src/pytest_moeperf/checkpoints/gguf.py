"""A layer of a GGUF file."""

import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..core.errors import BadInput
from ..formats import nibbles
from ..models.gguf_file import read_gguf
from ..models.model import Model
from .reader import Reader, RouterTensors, matrix_shape, own_rows, refuse_unknown
from .stored import Blocks, E2m1, Floats, Stored, rescaled

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Arctic's `ffn_norm_exps` comes before the layer, and so is no part of it.
OF_EXPERTS = re.compile(r"ffn_(?!norm_)\w+_exps?\b|ffn_\w*post_exp")
# An input's scale is for kernels that quantize activations, and leaves the weights as they are.
PARTS = ("weight", "bias", "scale", "input_scale")


class GgufReader(Reader):
    def __init__(self, path: Path, layer: int | None) -> None:
        head = read_gguf(path)
        self._tensors, layers = head.tensors, head.experts()
        if not layers:
            raise BadInput("no tensor is named like the experts', such as blk.0.ffn_down_exps.weight")
        self.choose(layers, layer)
        self._fused = f"blk.{self.layer}.ffn_gate_up_exps.weight" in self._tensors
        known = {self._name(matrix, part) for matrix in ("gate", "up", "down") for part in PARTS}
        own = (name for name in self._tensors if name.startswith(f"blk.{self.layer}.") and OF_EXPERTS.search(name))
        refuse_unknown(set(own) - known)

    def has(self, matrix: str, bias: bool = False) -> bool:
        return self._name(matrix, "bias" if bias else "weight") in self._tensors

    def stored(self, matrix: str, expert: int, model: Model) -> Stored:
        stored = self._read(self._name(matrix), (model.experts, *matrix_shape(matrix, model, self._fused)), expert)
        if self._tensors[self._name(matrix)].type_name == "NVFP4":
            stored = _nvfp4(stored.data)
        if (scales := self._name(matrix, "scale")) in self._tensors:
            stored = rescaled(stored, self._read(scales, (model.experts,)).decode()[0, expert])
        return stored.of_rows(own_rows(matrix, model, self._fused))

    def bias(self, matrix: str, expert: int, model: Model) -> Tensor:
        shape = (model.experts, matrix_shape(matrix, model, self._fused)[0])
        return self._read(self._name(matrix, "bias"), shape).decode()[expert, own_rows(matrix, model, self._fused)]

    def tensor_name(self, matrix: str, expert: int) -> str:
        return self._name(matrix)

    def sample(self) -> Tensor:
        name = self._name("down")
        return self._read(name, self._tensors[name].shape, 0).data[:8]

    def router(self, model: Model) -> RouterTensors | None:
        def read(name: str, *shape: int) -> Tensor | None:
            full = f"blk.{self.layer}.{name}"
            return self._read(full, shape).decode().view(shape) if full in self._tensors else None

        matrix = read("ffn_gate_inp.weight", model.experts, model.hidden)
        if matrix is None or f"blk.{self.layer}.ffn_gate_tid2eid.weight" in self._tensors:
            return None
        bias, correction = (read(name, model.experts) for name in ("ffn_gate_inp.bias", "exp_probs_b.bias"))
        return RouterTensors(matrix, bias, correction, read("ffn_gate_inp.scale", model.hidden))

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


def _nvfp4(rows: Tensor) -> Stored:
    """A block has four scales and then four groups, each with its second half in the high nibbles."""
    scales, codes = rows.unflatten(1, (-1, 36)).split([4, 32], 2)
    data = nibbles.pack(nibbles.unpack(codes).unflatten(2, (4, 8, 2)).mT.flatten(1))
    # ggml's scales have no sign, and its code for NaN stands for zero.
    return E2m1(data, ((scales.flatten(1) & 0x7F) % 0x7F).view(torch.float8_e4m3fn), 16)
