"""A real layer's matrices, in any weight format."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import torch
from torch import Tensor

from ..core.errors import BadInput
from ..formats import MATRICES, get_format, mix_of
from ..formats.base import EncodedRows, Format
from ..formats.fp4 import Nvfp4
from ..formats.fp8 import Fp8Tensor
from ..formats.gguf import GGUF, RARER_GGUF
from ..formats.matrices import Matrices
from ..models.config import read_config, read_shape
from ..models.files import ModelFiles, Source
from ..models.gguf_file import is_gguf
from ..models.model import Model
from .gguf import GgufReader
from .layout import SafetensorsReader
from .reader import Reader, matrix_shape
from .router import RealRouter
from .stored import Floats, Rescaled, Scaled, Stored

# What a config's activation means in a layer whose experts have no gate.
UNGATED = {"relu2": "relu2", "gelu": "ungated_gelu", "ungated_gelu": "ungated_gelu"}
UNFINISHED = "is the file an unfinished download?"
# The first few rows of a sound matrix show that it is not empty, so little needs decoding.
ROWS_AT_ONCE = 128


class RealLayer:
    def __init__(self, files: ModelFiles, layer: int | None) -> None:
        self._files, config = files, files.config()
        read_shape(config)
        reader: Reader = GgufReader(Path(files.location), layer) if is_gguf(config) else SafetensorsReader(files, layer)
        self._reader, self.layer, self.layers = reader, reader.layer, reader.layers
        self._global_scales: dict[tuple[str, int], float] = {}
        self._tensor_scales: dict[tuple[str, int], float] = {}
        model = read_config(config, self.layer)
        if not reader.has("gate") and model.activation not in UNGATED:
            raise BadInput(
                f"there is no gate beside {reader.tensor_name('up', 0)}, though {model.activation} needs one"
            )
        if reader.has("gate") and model.activation == "relu2":
            model = replace(model, activation="gated_relu2")
        if reader.has("gate") and model.activation == "ungated_gelu":
            raise BadInput(
                f"the config says that the experts have no gate, but there is {reader.tensor_name('gate', 0)}"
            )
        self._names = [name for name in ("gate", "up", "down") if reader.has(name) or name != "gate"]
        with_bias = [name for name in self._names if reader.has(name, bias=True)]
        self.model: Model = replace(
            model,
            name=f"{files.name}_L{self.layer}",
            activation=model.activation if reader.has("gate") else UNGATED[model.activation],
            # GPTQ's and AWQ's tools often write biases that are all zero.
            biases=any(reader.bias(name, expert, model).any() for name in with_bias for expert in range(model.experts)),
        )
        # A file that is cut short, unfinished or inconsistent is reported now, and not from inside every test.
        for name in self._names:
            # A real model may have a dead expert here and there, but a download leaves all the last ones empty.
            if all(self._is_zero(name, expert) for expert in range(model.experts)[:-3:-1]):
                raise BadInput(f"{reader.tensor_name(name, model.experts - 1)} ends in experts of zeros; {UNFINISHED}")
        if router := reader.router(model):
            if not all(tensor.float().isfinite().all() for tensor in router if tensor is not None):
                raise BadInput(f"the router of layer {self.layer} holds NaN or infinity")
            if not router[0].float().any():
                raise BadInput(f"the router of layer {self.layer} is all zeros; {UNFINISHED}")

    @cached_property
    def source(self) -> Source:
        sample = self._reader.sample().contiguous().view(torch.uint8)
        fingerprint = hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:12]
        return Source(self._files, self.layer, fingerprint, has_router=self._reader.router(self.model) is not None)

    @cached_property
    def router(self) -> RealRouter:
        tensors = self._reader.router(self.model)
        assert tensors is not None
        return RealRouter(self.model.facts.router_with(bias=tensors[2] is not None), tensors)

    def bias(self, name: str, expert: int) -> Tensor:
        if not (bias := self._reader.bias(name, expert, self.model)).isfinite().all():
            raise BadInput(f"the bias of {self._reader.tensor_name(name, expert)} holds NaN or infinity")
        return bias

    def values(self, name: str, matrices: Matrices, expert: int) -> Iterator[Tensor]:
        """The matrix as the checkpoint has it, in float32, a few rows at a time."""
        return (values for _, values in self._parts(name, matrices, expert))

    def encoded(self, name: str, matrices: Matrices, expert: int) -> Iterator[EncodedRows]:
        """In the format of `matrices`. The stored codes go in unchanged wherever it can hold them."""
        wanted = matrices.format
        for stored, values in self._parts(name, matrices, expert):
            if isinstance(wanted, Fp8Tensor):
                # Under the stored scale, this gives the stored codes.
                yield wanted.quantize_with(values, self._shared_scale(name, expert))
            elif stored.fits(wanted):
                yield stored.codes(wanted, matrices.columns)
            else:
                unit = self.global_scale(name, expert) if isinstance(wanted, Nvfp4) else 1
                yield wanted.quantize_real(values.div_(unit))

    def global_scale(self, name: str, expert: int) -> float:
        """NVFP4's scale for the whole matrix: the stored one, or that which ModelOpt would choose."""
        if (name, expert) not in self._global_scales:
            stored = self._reader.stored(name, expert, self.model)
            if stored.fits(get_format("nvfp4")):
                scale = float(stored.factors[0]) if isinstance(stored, Rescaled) else 1
            else:
                scale = float(stored.decode().abs_().max()) / Nvfp4.largest or 1
            self._global_scales[name, expert] = scale
        return self._global_scales[name, expert]

    def _shared_scale(self, name: str, expert: int) -> float:
        """For fp8_tensor. Gate and up get the larger of their scales, as when vLLM or SGLang loads them."""
        sharing = [other for other in self._names if (other == "down") == (name == "down")]
        return max(self._tensor_scale(other, expert) for other in sharing) or 1

    def _tensor_scale(self, name: str, expert: int) -> float:
        if (name, expert) not in self._tensor_scales:
            stored = self._reader.stored(name, expert, self.model)
            if isinstance(stored, Scaled) and stored.fits(Fp8Tensor()):
                scale = stored.scales[0, 0]
            else:
                scale = stored.decode().abs_().max() / Fp8Tensor.largest
            self._tensor_scales[name, expert] = float(scale)
        return self._tensor_scales[name, expert]

    @cached_property
    def stored_format(self) -> str:
        """The GGUF format, or the mix of them, that holds all the matrices as they are. Otherwise it is empty."""
        stored = [self._reader.stored(name if name in self._names else "up", 0, self.model) for name in MATRICES]
        names = [next((fmt.name for fmt in (*GGUF, *RARER_GGUF) if matrix.fits(fmt)), "") for matrix in stored]
        return mix_of(names) if all(names) else ""

    def treatment(self, *formats: Format) -> str:
        """What was done to the stored weights to get them into this format, or into those of gate, up and down."""

        def of(name: str) -> str:
            stored, wanted = self._reader.stored(name, 0, self.model), formats[MATRICES.index(name) % len(formats)]
            is_rescaled = isinstance(wanted, Fp8Tensor) and self._tensor_scale(name, 0) != self._shared_scale(name, 0)
            if stored.fits(wanted) and not is_rescaled:
                return "as stored"
            if wanted.data_dtype in (torch.bfloat16, torch.float16, torch.float32):
                return "cast" if isinstance(stored, Floats) else "decoded"
            return "quantized" if isinstance(stored, Floats) else "requantized"

        values = set(map(of, self._names))
        return values.pop() if len(values) == 1 else f"partly {max(values)}"

    def _parts(self, name: str, matrices: Matrices, expert: int) -> Iterator[tuple[Stored, Tensor]]:
        """Some rows of the first tensor-parallel rank, as they are stored and decoded."""
        whole = self._reader.stored(name, expert, self.model)
        for rows in matrices.row_ranges():
            values = (stored := whole.of_rows(rows)).decode()[:, : matrices.columns].contiguous()
            if not values.isfinite().all():
                raise BadInput(f"{self._reader.tensor_name(name, expert)} holds NaN or infinity in expert {expert}")
            yield stored, values

    def _is_zero(self, name: str, expert: int) -> bool:
        whole, rows = self._reader.stored(name, expert, self.model), matrix_shape(name, self.model, fused=False)[0]
        chunks = (
            whole.of_rows(slice(start, min(start + ROWS_AT_ONCE, rows))) for start in range(0, rows, ROWS_AT_ONCE)
        )
        return not any(chunk.decode().any() for chunk in chunks)


@cache
def real_layer(source: Source) -> RealLayer:
    return RealLayer(source.files, source.layer)
