"""The memory that a kernel takes."""

from dataclasses import dataclass

from .units import MIB

# This covers pytest and its workers with torch loaded, and the reference's working space.
PROCESSES = 768 * MIB
# Each further worker takes this much, and each further interpreter that has to import torch takes the second.
WORKER, SERVER = 48 * MIB, 160 * MIB


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The bytes that a kernel takes beyond the weights that it is given."""

    copy: int = 0
    """What it keeps for each loaded layer."""
    scratch: int = 0
    """The most that one load or one call takes for a moment."""
    keeps_source: bool = True
    """Whether calls read the tensors given to `load`, so that each layer in a rotation needs its own."""

    def total(self, weights: int, layers: int) -> int:
        return PROCESSES + weights * (layers if self.keeps_source else 1) + self.copy * layers + self.scratch
