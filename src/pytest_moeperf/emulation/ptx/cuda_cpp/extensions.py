"""The `load` and `load_inline` of torch and of tvm-ffi, building for the emulator and into our own cache."""

import re
import shlex
import sysconfig
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ....core.errors import KernelFailure
from ...building import cached, content_of
from ..gpu import GPU
from ..pytorch.device import TORCH
from .after_import import after_import
from .linking import TORCH_FLAGS
from .nvcc import Compiler

Flags = Sequence[str] | None
# `ATen/cuda/CUDAContext.h` includes these for a few types. They are used where those libraries are not installed.
MATH_HEADERS = ("cublas_v2.h", "cublasLt.h", "cusparse.h", "cusolverDn.h", "cusolver_common.h")
MATH_TYPES = """#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <library_types.h>
typedef struct cublasContext *cublasHandle_t;
typedef struct cublasLtContext *cublasLtHandle_t;
typedef struct cusparseContext *cusparseHandle_t;
typedef struct cusolverDnContext *cusolverDnHandle_t;
enum cublasStatus_t : int; enum cusparseStatus_t : int; enum cusolverStatus_t : int;
"""
MATH_NAME = re.compile(r"\b(cu(?:blas|sparse|solver)[A-Z]\w+|CU(?:BLAS|SPARSE|SOLVER)_\w+)")
# For each name of an extension, these are the builds that this process has asked for.
_versions: dict[str, list[object]] = {}
_scratch: dict[str, TemporaryDirectory[str]] = {}


@cache
def compile_for_the_emulator() -> None:
    after_import("torch.utils.cpp_extension", _change_torch)
    after_import("tvm_ffi.cpp.extension", _change_tvm_ffi)


def _change_torch(extension: Any) -> None:
    extension._get_build_directory = _new_scratch
    extension._jit_compile = partial(_load_with_torch, extension)


def _change_tvm_ffi(extension: Any) -> None:
    extension._build_impl = _build_with_tvm_ffi


def _new_scratch(name: str, verbose: bool) -> str:
    """torch writes inline sources here, in place of its own cache."""
    folder = TemporaryDirectory(prefix="moeperf-")
    _scratch[folder.name] = folder
    return folder.name


def _load_with_torch(
    extension: Any,
    name: str,
    sources: Sequence[str],
    extra_cflags: Flags,
    extra_cuda_cflags: Flags,
    extra_sycl_cflags: Flags,
    extra_ldflags: Flags,
    extra_include_paths: Flags,
    build_directory: str,
    verbose: bool,
    with_cuda: bool | None,
    with_sycl: bool | None,
    is_python_module: bool,
    is_standalone: bool,
    **_: object,
) -> object:
    if is_standalone:
        raise GPU.lacks("the emulator runs libraries, and not a program that is built with is_standalone")
    files = [_lasting(Path(source).absolute()) for source in sources]
    if build_directory in _scratch:
        _scratch.pop(build_directory).cleanup()
    name = _versioned(name, ([file.read_bytes() for file in files], extra_cflags, extra_cuda_cflags))
    common = [f"-DTORCH_EXTENSION_NAME={name}", "-DTORCH_API_INCLUDE_EXTENSION_H", *_includes(extra_include_paths)]
    common += [*TORCH_FLAGS, "-isystem", sysconfig.get_path("include", "posix_prefix")]
    cuda_flags = _words(extra_cuda_cflags)
    standard = "-std=c++20" if torch.__version__ >= "2.12" else "-std=c++17"
    if not any(flag.startswith(("-std", "--std")) for flag in cuda_flags):
        cuda_flags.append(standard)
    libraries = [*_words(extra_ldflags), f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
    last_resort = f"-idirafter{_math_headers()}"
    cuda_flags = [*common, *extension.COMMON_NVCC_FLAGS, *cuda_flags, f"-Xcompiler={shlex.quote(last_resort)}"]
    library = _build(files, cuda_flags, [*common, standard, *_words(extra_cflags), last_resort], libraries)
    if not is_python_module:
        torch.ops.load_library(str(library))
        return str(library)
    spec = spec_from_file_location(name, library)
    assert spec is not None
    assert spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build_with_tvm_ffi(
    name: str,
    sources: Sequence[str] | str,
    extra_cflags: Flags,
    extra_cuda_cflags: Flags,
    extra_ldflags: Flags,
    extra_include_paths: Flags,
    **options: object,
) -> str:
    for option in ("embed_cubin", "output"):
        if options.get(option):
            raise GPU.lacks(f"the emulator does not know the option {option} of tvm-ffi")
    places = import_module("tvm_ffi.libinfo")
    folders = [places.find_include_path(), places.find_dlpack_include_path(), *(extra_include_paths or ())]
    files = [Path(source).absolute() for source in ([sources] if isinstance(sources, str) else sources)]
    cuda_flags, cpp_flags = (
        ["-std=c++17", *_includes(folders), *_words(own)] for own in (extra_cuda_cflags, extra_cflags)
    )
    libraries = [f"-L{Path(places.find_libtvm_ffi()).parent}", "-ltvm_ffi", *_words(extra_ldflags)]
    return str(_build(files, cuda_flags, cpp_flags, libraries))


def _build(files: Sequence[Path], cuda_flags: list[str], cpp_flags: list[str], libraries: list[str]) -> Path:
    assert GPU.card is not None
    # A file may have been edited since this process last built it.
    content_of.cache_clear()
    cuda_units = [f'#include "{file}"' for file in files if file.suffix in (".cu", ".cuh")]
    cpp_units = [f'#include "{file}"' for file in files if file.suffix not in (".cu", ".cuh")]
    try:
        return Compiler(GPU.card, cuda_flags, cpp_flags).library(cuda_units, cpp_units, libraries)
    except KernelFailure as failure:
        if name := MATH_NAME.search(str(failure)):
            raise GPU.lacks(f"the emulator does not know {name[0]}, since NVIDIA ships its library compiled") from None
        raise


def _lasting(file: Path) -> Path:
    """An inline source is kept by its content, so that its builds are found again and a failure's line can be read."""
    if str(file.parent) not in _scratch:
        return file
    return cached(file.name, file.read_text(), lambda kept: kept.write_bytes(file.read_bytes()))


def _versioned(name: str, build: object) -> str:
    """As in torch, a changed extension gets a new name, since Python loads only one module of each."""
    builds = _versions.setdefault(name, [])
    if build not in builds:
        builds.append(build)
    return f"{name}_v{builds.index(build)}" if builds.index(build) else name


def _math_headers() -> Path:
    def make(folder: Path) -> None:
        folder.mkdir()
        (folder / "math_types.h").write_text(MATH_TYPES)
        for name in MATH_HEADERS:
            (folder / name).write_text('#include "math_types.h"\n')

    return cached("headers", (MATH_HEADERS, MATH_TYPES), make)


def _includes(folders: Flags) -> list[str]:
    return [f"-I{Path(folder).absolute()}" for folder in folders or ()]


def _words(flags: Flags) -> list[str]:
    """Both libraries give their flags to a shell."""
    return shlex.split(" ".join(flags or ()))
