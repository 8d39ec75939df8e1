"""SGLang's Marlin kernels, its layer for CPUs, and its Triton kernels."""

from . import cpu, marlin, triton

KERNELS = [marlin.JitGemm, marlin.AotGemm, marlin.JitLayer, marlin.AotLayer, cpu.SglangCpu, triton.Gemm, triton.Layer]
