"""vLLM's layer for CPUs, and its Triton kernels."""

from . import cpu, router, triton

KERNELS = [cpu.VllmCpu, triton.Gemm, triton.Layer, router.CpuRouter]
