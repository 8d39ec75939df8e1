"""Driving one of kt-kernel's MoE classes, as a layer or to export an expert's weights."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytest_moeperf import (
    UNKNOWN,
    Arithmetic,
    Call,
    Case,
    Deployment,
    ExportBatch,
    Kernel,
    LayerBatch,
    LayerWeights,
    Matrices,
    Memory,
    Serving,
    bind_dense,
    format_of,
)

from .classes import KtClass
from .library import MODULE, extension, first_lacking
from .pool import shared_pool, why_unsafe

# Its Python wrapper refuses a limit for any other format.
CLAMPS, CLAMPING_FORMATS = ("clamped_silu", "swiglu_oai"), ("fp8_block", "mxfp4", "mxfp8")
CLAMPING_FIELDS = ("moe.MOEConfig.swiglu_limit", "moe.MOEConfig.swiglu_alpha")
ALWAYS_USED = ("WorkerPoolConfig", "CPUInfer.backend_", "moe.MOEConfig.pool", "moe.MOEConfig.max_len")

SCRIPT_IMPORT = """\
try:
    import kt_kernel_ext  # A cmake build folder that is on PYTHONPATH has this.
except ModuleNotFoundError:
    from kt_kernel import kt_kernel_ext"""


class Kt(Kernel):
    kt_class: ClassVar[KtClass]
    task = "forward_task"
    requires = MODULE
    install = "pip install --no-deps kt-kernel==0.7.2 (x86-64 Linux only)"
    script_import = SCRIPT_IMPORT
    preloads = ("gguf", "safetensors")
    amx_cpu_flags = ("avx512_bf16", "avx512_vnni", "avx512vbmi")
    amx_environment: ClassVar = {"KT_KERNEL_CPU_VARIANT": "amx"}

    def build(self) -> str:
        return str(getattr(import_module(MODULE), "__cpu_variant__", UNKNOWN))

    def isa(self, case: Case, call: Call) -> str:
        if self.kt_class.name.startswith("AVX"):
            return "avx_vnni" if "VNNI" in self.kt_class.name else "avx2"
        on_tiles = self.kt_class.tiles and case.op == "layer" and case.tokens > 4 * case.experts // case.top_k
        return "avx512_bf16" if self.build() == "amx" and not on_tiles else self.build()

    def names_used(self) -> list[str]:
        """What the adapter uses of the extension, besides what every class needs."""
        layer = f"moe.{self.kt_class.name}_MOE"
        quantization = [f"QuantConfig.{field}" for field in ("bits", "group_size", "zero_point", "per_channel")]
        return [layer, f"{layer}.{self.task}", *quantization]

    def why_not_driven(self, case: Case) -> str | None:
        """Releases differ in what they offer, and so do the builds of one release."""
        clamping = CLAMPING_FIELDS if case.description.features else ()
        if name := first_lacking([*ALWAYS_USED, *self.names_used(), *clamping]):
            return f"this {self.build()} build of kt-kernel has no {name}, which the adapter needs"
        return None

    def unsupported(self, case: Case) -> str | None:
        if reason := self.why_not_driven(case):
            return reason
        weight_format, pools = format_of(case), len(self.numa_nodes)
        step = 1 if "short_blocks" in self.features and pools == 1 else max(self.kt_class.multiple, weight_format.group)
        if case.hidden % step or case.intermediate % (step * pools):
            return f"it needs widths in multiples of {step}" + (f" in each of {pools} sub-pools" if pools > 1 else "")
        return why_unsafe(self.numa_nodes)

    @classmethod
    def arithmetic_for(cls, case: Case) -> Arithmetic:
        return cls.kt_class.arithmetic(format_of(case).group, case.plan.pools)

    @classmethod
    def pool_width(cls, case: Case) -> int:
        # Some classes accept narrower slices than this, and then crash.
        return max(cls.kt_class.multiple, format_of(case).group, 32)

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        # Loading slices everything for the sub-pools first. The quantizers also need a bf16 layer to slice.
        bf16_bytes = 6 * case.experts * case.hidden * case.intermediate
        staging = 2 * bf16_bytes if cls.kt_class.at_load else weight_bytes
        activations = 16 * (case.tokens * case.top_k + 32 * case.experts) * (case.hidden + case.intermediate)
        # Some classes widen their scales to float32.
        return Memory(copy=weight_bytes * 9 // 8, scratch=max(staging, activations), keeps_source=False)

    def load(self, weights: LayerWeights) -> None:
        self.pool = shared_pool(self.threads, self.numa_nodes)
        config = extension().moe.MOEConfig(weights.experts, weights.top_k, weights.hidden, weights.intermediate)
        config.pool = self.pool.backend_
        if weights.layer.features:
            config.swiglu_limit = weights.layer.limit
            config.swiglu_alpha = weights.layer.alpha if weights.layer.activation == "swiglu_oai" else 0
        self.moe, _sources = self.configured(config, weights)
        self.expert_map = weights.expert_map
        self.top_k = weights.top_k
        self.run(self.moe.load_weights_task(self.expert_map.data_ptr()))()

    def configured(self, config: Any, weights: LayerWeights) -> tuple[Any, object]:
        """The library's layer, and the tensors that must stay alive until it has loaded them."""
        config.max_len = self._max_len(weights)
        config.quant_config.bits = self.kt_class.bits
        config.quant_config.group_size = weights.gate.format.group
        config.quant_config.zero_point = self.kt_class.zero_point
        config.quant_config.per_channel = self.kt_class.per_channel
        sources = {}
        for name in ("gate", "up", "down"):
            matrices: Matrices = getattr(weights, name)
            sources[f"{name}_proj"] = _as_bf16(matrices) if self.kt_class.at_load else matrices.data
            if matrices.scales is not None and not self.kt_class.at_load:
                sources[f"{name}_scale"] = matrices.scales
        for field, tensor in sources.items():
            setattr(config, field, tensor.data_ptr())
        return getattr(extension().moe, f"{self.kt_class.name}_MOE")(config), sources

    def run(self, task: object, *keep_alive: Tensor) -> Call:
        submit, sync = self.pool.submit, self.pool.sync

        # The task holds bare addresses, so the call holds the tensors.
        def call(_tensors: tuple[Tensor, ...] = keep_alive) -> None:
            submit(task)
            sync()

        return call

    def _max_len(self, weights: LayerWeights) -> int:
        """The quantizers take only multiples of 32. KGroup needs (max_len * k + E) * width to divide by 512."""
        if self.kt_class.at_load:
            return -(-self.max_tokens // 32) * 32
        share = weights.intermediate // len(self.numa_nodes)
        rows = (length * weights.top_k + weights.experts for length in range(self.max_tokens, self.max_tokens + 16))
        aligned = (n for n, count in enumerate(rows) if not (count * weights.hidden | count * share) % 512)
        return self.max_tokens + next(aligned, 0)


def _as_bf16(matrices: Matrices) -> Tensor:
    layer = torch.empty(len(matrices.data), matrices.rows, matrices.columns, dtype=torch.bfloat16)

    def fill(expert: int) -> None:
        for rows in matrices.row_ranges():
            layer[expert, rows] = matrices.format.decode(matrices.encoded_rows(expert, rows))

    # This takes longer than the library's own loading, and its spare core is idle meanwhile.
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(fill, range(len(layer))))
    return layer


class KtLayer(Kt):
    features: ClassVar[tuple[str, ...]] = ("expert_map", "skipped_ids", "sub_pools")

    @classmethod
    def serving(cls, deployment: Deployment) -> Serving | None:
        return cls.kt_class.serving(deployment)

    def bind(self, batch: LayerBatch) -> Call:
        return bind_dense(batch, self._forward)

    def _forward(self, batch: LayerBatch) -> Call:
        tokens = torch.tensor([len(batch.x)], dtype=torch.int32)
        buffers = (batch.ids, batch.routing_weights, batch.x, batch.out)
        task = self.moe.forward_task(tokens.data_ptr(), self.top_k, *(buffer.data_ptr() for buffer in buffers), False)
        return self.run(task, tokens, *buffers)


class KtExport(Kt):
    operation = "export"
    task = "write_weight_scale_to_buffer_task"
    features = ("expert_map", "sub_pools")

    def bind(self, batch: ExportBatch) -> Call:
        def addresses(name: str) -> list[int]:
            buffers = [getattr(rank, name) for rank in batch.out]
            return [0 if buffer is None else buffer.data_ptr() for buffer in buffers]

        task = self.moe.write_weight_scale_to_buffer_task(
            gpu_tp_count=len(batch.out),
            expert_id=batch.expert,
            w13_weight_ptrs=addresses("w13"),
            w13_scale_ptrs=addresses("w13_scales"),
            w2_weight_ptrs=addresses("w2"),
            w2_scale_ptrs=addresses("w2_scales"),
        )
        return self.run(task)
