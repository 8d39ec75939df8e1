"""transformers' experts, in each of the implementations that a model can be loaded with."""

from typing import ClassVar

import torch

from ..arithmetic import Arithmetic
from ..memory import Memory
from ..ops.case import Case
from ..ops.layer import LayerBatch
from ..ops.weights import LayerWeights
from .base import Call
from .spec import KernelSpec
from .torch_base import TorchKernel


class _Experts(TorchKernel):
    requires = "transformers"
    install = "pip install 'transformers>=5'"
    formats = ("bf16",)
    implementation: ClassVar[str]

    def why_missing(self) -> str | None:
        return f"transformers {self.version()} is too old" if int(self.version().partition(".")[0]) < 5 else None

    def unsupported(self, case: Case) -> str | None:
        if self.implementation == "grouped_mm" and (case.hidden % 8 or case.intermediate % 8):
            return "it needs widths in multiples of 8"
        return None

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return Arithmetic(rounded_total=cls.implementation == "eager")

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        slots, scratch = case.tokens * case.top_k, super().memory(case, weight_bytes).scratch
        # One implementation copies an expert's weights for every slot, and another marks each slot for every expert.
        per_slot = {"batched_mm": weight_bytes // case.experts, "eager": 16 * case.experts}.get(cls.implementation, 0)
        return Memory(copy=weight_bytes, scratch=scratch + slots * per_slot, keeps_source=False)

    def load(self, weights: LayerWeights) -> None:
        # Qwen3's experts are the plain ones, which Mixtral, DeepSeek and most other families repeat.
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

        config = Qwen3MoeConfig(
            num_experts=weights.experts,
            hidden_size=weights.hidden,
            moe_intermediate_size=weights.intermediate,
            experts_implementation=self.implementation,
        )
        with torch.device("meta"):
            self.experts = Qwen3MoeExperts(config).requires_grad_(False)
        gate_up = torch.cat([weights.gate.data, weights.up.data], 1)
        self.experts.load_state_dict({"gate_up_proj": gate_up, "down_proj": weights.down.data.clone()}, assign=True)

    def bind(self, batch: LayerBatch) -> Call:
        return lambda: self.experts(batch.x, batch.ids, batch.routing_weights)


KERNELS = [
    KernelSpec(_Experts).with_parameters(name=f"transformers.{name}", implementation=name)
    for name in ("eager", "grouped_mm", "batched_mm")
]
