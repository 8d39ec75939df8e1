"""Kernels in plain torch: the baselines, and replacements that run the GPU libraries' layouts anywhere."""

from pytest_moeperf import Kernel, Needs

from .export import Copy
from .gemm import Masked, MaskedFp8, Routed, RoutedFp8
from .layer import Bmm, Einsum, Expert, GroupedMm, Int4, Int8, Int8Prequantized, Nvfp4
from .layouts import MarlinLayoutGemm, MarlinLayoutLayer, Nvfp4Layout
from .routing import Sort, TopK


def _on_cuda(*adapters: type[Kernel]) -> list[object]:
    """The same kernels on the GPU, named torch.cuda.*"""
    return [
        (adapter, {"name": adapter.name.replace("torch.", "torch.cuda."), "hardware": Needs("cuda")})
        for adapter in adapters
    ]


KERNELS: list[object] = [Expert, Bmm, Einsum, GroupedMm, Int8, Int8Prequantized, Int4, Nvfp4]
KERNELS += _on_cuda(Expert, Bmm, Einsum, GroupedMm)
KERNELS += [Copy, Routed, Masked, RoutedFp8, MaskedFp8, *_on_cuda(Routed, Masked)]
KERNELS += [MarlinLayoutGemm, MarlinLayoutLayer, Nvfp4Layout, *_on_cuda(MarlinLayoutGemm, Nvfp4Layout)]
KERNELS += [TopK, Sort, *_on_cuda(TopK, Sort)]
