"""vLLM's layer for CPUs, and its Triton kernels."""

from . import cpu, triton

KERNELS = [cpu.VllmCpu, triton.Gemm, triton.Layer]
