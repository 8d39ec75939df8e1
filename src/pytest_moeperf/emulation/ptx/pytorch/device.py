"""Giving torch a CUDA device, whose tensors lie in the host's memory. device.cc is that device."""

import ctypes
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
from .operators import replace_operators

SOURCE, TORCH = Path(__file__).with_suffix(".cc"), Path(torch.__file__).parent


def _report_gap(reason: bytes) -> None:
    first_sentence = reason.decode().partition(". ")[0]
    GPU.lacks(first_sentence)


REPORT_GAP = ctypes.CFUNCTYPE(None, c_char_p)(_report_gap)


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
    for function in ("ptx_live_spans", "ptx_allocated_bytes", "ptx_peak_bytes", "ptx_operator_count"):
        getattr(library, function).restype = c_size_t
    return library


@cache
def start_device() -> None:
    _library().ptx_start_device(REPORT_GAP)
    GPU.live_spans = _live_spans
    replace_operators()
    torch.UntypedStorage.__new__ = _new_storage  # type: ignore[method-assign, assignment]


def _new_storage(kind: type, *arguments: Any, **options: Any) -> object:
    """Copying or loading a tensor starts with this, which torch does only for the devices that it was built for."""
    if torch.device(options.get("device") or "cpu").type == "cuda":
        return torch.empty(*arguments or [0], dtype=torch.uint8, device="cuda").untyped_storage()
    return torch._C.StorageBase.__new__(kind, *arguments, **options)


def allocated_bytes(device: object = None) -> int:
    return int(_library().ptx_allocated_bytes())


def peak_bytes(device: object = None) -> int:
    return int(_library().ptx_peak_bytes())


def operator_count() -> int:
    """How many of torch's operators have run for the GPU, without those that only allocate or make a view."""
    return int(_library().ptx_operator_count())


def reset_peak(device: object = None) -> None:
    _library().ptx_reset_peak()


def _live_spans() -> list[tuple[int, int]]:
    spans = np.zeros((_library().ptx_live_spans(None, c_size_t(0)), 2), np.uint64)
    count = _library().ptx_live_spans(c_void_p(spans.ctypes.data), c_size_t(len(spans)))
    return list(map(tuple, spans[:count].tolist()))


def confine(tensor: Tensor) -> None:
    """Of the allocation that this dense tensor is a part of, kernels may from now on touch only the tensor."""
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
    _library().ptx_confine(c_void_p(start), c_void_p(start + tensor.nbytes))
