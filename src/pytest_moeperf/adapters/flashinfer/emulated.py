"""FlashInfer's kernel, compiled by the CuTe DSL as for an SM100, with its host code launching on the emulator."""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pytest_moeperf import KernelFailure, ptx

KERNEL = "flashinfer.gemm.kernels.grouped_gemm_masked_blackwell"
# The DSL's host code calls the runtime by names of its own. A launch's description starts with its seven sizes.
RUNTIME = """
struct { int (*launch)(const char *, unsigned *, void **), (*registers)(), (*attribute)(int), (*unknown)(); } ptx_card;
typedef struct { unsigned sizes[7], unused; void *stream; unsigned (*attributes)[18]; unsigned count; } Launch;
enum { CLUSTER_SIZES = 4 };

int _cudaLaunchKernelEx(const Launch *launch, void *kernel, void **arguments) {
    // The DSL itself raises the limit of shared memory to what it launches with.
    unsigned sizes[9] = {[7] = 1, ~0u >> 1};
    __builtin_memcpy(sizes, launch->sizes, sizeof launch->sizes);
    for (unsigned (*it)[18] = launch->attributes; it < launch->attributes + launch->count; it++)
        if ((*it)[0] == CLUSTER_SIZES) sizes[7] = (*it)[2] * (*it)[3] * (*it)[4];
    return ptx_card.launch("", sizes, arguments) < 0;
}
int _cudaDeviceGetAttribute(int *value, int which) { return (*value = ptx_card.attribute(which)) < 0; }
int _cudaGetDevice(int *device) { return *device = 0; }
int _cudaLibraryGetKernel(void **kernel) { return *kernel = kernel, 0; }
int _cuKernelGetAttribute(int *value) { return *value = 0; }
int _cudaLibraryLoadData(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
"""


@cache
def emulate_flashinfer(gpu: ptx.Card) -> None:
    """The DSL launches with NVIDIA's driver, so its `compile` is replaced."""
    import_module("flashinfer")
    try:
        module: Any = import_module(KERNEL)
    except ModuleNotFoundError as error:
        raise ptx.NotEmulated(f"this flashinfer lacks {error.name}; flashinfer-python[cu13]==0.7.8 is known") from None
    module.cute.compile = partial(_compiled, gpu, module.cute.compile)
    # It would ask NVIDIA's driver. Each multiprocessor holds one cluster of one block.
    module.get_max_active_clusters = lambda _: gpu.multiprocessors


def _compiled(gpu: ptx.Card, compile_: Callable[..., Any], kernel: object, *examples: object) -> Callable[..., None]:
    def make(folder: Path) -> None:
        folder.mkdir()
        # The options are split at spaces, so the folder goes by a name that has none.
        descriptor = os.open(folder.parent, os.O_RDONLY)
        try:
            options = f"--gpu-arch=sm_{gpu.capability[0]}{gpu.capability[1]}a --dump-dir=/proc/self/fd/{descriptor}"
            function = compile_(kernel, *examples, options=f"{options} --keep-ptx --generate-line-info")
            (folder / "kernel.json").write_text(json.dumps([function.function_name, function.__ptx__]))
        finally:
            os.close(descriptor)
        function.export_to_c(str(folder.parent), "host", "host")
        (runtime := folder.with_name("runtime.c")).write_text(RUNTIME)
        linking = ("-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", folder / "host.so")
        ptx.output_of(*ptx.c_compiler(), folder.with_name("host.o"), runtime, *linking)

    settings = sorted(vars(kernel).items()), [example is None for example in examples]
    folder = ptx.cached("flashinfer", (settings, _sources(), RUNTIME, gpu), make)
    name, assembly = json.loads((folder / "kernel.json").read_text())
    host = ptx.HostCode(folder / "host.so", gpu, lambda _: assembly, lambda _: 0)

    def call(*arguments: Any) -> None:
        stream, status = ctypes.c_void_p(), ctypes.c_int()
        addresses = [argument.__c_pointers__()[0] for argument in arguments[:-1] if argument is not None]
        addresses += map(ctypes.addressof, (stream, status))
        with host.called_with({}):
            entry = getattr(host.library, f"_mlir_host__mlir_ciface_{name}")
            entry((ctypes.c_void_p * len(addresses))(*addresses), len(addresses))
        if status.value:
            raise KernelFailure(f"the kernel's host code returned the status {status.value}")

    return call


@cache
def _sources() -> list[str]:
    """The kernel may call into any of the library's modules."""
    modules = (module for name, module in sorted(sys.modules.items()) if name.partition(".")[0] == "flashinfer")
    files = filter(None, (getattr(module, "__file__", None) for module in modules))
    return [version("nvidia-cutlass-dsl"), *map(ptx.content_of, files)]
