"""FlashInfer's masked grouped GEMM on NVFP4, and the layout that it takes."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from pytest_moeperf import Arithmetic, Call, Case, GemmWeights, GroupedBatch, Kernel, Memory, Needs, ptx

from .emulated import emulate_flashinfer

NVFP4 = {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "c_dtype": "bfloat16", "sf_vec_size": 16}


def swizzle_scales(scales: Tensor) -> Tensor:
    """[groups, rows, blocks], stored in tiles of 128 x 4 and viewed as (32, 4, row tiles, 4, block tiles, groups)."""
    groups, rows, blocks = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -blocks % 4, 0, -rows % 128))
    tiles = padded.view(groups, padded.shape[1] // 128, 4, 32, -1, 4).permute(0, 1, 4, 3, 2, 5).contiguous()
    return tiles.view(scales.dtype).permute(3, 4, 1, 5, 2, 0)


class MaskedNvfp4(Kernel):
    """Calls a function with FlashInfer's signature."""

    operation = "grouped_gemm"
    formats = ("nvfp4",)
    arithmetic = Arithmetic(intermediates="fp32")

    def gemm(self) -> Callable[..., object]:
        raise NotImplementedError

    def unsupported(self, case: Case) -> str | None:
        ragged = case.hidden % 32 or case.intermediate % 8
        return "it needs K in multiples of 32 and N in multiples of 8" if ragged else None

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        swizzled = case.plan.draws * case.experts * (case.capacity + 128) * case.hidden // 16
        return Memory(
            copy=weight_bytes + swizzled, scratch=swizzled + 16 * case.hidden * case.intermediate, keeps_source=False
        )

    def load(self, weights: GemmWeights) -> None:
        data, scales = weights.matrices.data, weights.matrices.scales
        assert scales is not None
        self.rhs = data.to(self.device, copy=True).permute(1, 2, 0), swizzle_scales(scales.to(self.device))

    def bind(self, batch: GroupedBatch) -> Call:
        assert batch.x_scales is not None
        lhs, out = (batch.x.permute(1, 2, 0), swizzle_scales(batch.x_scales)), batch.out.permute(1, 2, 0)
        gemm = partial(
            self.gemm(), lhs, self.rhs, out, batch.masked_m, **NVFP4, alpha=batch.alpha, alpha_dtype="float32"
        )

        # What it returns is the permuted view, which must not be taken for the output.
        def call() -> None:
            gemm()

        return call


class Nvfp4(MaskedNvfp4):
    name = "flashinfer.nvfp4"
    hardware = Needs("sm100")
    compiles = True
    requires = "flashinfer"
    install = "pip install 'flashinfer-python[cu13]==0.7.8'"
    emulated_card = ptx.B200

    def use_emulator(self, card: ptx.Card) -> None:
        emulate_flashinfer(card)

    def gemm(self) -> Callable[..., object]:
        module = import_module("flashinfer.gemm")
        if not hasattr(module, "grouped_gemm_nt_masked"):
            module = import_module("flashinfer.cute_dsl.blockscaled_gemm")
        return module.grouped_gemm_nt_masked  # type: ignore[no-any-return]


KERNELS = [Nvfp4]
