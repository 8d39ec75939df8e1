"""For kernels that are written in torch: the version, and the instruction set that a call really used."""

import ctypes
import os
import re
import tempfile

import torch

from ..core.memory import Memory
from ..ops.case import Case
from .base import Call, Kernel


class TorchKernel(Kernel):
    """It asks oneDNN which instruction set a call ran on."""

    requires = "torch"

    def build(self) -> str:
        if self.device == "cuda":
            return super().build()
        capped = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "all"
        allowed = "amx" in capped.lower() or capped.lower() in ("all", "default")
        return "amx" if allowed and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx() else _vector_isa()

    def isa(self, case: Case, call: Call) -> str:
        if self.device == "cuda":
            return self.build()
        return isa_from_log(_onednn_log(call), self.build(), _vector_isa())

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        return Memory(scratch=32 * case.tokens * case.top_k * (case.hidden + case.intermediate))


def isa_from_log(log: str, build: str, vector_isa: str) -> str:
    """oneDNN picks tiles for each matmul, and torch keeps some matmuls away from it."""
    matmuls = re.findall(r"primitive,exec,cpu,(\w+),([^,]*),\w*,src\W?_?(\w+).*,(\d+)x[\dx:]+,", log)
    # The BLAS entry names no implementation. It gives tiles all of int8, and more than a single row of bf16.
    blas = [
        dtype == "s8" or (dtype == "bf16" and rows != "1") for kind, _, dtype, rows in matmuls if kind == "gemm_api"
    ]
    if any("amx" in name for _, name, _, _ in matmuls) or (build == "amx" and any(blas)):
        return "amx"
    named = sorted(name.partition(":")[2] for _, name, _, _ in matmuls if re.search(r":(avx|sve)", name))
    return named[-1].replace("_core", "") if named else vector_isa


def _vector_isa() -> str:
    return str(torch.backends.cpu.get_cpu_capability()).lower()


def _onednn_log(call: Call) -> str:
    if not torch.backends.mkldnn.is_available():
        return ""
    libc = ctypes.CDLL(None)
    libc.fflush(None)
    stdout = os.dup(1)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 1)
        try:
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                call()
        finally:
            libc.fflush(None)
            os.dup2(stdout, 1)
            os.close(stdout)
        log.seek(0)
        return log.read()
