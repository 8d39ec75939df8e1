"""Operations: for each, its inputs, its reference and its cost."""

from typing import Any

from .base import Operation
from .export import Export
from .layer import Layer

OPS: dict[str, Operation[Any, Any]] = {"layer": Layer(), "export": Export()}
