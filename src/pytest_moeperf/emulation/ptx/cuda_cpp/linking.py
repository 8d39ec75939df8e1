"""Linking host code to our CUDA runtime. Its functions go by other names, so that no real runtime is met."""

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import torch

from ....core.errors import KernelFailure, NotEmulated
from ...building import cached, content_of, output_of
from ..pytorch.device import TORCH
from ..toolkit import compilers, header_flags
from .runtime import RUNTIME

PREFIX, REGISTER = "emulated_", "__cudaRegisterFatBinary"
NVIDIA_NAME = re.compile(r"_*(cu(da|blas|sparse|solver|rand|dnn|fft)?|nccl|nvrtc|nvml)[A-Z]\w*")
# These are the mangled names in `c10::cuda` and `at::cuda`.
TORCH_NAME = re.compile(r"_ZNK?(3c10|2at)4cuda\w+")
NVIDIA_LIBRARY = re.compile(
    r"-l(:lib)?(cu(da|dart|dadevrt|blas|blasLt|sparse|solver|rand|dnn|fft)|nccl|nvrtc|(c10|torch)_cuda)(_static)?(\..*)?"
)
TORCH_FLAGS = [
    *("-isystem", str(TORCH / "include"), "-isystem", str(TORCH / "include/torch/csrc/api/include")),
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    # A CPU build lacks that file.
    "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
]


def link(objects: Sequence[Path], libraries: Sequence[str], has_declared_kernels: bool) -> Path:
    """A function that the runtime lacks is a gap only once it is called."""
    runtime, flags = _runtime(), [flag for flag in libraries if not NVIDIA_LIBRARY.fullmatch(flag)]

    def make(library: Path) -> None:
        wanted = _symbols(objects, "--undefined-only") - _symbols(objects, "--defined-only")
        runtimes = [runtime, _torch_runtime()] if any(map(TORCH_NAME.fullmatch, wanted)) else [runtime]
        renamed = _new_names(wanted - {REGISTER})
        known = _symbols(runtimes, "--defined-only")
        glue = [GLUE, *(_refusal(name) for name, new_name in renamed.items() if new_name not in known)]
        glue += map(_launcher, sorted(wanted) if has_declared_kernels else [])
        copies = [library.with_name(f"{unit}.o") for unit in range(len(objects))]
        for unit, (original, copy) in enumerate(zip(objects, copies, strict=True)):
            _rename(shutil.copyfile(original, copy), renamed | {REGISTER: f"register_unit_{unit}"})
            glue.append(f'extern "C" long register_unit_{unit}() {{ return {unit}; }}')
        (source := library.with_name("glue.cc")).write_text("\n".join(glue))
        linking = ("-shared", "-fPIC", "-Wl,-Bsymbolic", *runtimes, *flags, "-o", library)
        output_of("g++", *header_flags(), source, *copies, *linking)

    files = [*map(content_of, flags), content_of(__file__), content_of(str(_source("torch_runtime")))]
    return cached("host.so", (list(map(str, [*objects, runtime])), flags, files, has_declared_kernels), make)


GLUE = """#include <vector_types.h>
#include <stdexcept>
#include <stdint.h>
extern "C" int ptx_unknown(const char *function);
extern "C" int ptx_name_kernel(const void *function, const char *name);
extern "C" void ptx_launch_pushed(const void *function, void **arguments);"""


def _refusal(symbol: str) -> str:
    if NVIDIA_NAME.fullmatch(symbol):
        return f'extern "C" int {PREFIX}{symbol}() {{ return ptx_unknown("{symbol}"); }}'
    # torch's functions return objects, which their callers must not go on to use.
    name = output_of("c++filt", "--no-params", symbol).strip()
    return f'extern "C" void {PREFIX}{symbol}() {{ ptx_unknown("{name}"); throw std::runtime_error("{name}"); }}'


@cache
def template_instance(symbol: str) -> str | None:
    """The declaration, if the symbol is an instance of a function template that returns nothing, as a kernel's is."""
    declaration = output_of("c++filt", symbol).strip()
    return declaration if re.fullmatch(r"void (?!std::).*>\([^<>()]*\)", declaration) else None


def _launcher(symbol: str) -> str:
    """The host's side of a kernel, which nvcc writes only for those that it compiles."""
    if not (signature := template_instance(symbol)):
        return ""
    types = signature[signature.rindex("(") + 1 : -1].split(", ")
    parameters = ", ".join(f"{type_name} a{index}" for index, type_name in enumerate(types))
    addresses = ", ".join(f"&a{index}" for index in range(len(types)))
    return f"""extern "C" void {symbol}({parameters}) {{
        void *arguments[] = {{{addresses}}};
        ptx_launch_pushed((void *){symbol}, arguments);
    }}
    static int named_{symbol} = ptx_name_kernel((void *){symbol}, "{symbol}");"""


@cache
def _runtime() -> Path:
    library = _own_library("runtime", ["-ldl"])
    RUNTIME.connect(library)
    return library


def _torch_runtime() -> Path:
    return _own_library(
        "torch_runtime", [*TORCH_FLAGS, str(_runtime()), f"-L{TORCH / 'lib'}", "-lc10"], torch.__version__
    )


def _source(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.cc")


def _own_library(name: str, flags: Sequence[str], version: str = "") -> Path:
    def make(library: Path) -> None:
        built = library.with_suffix(".o")
        try:
            output_of("g++", "-std=c++20", "-w", "-fPIC", "-c", _source(name), *header_flags(), *flags, "-o", built)
            _rename(built, _new_names(_symbols([built])))
            output_of("g++", "-shared", built, *flags, "-o", library)
        except KernelFailure as failure:
            raise NotEmulated(f"its CUDA runtime cannot be built with these headers: {failure}") from None

    return cached(f"{name}.so", (_source(name).read_text(), flags, str(version), compilers(), PREFIX), make)


def _symbols(files: Sequence[Path], *options: str) -> set[str]:
    lines = output_of("nm", "--extern-only", "--portability", "--no-demangle", *options, *files).splitlines()
    return {line.partition(" ")[0] for line in lines if line and not line.endswith(":")}


def _new_names(symbols: Iterable[str]) -> dict[str, str]:
    return {
        name: PREFIX + name for name in sorted(symbols) if NVIDIA_NAME.fullmatch(name) or TORCH_NAME.fullmatch(name)
    }


def _rename(file: Path, new_names: Mapping[str, str]) -> None:
    output_of("objcopy", *(f"--redefine-sym={old}={new}" for old, new in new_names.items()), file)
