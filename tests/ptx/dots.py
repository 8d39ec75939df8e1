"""Matrix products in Triton, on whole numbers so small that every type gives numpy's result exactly."""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.tools.tensor_descriptor import TensorDescriptor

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
def _tile(matrix, row, start, rows, depth, ROWS: tl.constexpr, K: tl.constexpr, MAJOR: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        tile = matrix.load([row, start]) if MAJOR == "K" else matrix.load([start, row]).T
    else:
        r, k = row + tl.arange(0, ROWS)[:, None], start + tl.arange(0, K)[None, :]
        tile = tl.load(matrix + (r * depth + k if MAJOR == "K" else r + k * rows))
    return tile


@triton.jit
def matmul(
    left, right, out, rows, depth,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A_MAJOR: tl.constexpr, B_MAJOR: tl.constexpr,
    USE: tl.constexpr, TMA: tl.constexpr, FLATTEN: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    for row in tl.range(0, rows, M, flatten=FLATTEN, warp_specialize=SPECIALIZE):
        c = tl.zeros((M, N), out.dtype.element_ty)
        other = tl.zeros((M, N), c.dtype)
        for start in range(0, depth, K):
            a = _tile(left, row, start, rows, depth, M, K, A_MAJOR, TMA)
            b = _tile(right, 0, start, 2 * N, depth, N, K, B_MAJOR, TMA).T
            if USE == "computed":
                a = (-a.to(tl.float32)).to(a.dtype)
            if USE == "rescaled":
                c += tl.dot(a, b, out_dtype=c.dtype) * (start // K % 2 + 1)
            else:
                c = tl.dot(a, b, c, out_dtype=c.dtype)
            if USE == "gated":
                b = _tile(right, N, start, 2 * N, depth, N, K, B_MAJOR, TMA).T
                other = tl.dot(a, b, other, out_dtype=c.dtype)
        tl.store(out + (row + tl.arange(0, M)[:, None]) * N + tl.arange(0, N)[None, :], c - other)


@dataclass(frozen=True)
class Dot:
    """Two tiles of m x n, one after the other."""

    type: str
    m: int
    n: int
    k: int
    majors: str = "KK"
    """The axes along which A and B are contiguous."""
    use: str = "plain"
    """Or A is "computed" in registers, each step is "rescaled" as with block scales, or two products are "gated"."""
    warps: int = 4
    stages: int = 3
    adds_in_fp16: bool = False
    tma: bool = False
    flatten: bool = False
    specialize: bool = False

    def run(self):
        """Returns the result, numpy's, and the compiled kernel."""
        rng, depth = np.random.default_rng(0), STEPS * self.k
        most = 127 if self.type == "int8" else 2 if self.adds_in_fp16 else 8
        a, b = (rng.integers(-most, most + 1, (2 * rows, depth)) for rows in (self.m, self.n))
        left, right = self._argument(a, self.majors[0]), self._argument(b, self.majors[1])
        sums = torch.int32 if self.type == "int8" else torch.float16 if self.adds_in_fp16 else torch.float32
        c = torch.zeros(len(a), self.n, dtype=sums, device="cuda")
        constants = (self.m, self.n, self.k, *self.majors, self.use, self.tma, self.flatten, self.specialize)
        kernel = matmul[(1,)](left, right, c, len(a), depth, *constants, num_warps=self.warps, num_stages=self.stages)
        factors = {"computed": -1, "rescaled": np.arange(depth) // self.k % 2 + 1}.get(self.use, 1)
        b = b[: self.n] - b[self.n :] if self.use == "gated" else b[: self.n]
        return c.cpu().numpy(), a * factors @ b.T, kernel

    def _argument(self, values, major):
        block = [len(values) // 2, self.k]
        if major != "K":
            values, block = values.T, block[::-1]
        tensor = torch.tensor(values).to(TYPES[self.type]).contiguous().cuda()
        return TensorDescriptor.from_tensor(tensor, block) if self.tma else tensor


@triton.jit
def _scales(scales, start, depth, ROWS: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, SHUFFLED: tl.constexpr):
    if SHUFFLED:
        groups = tl.arange(0, ROWS // 128)[:, None] * (depth // BLOCK) + start // BLOCK
        tile = tl.load(scales + 128 * groups + tl.arange(0, 128 * K // BLOCK)[None, :])
        tile = tile.reshape(ROWS // 128, K // BLOCK // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(ROWS, K // BLOCK)
    else:
        rows = tl.arange(0, ROWS)[:, None] * (depth // BLOCK)
        tile = tl.load(scales + rows + start // BLOCK + tl.arange(0, K // BLOCK)[None, :])
    return tile


@triton.jit
def scaled_matmul(
    a_pointer, a_scales, b_pointer, b_scales, c_pointer, depth,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr,
    SHUFFLED: tl.constexpr,
):  # fmt: skip
    m, n = tl.arange(0, M), tl.arange(0, N)
    A_PACKS: tl.constexpr = 2 if A == "e2m1" else 1
    B_PACKS: tl.constexpr = 2 if B == "e2m1" else 1
    c = tl.zeros((M, N), tl.float32)
    for start in range(0, depth, K):
        a = tl.load(a_pointer + (m[:, None] * depth + start) // A_PACKS + tl.arange(0, K // A_PACKS)[None, :])
        b = tl.load(b_pointer + (n[None, :] * depth + start) // B_PACKS + tl.arange(0, K // B_PACKS)[:, None])
        a_scale = _scales(a_scales, start, depth, M, K, BLOCK, SHUFFLED)
        b_scale = _scales(b_scales, start, depth, N, K, BLOCK, SHUFFLED)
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
    shuffled: bool = False
    """The scales are stored in the order that `tcgen05.cp` takes."""

    def run(self):
        """Returns the result, numpy's, and the compiled kernel."""
        rng, depth = np.random.default_rng(0), STEPS * self.k
        (a, *left), (b, *right) = self._matrix(rng, self.a, self.m), self._matrix(rng, self.b, self.n)
        c = torch.zeros(self.m, self.n, device="cuda")
        tensors = [tensor.cuda() for tensor in (*left, *right)]
        constants = (self.m, self.n, self.k, self.a, self.b, self.block, self.shuffled)
        kernel = scaled_matmul[(1,)](*tensors, c, depth, *constants, num_warps=self.warps, num_stages=self.stages)
        return c.cpu().numpy(), a @ b.T, kernel

    def _matrix(self, rng, name, rows):
        """Its values, its codes, and its scales."""
        codes = rng.integers(16, size=(rows, STEPS * self.k), dtype=np.uint8)
        exponents = rng.integers(-1, 2, (rows, codes.shape[1] // self.block))
        scales = 2.0**exponents if self.block == 32 else exponents + 2.0
        packed = torch.tensor(codes[:, ::2] | codes[:, 1::2] << 4)
        stored = torch.tensor(exponents + 127).byte() if self.block == 32 else torch.tensor(scales).to(TYPES["e4m3"])
        if self.shuffled:
            stored = stored.reshape(rows // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).contiguous()
        values = E2M1[codes] * scales.repeat(self.block, 1)
        return values, packed if name == "e2m1" else torch.tensor(E2M1[codes]).to(TYPES[name]), stored


@gluon.jit
def through_tensor_memory(given, out, SHAPES: gl.constexpr):
    """Copies 128 x 16 floats to tensor memory, and loads them in each shape. Gluon lets a kernel choose that."""
    cells = blackwell.allocate_tensor_memory(gl.float32, [128, 16], blackwell.TensorMemoryLayout((128, 16), 1))
    values = gl.load(given + _offsets(cells.get_reg_layout()))
    shared = gl.allocate_shared_memory(gl.float32, [128, 16], gl.NVMMASharedLayout(64, 32), values)
    done = gl.allocate_shared_memory(gl.int64, [1], blackwell.mbarrier.MBarrierLayout())
    blackwell.mbarrier.init(done, count=1)
    blackwell.fence_async_shared()
    blackwell.tcgen05_copy(shared, cells)
    blackwell.tcgen05_commit(done)
    blackwell.mbarrier.wait(done, 0)
    for index in gl.static_range(len(SHAPES)):
        loaded = cells.load(cells.get_reg_layout(instr_variant=SHAPES[index]))
        gl.store(out + index * 128 * 16 + _offsets(loaded.type.layout), loaded)


@gluon.jit
def through_shared_memory(given, out):
    """Stores 128 x 16 bytes from the fragments of `mma` to shared memory, transposed, and loads them plainly."""
    values = gl.load(given + _offsets(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])))
    shared = gl.allocate_shared_memory(gl.int8, [128, 16], gl.NVMMASharedLayout(128, 8, transposed=True), values)
    loaded = shared.load(gl.BlockedLayout([1, 1], [2, 16], [4, 1], [1, 0]))
    gl.store(out + _offsets(loaded.type.layout), loaded)


@gluon.jit
def _offsets(layout: gl.constexpr):
    rows, columns = gl.arange(0, 128, gl.SliceLayout(1, layout)), gl.arange(0, 16, gl.SliceLayout(0, layout))
    return 16 * rows[:, None] + columns[None, :]
