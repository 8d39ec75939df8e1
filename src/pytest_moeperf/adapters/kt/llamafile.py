"""kt-kernel's path for GGUF weights, which it took from llamafile."""

from typing import Any, ClassVar

from pytest_moeperf import GGUF, Arithmetic, Case, Deployment, LayerWeights, Memory, Serving

from ..ggml import gguf_arithmetic
from .library import extension
from .moe import CLAMPS, KtLayer
from .pool import why_unsafe
from .serving import LLAMAFILE, serving_with

BF16_TYPE_ID = 30


class Llamafile(KtLayer):
    name = "kt.llamafile"
    formats = tuple(format.name for format in GGUF)
    # It has no matmul for the other types. It aborts on them in decode, and gives zeros in prefill.
    mixed_formats = (*formats, "q2_k", "q3_k", "q5_0", "iq1_s")
    features = (*KtLayer.features, *CLAMPS)
    runtime = "KTransformers with --kt-method LLAMAFILE"
    cpu_flags = ("avx2",)
    tunables: ClassVar = {"m_block": (16, 32, 64, 128), "group_min_len": (2, 10, 32)}
    # KTransformers serves with these values.
    m_block: ClassVar[int] = 32
    """The rows of a matrix in one task, when tokens go one by one."""
    group_min_len: ClassVar[int] = 10
    """From this many tokens on, they are grouped by expert."""

    def isa(self, case: Case, call: object) -> str:
        return self.build().replace("amx", "avx512_bf16")

    def names_used(self) -> list[str]:
        return [f"moe.MOE.{self.task}", "kvcache.ggml_type"]

    def unsupported(self, case: Case) -> str | None:
        if reason := self.why_not_driven(case):
            return reason
        if case.intermediate % 256 or case.intermediate < 256 * len(self.numa_nodes):
            return "it needs an intermediate width in multiples of 256, and one for each sub-pool"
        return why_unsafe(self.numa_nodes)

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return gguf_arithmetic(case)

    @classmethod
    def serving(cls, deployment: Deployment) -> Serving:
        return serving_with(LLAMAFILE, deployment)

    @classmethod
    def pool_width(cls, case: Case) -> int:
        return 256

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        activations = 16 * max(case.tokens, 256) * (case.top_k + 1) * (case.hidden + case.intermediate)
        return Memory(copy=weight_bytes, scratch=activations, keeps_source=False)

    def configured(self, config: Any, weights: LayerWeights) -> tuple[Any, object]:
        config.m_block, config.group_min_len = self.m_block, self.group_min_len
        config.max_len = config.group_max_len = self.max_tokens
        config.hidden_type = extension().kvcache.ggml_type(BF16_TYPE_ID)
        for name in ("gate", "up", "down"):
            matrices = getattr(weights, name)
            setattr(config, f"{name}_proj", matrices.data.data_ptr())
            setattr(config, f"{name}_type", extension().kvcache.ggml_type(matrices.format.type_id))
        return extension().moe.MOE(config), weights
