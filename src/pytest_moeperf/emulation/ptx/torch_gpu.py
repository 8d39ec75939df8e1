"""Making torch report the emulated GPU, since libraries choose their code by that. Tensors stay on the CPU."""

import inspect
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .kernel import Card
from .program import LANES
from .syntax import MOST_THREADS


@cache
def pretend(card: Card) -> None:
    """Takes a GPU, and makes `torch.cuda` report it for the life of the process. It returns nothing."""
    properties = SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.multiprocessors,
        shared_memory_per_block_optin=card.shared_bytes,
        max_threads_per_block=MOST_THREADS,
        warp_size=LANES,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_current_stream_capturing": False,
        "get_device_properties": properties,
        "get_device_capability": card.capability,
        "get_device_name": card.name,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.version.cuda = torch.version.cuda or "13.0"
    Tensor.is_cuda = True
    register: Any = torch.library.Library.impl

    def register_for_cpu(library: Any, name: Any, function: Any, dispatch_key: str = "", **options: Any) -> None:
        is_moved = dispatch_key == "CUDA" and library.ns != "aten"
        register(library, name, function, "CPU" if is_moved else dispatch_key, **options)

    torch.library.Library.impl = register_for_cpu  # type: ignore[assignment]


def callers_tensors() -> dict[str, Tensor]:
    """Returns the tensors of the function that called ours, by its names for them, which a failure can then show."""
    variables = inspect.currentframe().f_back.f_back.f_locals  # type: ignore[union-attr]
    return {name: value for name, value in variables.items() if isinstance(value, Tensor)}
