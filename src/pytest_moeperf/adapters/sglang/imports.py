"""Importing SGLang's MoE functions outside a server."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from ..shared.marlin import TYPE_IDS, WeightType


def module_if_there(name: str) -> Any:
    """Returns None in a release that does not have it."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    return None


@cache
def module_alone(name: str) -> Any:
    """Without the packages that it lies in, which import most of a server. Returns None if there is no such file."""
    file = Path(import_module("sglang").__path__[0], *name.split(".")[1:]).with_suffix(".py")
    spec = spec_from_file_location(name, file)
    if not (file.exists() and spec and spec.loader):
        return None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def provide_sgl_kernel(may_be_real: bool) -> None:
    """That package of compiled kernels is tied to one torch. The MoE functions need little of it."""
    with suppress(ImportError):
        if may_be_real and hasattr(import_module("sgl_kernel"), "moe_sum_reduce"):
            return
    types = SimpleNamespace(uint4b8=WeightType(TYPE_IDS[4]), uint8b128=WeightType(TYPE_IDS[8]), float8_e4m3fn=None)
    members = {
        "moe_align_block_size": _align_with_jit_kernel,
        "moe_sum_reduce": _sum_with_triton_kernel,
        "scalar_types": types,
        "__path__": [],
        "__getattr__": _absent,
    }
    for name in ("sgl_kernel", "sgl_kernel.scalar_type"):
        vars(module := ModuleType(name)).update(members)
        sys.modules[name] = module


def _align_with_jit_kernel(*arguments: object) -> None:
    """SGLang also ships this kernel as source, with the same arguments."""
    import_module("sglang.kernels.ops.moe.moe_align").moe_align_block_size(*arguments)


def _sum_with_triton_kernel(slots: Tensor, out: Tensor, factor: float) -> None:
    """SGLang also has this kernel in Triton, with the same arguments."""
    import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels").moe_sum_reduce_triton(slots, out, factor)


def _absent(name: str) -> Callable[..., None]:
    """Modules on the way import many more of its names, which they do not call."""

    def called(*_: object, **__: object) -> None:
        raise ImportError(f"sgl_kernel is not installed, and its {name} is needed")

    if name.startswith("__"):
        raise AttributeError(name)
    return called


@cache
def marlin_layer() -> Callable[..., Tensor]:
    """Its package would import all of SGLang's layers, so a bare one takes that package's place."""
    moe = import_module("sglang.srt.layers.moe")
    if (name := f"{moe.__name__}.fused_moe_triton") not in sys.modules:
        align = import_module(f"{moe.__name__}.moe_runner.triton_utils").moe_align_block_size
        vars(package := ModuleType(name)).update(
            __path__=[f"{moe.__path__[0]}/fused_moe_triton"], moe_align_block_size=align
        )
        sys.modules[name] = package
    return import_module(f"{name}.fused_marlin_moe").fused_marlin_moe  # type: ignore[no-any-return]
