"""A build of ggml, llama.cpp's tensor library, loaded through ctypes from the folder that the user names."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pytest_moeperf import UNKNOWN, ggml_build

BASE, folder = ggml_build.BASE, ggml_build.folder
TYPE_IDS = {torch.float32: 0, torch.int32: 26}
# ggml's names for what a build uses, widest first.
INSTRUCTION_SETS = (
    *("AVX512_BF16", "AVX512_VNNI", "AVX512", "AVX_VNNI", "AVX2", "AVX", "SSSE3", "SSE3"),
    *("SVE", "MATMUL_INT8", "DOTPROD", "NEON"),
)
FORMER_NAMES = {"CPU_REPACK": "CPU_AARCH64"}
LOG_WARNING = 3
# No release's parameters for a pool of threads take more bytes than this.
POOL_PARAMETER_BYTES = 1 << 14


class _Context(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


_Logger = CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_P = c_void_p
# The result of each function, and then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("version", "commit"), (c_char_p,)),
    "log_set": (None, _Logger, _P),
    "init": (_P, _Context),
    "free": (None, _P),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "new_tensor_3d": (_P, _P, c_int, c_int64, c_int64, c_int64),
    "view_2d": (_P, _P, _P, c_int64, c_int64, c_size_t, c_size_t),
    **dict.fromkeys(("mul_mat_id", "add_id"), (_P, _P, _P, _P, _P)),
    **dict.fromkeys(("mul", "add", "repeat", "swiglu_split", "geglu_split", "geglu_erf_split"), (_P, _P, _P, _P)),
    "swiglu_oai": (_P, _P, _P, _P, c_float, c_float),
    **dict.fromkeys(("relu", "sqr", "gelu_erf", "silu", "silu_inplace", "sigmoid", "tanh"), (_P, _P, _P)),
    **dict.fromkeys(("soft_max", "softplus", "sqrt", "sum_rows"), (_P, _P, _P)),
    **dict.fromkeys(("div", "get_rows"), (_P, _P, _P, _P)),
    "set_rows": (_P, _P, _P, _P, _P),
    "reshape_4d": (_P, _P, _P, c_int64, c_int64, c_int64, c_int64),
    "argsort_top_k": (_P, _P, _P, c_int),
    "cpy": (_P, _P, _P, _P),
    "clamp": (_P, _P, _P, c_float, c_float),
    **dict.fromkeys(("scale", "fill"), (_P, _P, _P, c_float)),
    "get_data": (_P, _P),
    "new_graph_custom": (_P, _P, c_size_t, c_bool),
    "build_forward_expand": (None, _P, _P),
    "threadpool_params_init": (None, _P, c_int),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_dev_init": (_P, _P, c_char_p),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_buft_name": (c_char_p, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_cpu_buffer_type": (_P,),
    "backend_buffer_free": (None, _P),
    "backend_cpu_buffer_from_ptr": (_P, _P, c_size_t),
    "backend_tensor_alloc": (c_int, _P, _P, _P),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, _P, _P),
}


def _log(level: int, text: bytes, _: object) -> None:
    # Repacking logs a line for every tensor.
    if level >= LOG_WARNING:
        os.write(2, text)


class Ggml:
    """Its attributes are ggml's functions, without their prefix."""

    def __init__(self, threads: int) -> None:
        base = ctypes.CDLL(str(folder() / BASE), ctypes.RTLD_GLOBAL)
        for name, (result, *arguments) in _SIGNATURES.items():
            # What an old build lacks fails only the cases that use it.
            with suppress(AttributeError):
                setattr(self, name, CFUNCTYPE(result, *arguments)((f"ggml_{name}", base)))
        for name, replacement in self._replacements().items():
            vars(self).setdefault(name, replacement)
        self._logger = _Logger(_log)
        self.log_set(self._logger, None)
        self.file, self._registry = _cpu_backend()
        self.device = self.backend_reg_dev_get(self._registry, 0)
        self.backend = self.backend_dev_init(self.device, None)
        self._start_threads(threads)
        # This buffer spans all addresses, so that a tensor of ggml's can lie wherever one of torch's does.
        self._anywhere = self.backend_cpu_buffer_from_ptr(4096, 1 << 62)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this build of ggml has no ggml_{name}")

    def _replacements(self) -> dict[str, Callable[..., object]]:
        """For builds from before July 2025. llama.cpp then took two steps for the activation."""
        return {
            "version": UNKNOWN.encode,
            "commit": UNKNOWN.encode,
            "swiglu_split": lambda context, gate, up: self.mul(context, self.silu_inplace(context, gate), up),
        }

    def instruction_set(self) -> str:
        listed = self._procedure("ggml_backend_get_features", POINTER(_Feature), _P)(self._registry)
        features = {name.decode() for name in takewhile(bool, (listed[place].name for place in count()))}
        return next((name.lower() for name in INSTRUCTION_SETS if name in features), "scalar")

    def extra_buffer_type(self, name: str) -> int | None:
        listed = self._procedure("ggml_backend_dev_get_extra_bufts", POINTER(_P), _P)(self.device)
        kinds = takewhile(bool, (listed[place] for place in count()))
        names = (name, FORMER_NAMES.get(name))
        return next((kind for kind in kinds if self.backend_buft_name(kind).decode() in names), None)

    @contextmanager
    def context(self, tensors: int, keep: list[object]) -> Iterator[int]:
        """The tensors and the graph that are made in it live as long as the list does."""
        size = tensors * self.tensor_overhead() + self.graph_overhead_custom(tensors, False)
        keep.append(memory := torch.empty(size, dtype=torch.uint8))
        context = self.init(_Context(size, memory.data_ptr(), True))
        try:
            yield context
        finally:
            self.free(context)

    def placed(self, node: int, memory: Tensor) -> int:
        # Some steps work in place, and so lie somewhere already.
        if not self.get_data(node):
            self.backend_tensor_alloc(self._anywhere, node, memory.data_ptr() or 4096)
        return node

    def wrapped(self, context: int, tensor: Tensor) -> int:
        """ggml's view of a dense tensor with three dimensions, which it counts from the innermost."""
        return self.placed(self.new_tensor_3d(context, TYPE_IDS[tensor.dtype], *reversed(tensor.shape)), tensor)

    def _start_threads(self, threads: int) -> None:
        """Without a pool, a build that lacks OpenMP would start new threads in every call."""
        parameters = ctypes.create_string_buffer(POOL_PARAMETER_BYTES)
        self.threadpool_params_init(parameters, threads)
        pool = self._procedure("ggml_threadpool_new", _P, _P)(parameters)
        self._procedure("ggml_backend_cpu_set_threadpool", None, _P, _P)(self.backend, pool)
        self._procedure("ggml_backend_set_n_threads", None, _P, c_int)(self.backend, threads)

    def _procedure(self, name: str, result: Any, *arguments: Any) -> Any:
        return CFUNCTYPE(result, *arguments)(self.backend_reg_get_proc_address(self._registry, name.encode()))


def cpu_backends() -> list[Path]:
    return sorted(folder().glob("libggml-cpu*.so"))


def _cpu_backend() -> tuple[Path, int]:
    """llama.cpp's releases have a backend for each kind of CPU. Each scores itself, and the best is taken."""
    loaded = {path: ctypes.CDLL(str(path)) for path in cpu_backends()}
    best = max(loaded, key=lambda path: getattr(loaded[path], "ggml_backend_score", int)())
    return best, CFUNCTYPE(_P)(("ggml_backend_cpu_reg", loaded[best]))()


@cache
def shared_ggml(threads: int) -> Ggml:
    """A model's layers all share one backend, with its threads and its working memory."""
    return Ggml(threads)
