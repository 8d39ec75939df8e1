"""How `moeperf pick` asks an adapter for the commands that serve a model on its kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..models.model import Model


@dataclass(frozen=True)
class Deployment:
    """What was measured, and what the user has of the model."""

    model: Model
    format: str
    """A weight format, or one of llama.cpp's file types."""
    threads: int
    numa_nodes: tuple[int, ...]
    preset: str | None = None
    hub_id: str | None = None
    folder: Path | None = None
    """The model's folder, if it has the weights as safetensors."""
    gguf: Path | None = None
    """The GGUF file that was measured, or the folder of its parts."""


@dataclass(frozen=True)
class Serving:
    checkpoint: str
    """In a sentence or two, which weights it takes."""
    commands: Sequence[Sequence[str]]
    """The words of each, not quoted. The last starts the server."""
