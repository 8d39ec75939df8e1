"""Weights and batches are nested dataclasses and lists of tensors."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

from torch import Tensor

Tree = TypeVar("Tree")


def map_tensors(tree: Tree, change: Callable[[str, Tensor], Tensor], path: str = "") -> Tree:
    """A copy in which `change(path, tensor)` replaces each tensor."""
    changed: Any = tree
    if isinstance(tree, Tensor):
        changed = change(path, tree)
    elif isinstance(tree, list):
        changed = [map_tensors(item, change, f"{path}[{index}]") for index, item in enumerate(tree)]
    elif is_dataclass(tree) and not isinstance(tree, type):
        parts = {f.name: map_tensors(getattr(tree, f.name), change, f"{path}.{f.name}") for f in fields(tree)}
        changed = replace(tree, **parts)
    return cast(Tree, changed)


def named_tensors(tree: object, path: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    map_tensors(tree, tensors.setdefault, path)
    return tensors
