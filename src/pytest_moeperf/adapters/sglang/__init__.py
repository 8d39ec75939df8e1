"""SGLang's Marlin kernels, its layer for CPUs, its Triton kernels, its router and its alignment."""

from . import cpu, marlin, routing, triton

KERNELS = [marlin.JitGemm, marlin.AotGemm, marlin.JitLayer, marlin.AotLayer, cpu.SglangCpu, triton.Gemm, triton.Layer]
KERNELS += [routing.FusedGate, routing.Align]
