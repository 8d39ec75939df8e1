"""Runs CUDA kernels on the CPU, from their PTX, which is the assembly that NVIDIA's compilers emit.

It knows no library. docs/cuda-emulator.md says what it checks, and what it cannot show.
"""
