"""AMD's zentorch. Only its compiled operators are loaded, since importing the package changes torch's compiler."""

import weakref
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytest_moeperf import Arithmetic, Call, Case, LayerBatch, LayerWeights, Memory, bind_dense, gate_and_up

from ..vllm.library import FEATURES, ServedByVllm, layer_call, why_not_this_layer

# It knows weights by their address, so memory that it has seen must never be handed out again.
_NEVER_FREED: list[object] = []
_OF_DROPPED_LAYERS: weakref.WeakKeyDictionary[LayerWeights, list[Tensor]] = weakref.WeakKeyDictionary()


def _file() -> Path | None:
    return Path(spec.origin).with_name("libzentorch.so") if (spec := find_spec("zentorch")) and spec.origin else None


@cache
def _operators() -> Any:
    torch.ops.load_library(str(_file()))
    return torch.ops.zentorch


class FusedMoe(ServedByVllm):
    name, runtime = "zentorch.fused_moe", "vLLM's CPU backend, with zentorch installed"
    formats = ("bf16", "int8")
    features = FEATURES
    input_dtypes: ClassVar = {"ids": torch.int32}
    # vLLM, its one caller, uses it on no lesser CPU.
    cpu_flags = ("avx512_bf16",)
    install = "pip install --no-deps zentorch==2.13.0.2, whose version starts with torch's"

    def why_missing(self) -> str | None:
        if _file() is None:
            return "zentorch is not installed"
        if self.version().split(".")[:2] != torch.__version__.split(".")[:2]:
            return f"zentorch {self.version()} is not built for torch {torch.__version__}"
        return None if hasattr(_operators(), "zentorch_fused_moe") else f"zentorch {self.version()} has no fused_moe"

    def library_files(self) -> tuple[str, ...]:
        return (str(_file()),)

    def version(self) -> str:
        return version("zentorch")

    def build(self) -> str:
        return "avx512_bf16"

    def unsupported(self, case: Case) -> str | None:
        return why_not_this_layer(case) if case.tokens else "it refuses an empty batch"

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return Arithmetic(activations="int8" if case.format == "int8" else None)

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        activations = 12 * case.tokens * case.top_k * (case.hidden + case.intermediate)
        # It keeps a repacked copy beside the one that it is given.
        return Memory(copy=2 * weight_bytes, scratch=activations, keeps_source=False)

    def load(self, weights: LayerWeights) -> None:
        # It rearranges the weights where they lie, so it gets copies.
        inward, down = gate_and_up(weights, weights.layer.activation == "swiglu_oai"), weights.down
        copies = [inward.data, down.data.clone()]
        # Weights that were updated in place are updated in place for the library too.
        if earlier := _OF_DROPPED_LAYERS.pop(weights, None):
            copies = [old.copy_(new) for old, new in zip(earlier, copies, strict=True)]
        weakref.finalize(self, _OF_DROPPED_LAYERS.__setitem__, weights, copies)
        self._layer = weights.layer
        self._weights = (*copies, inward.bias, down.bias if down.bias is None else down.bias.clone())
        self._scales = [part.scales[..., 0].clone() for part in (inward, down) if part.scales is not None]
        _NEVER_FREED.append([*self._weights, *self._scales])

    def bind(self, batch: LayerBatch) -> Call:
        return bind_dense(batch, self._bound)

    def _bound(self, batch: LayerBatch) -> Call:
        return layer_call(_operators().zentorch_fused_moe.default, batch, self._layer, self._weights, *self._scales)


KERNELS = [FusedMoe]
