"""The GPUs that can be emulated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """A GPU, as far as libraries ask about it."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most that a block can ask for."""
    memory_bytes: int = 80 * 2**30
    l2_bytes: int = 50 * 2**20
    resident_threads: int = 2048
    """The most that one multiprocessor holds."""


H100 = Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448)
B200 = Card("NVIDIA B200", (10, 0), 148, 232448, 180 * 2**30, 126 * 2**20)
L40S = Card("NVIDIA L40S", (8, 9), 142, 101376, 48 * 2**30, 96 * 2**20, 1536)
CARDS = {"h100": H100, "b200": B200, "l40s": L40S}
# These hold for all three. A block may have that much shared memory without asking for more first.
REGISTERS, USUAL_SHARED_BYTES = 65536, 48 * 1024
