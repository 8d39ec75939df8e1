"""Operations: for each, its inputs, its reference and its cost."""

from typing import Any

from .base import Operation
from .export import Export
from .grouped_gemm import GroupedGemm
from .layer import Layer
from .routed_gemm import RoutedGemm

OPS: dict[str, Operation[Any, Any]] = {
    "layer": Layer(),
    "export": Export(),
    "routed_gemm": RoutedGemm(),
    "grouped_gemm": GroupedGemm(),
}
