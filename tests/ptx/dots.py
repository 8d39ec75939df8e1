"""Matrix products in Triton, on whole numbers so small that every type gives numpy's result exactly."""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl

TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# An odd number, which is more than the stages of any pipeline.
STEPS = 5


@triton.jit
def matmul(
    a_pointer, b_pointer, c_pointer, depth,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, MAJORS: tl.constexpr, USE: tl.constexpr,
):  # fmt: skip
    m, n = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    c = tl.zeros((M, N), c_pointer.dtype.element_ty)
    for start in range(0, depth, K):
        k = start + tl.arange(0, K)
        a = tl.load(a_pointer + (m * depth + k[None, :] if MAJORS[0] == "K" else m + k[None, :] * M))
        b = tl.load(b_pointer + (n * depth + k[:, None] if MAJORS[1] == "K" else n + k[:, None] * N))
        if USE == "computed":
            a = (-a.to(tl.float32)).to(a.dtype)
        if USE == "rescaled":
            c += tl.dot(a, b, out_dtype=c.dtype) * (start // K % 2 + 1)
        else:
            c = tl.dot(a, b, c, out_dtype=c.dtype)
    tl.store(c_pointer + m * N + n, c)


@dataclass(frozen=True)
class Dot:
    type: str
    m: int
    n: int
    k: int
    majors: str = "KK"
    """The axes along which A and B are contiguous."""
    use: str = "plain"
    """With "computed", A comes from registers. With "rescaled", each step's product is read, as for scales by blocks."""
    warps: int = 4
    stages: int = 3
    adds_in_fp16: bool = False

    def run(self, device):
        """Returns the result, numpy's, and the PTX."""
        rng, depth = np.random.default_rng(0), STEPS * self.k
        most = 127 if self.type == "int8" else 2 if self.adds_in_fp16 else 8
        a, b = (rng.integers(-most, most + 1, (rows, depth)) for rows in (self.m, self.n))
        left, right = (
            torch.tensor(values if major == "K" else values.T).to(TYPES[self.type]).contiguous().to(device)
            for values, major in zip((a, b), self.majors, strict=True)
        )
        sums = torch.int32 if self.type == "int8" else torch.float16 if self.adds_in_fp16 else torch.float32
        c = torch.zeros(self.m, self.n, dtype=sums, device=device)
        constants = (self.m, self.n, self.k, tuple(self.majors), self.use)
        kernel = matmul[(1,)](left, right, c, depth, *constants, num_warps=self.warps, num_stages=self.stages)
        factors = {"plain": 1, "computed": -1, "rescaled": np.arange(depth) // self.k % 2 + 1}[self.use]
        return c.cpu().numpy(), a * factors @ b.T, kernel.asm["ptx"]


@triton.jit
def scaled_matmul(
    a_pointer, a_scales, b_pointer, b_scales, c_pointer, depth,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    m, n = tl.arange(0, M), tl.arange(0, N)
    A_PACKS: tl.constexpr = 2 if A == "e2m1" else 1
    B_PACKS: tl.constexpr = 2 if B == "e2m1" else 1
    c = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        a = tl.load(a_pointer + (m[:, None] * depth + start) // A_PACKS + tl.arange(0, K // A_PACKS)[None, :])
        b = tl.load(b_pointer + (n[None, :] * depth + start) // B_PACKS + tl.arange(0, K // B_PACKS)[:, None])
        blocks = start // BLOCK + tl.arange(0, K // BLOCK)[None, :]
        a_scale = tl.load(a_scales + m[:, None] * (depth // BLOCK) + blocks)
        b_scale = tl.load(b_scales + n[:, None] * (depth // BLOCK) + blocks)
        c = tl.dot_scaled(a, a_scale, A, b, b_scale, B, c)
    tl.store(c_pointer + m[:, None] * N + n[None, :], c)


@dataclass(frozen=True)
class ScaledDot:
    a: str
    b: str
    m: int
    n: int
    k: int
    block: int = 32
    """Blocks of 32 have MX's powers of two as scales, and blocks of 16 have NVFP4's e4m3."""
    warps: int = 4
    stages: int = 3

    def run(self, device):
        """Returns the result, numpy's, and the PTX."""
        rng, depth = np.random.default_rng(0), STEPS * self.k
        (a, *left), (b, *right) = self._matrix(rng, self.a, self.m), self._matrix(rng, self.b, self.n)
        c = torch.zeros(self.m, self.n, device=device)
        tensors = [tensor.to(device) for tensor in (*left, *right)]
        constants = (self.m, self.n, self.k, self.a, self.b, self.block)
        kernel = scaled_matmul[(1,)](*tensors, c, depth, *constants, num_warps=self.warps, num_stages=self.stages)
        return c.cpu().numpy(), a @ b.T, kernel.asm["ptx"]

    def _matrix(self, rng, name, rows):
        """Its values, its codes, and its scales."""
        codes = rng.integers(16, size=(rows, STEPS * self.k), dtype=np.uint8)
        exponents = rng.integers(-1, 2, (rows, codes.shape[1] // self.block))
        scales = 2.0**exponents if self.block == 32 else exponents + 2.0
        return (
            E2M1[codes] * scales.repeat(self.block, 1),
            torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4)
            if name == "e2m1"
            else torch.tensor(E2M1[codes]).to(TYPES[name]),
            torch.tensor(exponents + 127).byte() if self.block == 32 else torch.tensor(scales).to(TYPES["e4m3"]),
        )
