"""A user's adapters whose products run on tiles, through the C code of `tile_kernels.c`."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch.nn.functional import pad, silu

from pytest_moeperf import Kernel, Needs


@cache
def library():
    with tempfile.TemporaryDirectory() as folder:
        source, flags = Path(__file__).with_suffix(".c"), ["-O1", "-shared", "-fPIC", "-mamx-tile", "-mamx-bf16"]
        subprocess.run(["cc", source, "-o", f"{folder}/tiles.so", *flags], check=True)
        return ctypes.CDLL(f"{folder}/tiles.so")


class Right(Kernel):
    name = "tiles.right"
    formats = ("bf16",)
    hardware = Needs("amx")
    asks, rows_of_right = True, 16

    def build(self):
        return "amx"

    def load(self, weights):
        self.weights = weights
        if self.asks:
            ctypes.CDLL("libc.so.6").syscall(*map(ctypes.c_long, (158, 0x1023, 18)))

    def product(self, x, matrix):
        left, right = pad(x, (0, 0, 0, -len(x) % 16)), matrix.unflatten(1, (-1, 2)).transpose(0, 1).contiguous()
        out = torch.empty(len(left), len(matrix))
        addresses = (ctypes.c_void_p(each.data_ptr()) for each in (out, left, right))
        library().multiply(*addresses, *out.shape, x.shape[1], self.rows_of_right)
        return out[: len(x)].bfloat16()

    def bind(self, batch):
        def call():
            total = torch.zeros(batch.x.shape)
            for expert in batch.ids.unique().tolist():
                gate, up, down = (getattr(self.weights, name).data[expert] for name in ("gate", "up", "down"))
                tokens, places = (batch.ids == expert).nonzero(as_tuple=True)
                x, mix = batch.x[tokens], batch.routing_weights[tokens, places, None]
                total.index_add_(0, tokens, self.product(silu(self.product(x, gate)) * self.product(x, up), down) * mix)
            return total.bfloat16()

        return call


class NeverAsks(Right):
    name = "tiles.never_asks"
    asks = False


class WrongShape(Right):
    name = "tiles.wrong_shape"
    rows_of_right = 8


class ClaimsVectors(Right):
    name = "tiles.claims_vectors"

    def build(self):
        return "avx512"


class ClaimsTiles(Right):
    name = "tiles.claims_tiles"
    asks = False

    def product(self, x, matrix):
        return (x.double() @ matrix.double().T).bfloat16()


class ClaimsNothing(Right):
    name = "tiles.claims_nothing"
    hardware = None
    build = Kernel.build


class NeedsMore(Right):
    name = "tiles.needs_more"
    amx_cpu_flags = ("avx1024",)


class ReadsItsVariable(Right):
    name = "tiles.variable"
    amx_environment = {"TILES": "wanted"}  # noqa: RUF012

    def version(self):
        native = subprocess.check_output(["cc", "-march=native", "-dM", "-E", "-xc", os.devnull], text=True)
        assert ("__AVX512FP16__" in native) <= ("avx512_fp16" in Path("/proc/cpuinfo").read_text())
        return os.environ.get("TILES", "unset")
