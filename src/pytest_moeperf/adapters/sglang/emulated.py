"""SGLang's JIT modules on the emulator. They are built from the source that is installed."""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from pytest_moeperf import ptx

from .imports import module_if_there

BUILDING = "sglang.kernels.jit.utils.compile"
MARLIN_BODY = '#include "marlin_template.h"'


@cache
def emulate_sglang(card: ptx.Card) -> None:
    """SGLang runs nvcc itself, in place of the `load_inline` of torch or of tvm-ffi."""
    import_module("sglang")
    if not (loader := module_if_there(f"{BUILDING}.loader")):
        raise ptx.NotEmulated("this sglang builds its kernels in another way; 1.0.1 is known")
    # SGLang still works out the sources and the flags. Its search for an earlier build is then answered with ours.
    # It is never given the path, since it deletes the folder of a build that does not load.
    load, loader._load = loader._load, lambda module: module
    loader._find_prebuilt = lambda *, spec, scope: load(_build(spec, card))


def _build(spec: Any, card: ptx.Card) -> Path:
    toolchain, definitions = import_module(f"{BUILDING}.toolchain"), ""
    folders = [*toolchain.base_include_paths(), *spec.include_paths]
    units = [(unit.is_cuda, unit.source or f'#include "{unit.filename}"') for unit in spec.translation_units()]
    sources = [text for is_cuda, text in units if is_cuda]
    for file in map(Path, spec.sources):
        if MARLIN_BODY in (text := file.read_text()):
            # The host code needs only the kernel's declaration, so an edit to the body does not rebuild it.
            host = text.replace(MARLIN_BODY, "namespace sglang::device::marlin_moe { using namespace marlin; }")
            sources[0], folders = sources[0].replace(f'#include "{file}"', host), [file.parent, *folders]
            definitions = f'#include <tuple>\n#include <variant>\n#include "kernel.h"\n{MARLIN_BODY}'
    includes = [f"-I{folder}" for folder in folders]
    compiler = ptx.Compiler(card, [*spec.cuda_cflags, *includes], [*spec.cflags, *includes])
    libraries = [*toolchain.base_link_flags(with_device=False), *spec.ldflags]
    return compiler.library(sources, [text for is_cuda, text in units if not is_cuda], libraries, definitions)
