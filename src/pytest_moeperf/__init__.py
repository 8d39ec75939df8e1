"""Accuracy tests and benchmarks for quantized Mixture-of-Experts kernels.

The names in `__all__` are the public API. Every submodule but `ptx` is private. `__init__.pyi` gives the types.
"""

from importlib import import_module

# Loaded on first use: every pytest run imports this package, and most of them have no use for torch.
_NAMES = {
    "assertions.grouped_gemm": ("assert_grouped_gemm_close",),
    "assertions.layer": ("assert_moe_close",),
    "assertions.routing": ("assert_routing_close",),
    "core.arithmetic": ("Arithmetic", "MAX_PARTIAL_SUMS"),
    "core.errors": ("KernelFailure",),
    "core.hardware": ("Needs", "cpu_flags", "why_unusable"),
    "core.machine": ("cores_of",),
    "core.memory": ("Memory",),
    "formats.gguf": ("GGUF", "RARER_GGUF"),
    "formats.matrices": ("Matrices",),
    "kernels.base": ("Call", "Kernel", "UNKNOWN"),
    "kernels.function": ("as_kernel",),
    "kernels.serving": ("Deployment", "Serving"),
    "kernels.stacking": ("gate_and_up",),
    "kernels.staging": ("bind_dense",),
    "kernels.torch_base": ("TorchKernel",),
    "models.model": ("Model",),
    "models.router": ("ROUTER_FEATURES", "Router"),
    "ops.align": ("AlignBatch",),
    "ops.base": ("format_of", "formats_of"),
    "ops.case": ("Case", "WHOLE_ROW"),
    "ops.export": ("ExportBatch",),
    "ops.forward": ("LAYER_FEATURES", "LayerDescription"),
    "ops.grouped_gemm": ("GroupedBatch",),
    "ops.layer": ("LayerBatch",),
    "ops.routed_gemm": ("RoutedBatch", "production_block"),
    "ops.router": ("RouterBatch",),
    "ops.weights": ("GemmWeights", "LayerWeights"),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
_MODULES = {"nibbles": "formats.nibbles", "ggml_build": "formats.ggml_build", "ptx": "ptx"}
__all__ = sorted(_HOMES | _MODULES)


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f".{_MODULES[name]}", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
