"""transformers' experts, in each of the implementations that a model can be loaded with."""

from types import SimpleNamespace
from typing import ClassVar

import torch
from torch import Tensor

from pytest_moeperf import Arithmetic, Call, Case, LayerBatch, LayerWeights, Memory, gate_and_up

from .base import Transformers, module_of
from .router import Routers

# For each activation, a family whose experts have it, and the function that its config names.
FAMILIES = {
    "silu": ("qwen3_moe", "Qwen3MoeExperts", "silu"),
    "gelu": ("qwen3_moe", "Qwen3MoeExperts", "gelu"),
    "gelu_tanh": ("qwen3_moe", "Qwen3MoeExperts", "gelu_pytorch_tanh"),
    "relu2": ("nemotron_h", "NemotronHExperts", "relu2"),
    "ungated_gelu": ("nemotron_h", "NemotronHExperts", "gelu"),
    "clamped_silu": ("deepseek_v4", "DeepseekV4Experts", "silu"),
    "swiglu_oai": ("gpt_oss", "GptOssExperts", "silu"),
    "soft_caps": ("inkling2", "Inkling2Experts", "silu"),
}


class _Experts(Transformers):
    formats = ("bf16",)
    features = (*list(FAMILIES)[1:], "biases", "skipped_ids")
    implementation: ClassVar[str]

    def unsupported(self, case: Case) -> str | None:
        if self.implementation == "grouped_mm" and (case.hidden % 8 or case.intermediate % 8):
            return "it needs widths in multiples of 8"
        layer = case.description
        if layer.biases != (layer.activation == "swiglu_oai"):
            return "its experts have biases and swiglu_oai only together, as in gpt-oss"
        if layer.activation == "soft_caps" and not (layer.limit and layer.up_limit):
            return "it needs both soft caps"
        try:
            module_of(family := FAMILIES[layer.activation][0])
        except ModuleNotFoundError:
            return f"transformers {self.version()} has no {family}, whose experts have {layer.activation}"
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
        layer, (family, name, function) = weights.layer, FAMILIES[weights.layer.activation]
        fields = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), weights.experts)
        fields |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), weights.intermediate)
        config = SimpleNamespace(
            **fields,
            **dict.fromkeys(("hidden_act", "mlp_hidden_act"), function),
            **dict.fromkeys(("swiglu_limit", "mlp_gate_softcap"), layer.limit),
            mlp_up_softcap=layer.up_limit,
            swiglu_alpha=layer.alpha,
            hidden_size=weights.hidden,
            moe_latent_size=None,
            _experts_implementation=self.implementation,
        )
        with torch.device("meta"):
            self.experts = getattr(module_of(family), name)(config).requires_grad_(False)
        inward, down = gate_and_up(weights, interleaved=layer.biases), weights.down
        tensors = {"gate_up_proj" if layer.gated else "up_proj": inward.data, "down_proj": down.data.clone()}
        if inward.bias is not None and down.bias is not None:
            tensors = {name: tensor.mT.contiguous() for name, tensor in tensors.items()}
            tensors |= {"gate_up_proj_bias": inward.bias, "down_proj_bias": down.bias.clone()}
        self.experts.load_state_dict(tensors, assign=True)

    def bind(self, batch: LayerBatch) -> Call:
        experts, past_end = self.experts, int(self.experts.num_experts)

        def skipped() -> Tensor:
            return batch.ids.lt(0) | batch.ids.ge(past_end)

        # As under its expert parallelism, another rank's expert gets the id past the end, and the weight 0.
        def on_one_rank() -> object:
            absent, experts._is_expert_parallel = skipped(), True
            output = experts(
                batch.x, batch.ids.masked_fill(absent, past_end), batch.routing_weights.masked_fill(absent, 0)
            )
            experts._is_expert_parallel = False
            return output

        return on_one_rank if skipped().any() else lambda: experts(batch.x, batch.ids, batch.routing_weights)


KERNELS: list[object] = [
    (
        _Experts,
        {
            "name": f"transformers.{name}",
            "implementation": name,
            "runtime": f"transformers with experts_implementation={name!r}",
        },
    )
    for name in ("eager", "grouped_mm", "batched_mm")
]
KERNELS.append(Routers)
