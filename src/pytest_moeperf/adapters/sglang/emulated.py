"""SGLang on the emulator. Its JIT modules are built from the source that is installed."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from pytest_moeperf import ptx

from ..shared.emulated import scaled_fp8_quant
from ..shared.marlin_layout import align_with_skipped
from .imports import module_if_there, provide_sgl_kernel

BUILDING = "sglang.kernels.jit.utils.compile"
MARLIN_BODY = '#include "marlin_template.h"'
# In a DLPack tensor, the kind of device comes after the address.
DEVICE_OFFSET, CUDA = 8, 2


@cache
def emulate_sglang(gpu: ptx.Card) -> None:
    ptx.pretend(gpu)
    import_module("sglang")
    ptx.nvcc()
    provide_sgl_kernel(may_be_real=False)
    if not (loader := module_if_there(f"{BUILDING}.loader")):
        raise ptx.NotEmulated("this sglang builds its kernels in another way; 1.0.1 is known")
    # SGLang still works out the sources and the flags. Its search for an earlier build is then answered with ours.
    loader._find_prebuilt, loader._load = lambda *, spec, scope: _Module(spec, gpu), lambda module: module


def replace_cuda_steps(module: Any, configs: Any) -> None:
    """For the modules of the Triton layer and of its configs."""
    configs.get_device_name = lambda: ptx.L40S.name
    configs._get_cuda_shared_memory_per_block_optin = lambda: ptx.L40S.shared_bytes
    # Off a GPU it would borrow the CUDA kernels of a vLLM that lies beside it, instead of using torch and Triton.
    module._has_vllm_ops = False
    module.moe_align_block_size = lambda ids, block, experts: align_with_skipped(ids, experts, block)
    kernels: Any = import_module(module.invoke_fused_moe_kernel.__module__)
    kernels.scaled_fp8_quant = scaled_fp8_quant
    # At top 1 the output is written directly. Only its branch for no GPU then sums an unwritten buffer over it.
    add_up = module.moe_sum_reduce_triton
    module.moe_sum_reduce_triton = lambda slots, *rest: add_up(slots, *rest) if slots.shape[1] > 1 else None


class _Module:
    def __init__(self, spec: Any, gpu: ptx.Card) -> None:
        units = spec.translation_units()
        if len(units) != 1 or not (source := units[0].source):
            raise ptx.NotEmulated(f"{spec.module_name} is built from several units")
        toolchain, definitions = import_module(f"{BUILDING}.toolchain"), ""
        folders = [*toolchain.base_include_paths(), *spec.include_paths]
        for file in map(Path, spec.sources):
            if MARLIN_BODY in (text := file.read_text()):
                # The host code needs only the kernel's declaration, so an edit to the body does not rebuild it.
                host = text.replace(MARLIN_BODY, "namespace sglang::device::marlin_moe { using namespace marlin; }")
                source, folders = source.replace(f'#include "{file}"', host), [file.parent, *folders]
                definitions = f'#include <tuple>\n#include <variant>\n#include "kernel.h"\n{MARLIN_BODY}'
        compiler = ptx.Compiler(gpu, [*spec.cuda_cflags, *(f"-I{folder}" for folder in folders)])
        ffi = import_module("tvm_ffi")
        path, self._host = compiler.host_code(source, toolchain.base_link_flags(with_device=False), definitions)
        self._module = ffi.load_module(str(path))

    def __getattr__(self, name: str) -> Callable[..., object]:
        function = getattr(self._module, name)

        def call(*arguments: object) -> object:
            with self._host.called_with({}):
                return function(*arguments)

        return call
