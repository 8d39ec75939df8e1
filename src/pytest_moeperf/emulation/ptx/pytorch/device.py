"""Giving torch a CUDA device, whose tensors lie in the host's memory. device.cc is that device."""

import ctypes
import warnings
from ctypes import c_char_p, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....core.compilers import compiler_key
from ....core.errors import KernelFailure, NotEmulated
from ...building import cached, output_of
from ..gpu import GPU

SOURCE, TORCH = Path(__file__).with_suffix(".cc"), Path(torch.__file__).parent


def _report_gap(operation: bytes, reason: bytes) -> None:
    sentence = reason.decode().partition(". ")[0]
    GPU.lacks(f"torch's CPU code computes its operators here, and lacks this {operation.decode()}: {sentence}")


REPORT_GAP = ctypes.CFUNCTYPE(None, c_char_p, c_char_p)(_report_gap)


@cache
def _library() -> ctypes.CDLL:
    def make(library: Path) -> None:
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        linking = (f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-shared", "-fPIC", "-o", library)
        try:
            output_of("g++", "-std=c++20", "-w", abi, f"-I{TORCH / 'include'}", SOURCE, *linking)
        except KernelFailure as failure:
            raise NotEmulated(f"the CUDA device cannot be built for torch {torch.__version__}: {failure}") from None

    key = (SOURCE.read_text(), str(torch.__version__), torch.version.git_version, compiler_key("g++"))
    library = ctypes.CDLL(str(cached("torch-device.so", key, make)))
    library.ptx_live_spans.restype = c_size_t
    return library


@cache
def start_device() -> None:
    _library().ptx_start_device(REPORT_GAP)
    GPU.live_spans = _live_spans
    with warnings.catch_warnings(action="ignore"):
        torch.library.impl("aten::histc", "CUDA", _histogram)
    torch.UntypedStorage.__new__ = _new_storage  # type: ignore[method-assign, assignment]


def _new_storage(kind: type, *arguments: Any, **options: Any) -> object:
    """Copying or loading a tensor starts with this, which torch does only for the devices that it was built for."""
    if torch.device(options.get("device") or "cpu").type == "cuda":
        return torch.empty(*arguments or [0], dtype=torch.uint8, device="cuda").untyped_storage()
    return torch._C.StorageBase.__new__(kind, *arguments, **options)


def _histogram(values: Tensor, *arguments: float) -> Tensor:
    """MoE layers count their ids with `histc`, which takes integers only on a GPU."""
    return torch.histc(values.cpu().double(), *arguments).to(values)  # type: ignore[arg-type]


def _live_spans() -> list[tuple[int, int]]:
    spans = np.zeros((_library().ptx_live_spans(None, c_size_t(0)), 2), np.uint64)
    count = _library().ptx_live_spans(c_void_p(spans.ctypes.data), c_size_t(len(spans)))
    return list(map(tuple, spans[:count].tolist()))


def confine(tensor: Tensor) -> None:
    """Of the allocation that this dense tensor is a part of, kernels may from now on touch only the tensor."""
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
    _library().ptx_confine(c_void_p(start), c_void_p(start + tensor.nbytes))
