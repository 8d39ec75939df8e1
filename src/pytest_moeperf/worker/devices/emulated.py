"""The emulated GPU. Its tensors say `cuda` and take the host's memory, and it is never timed."""

from torch import Tensor

from ...emulation.ptx.gpu import GPU
from ...emulation.ptx.pytorch.device import confine
from .cpu import Cpu


class EmulatedCuda(Cpu):
    name = "cuda"

    def synchronize(self) -> None:
        GPU.synchronize()

    def confine(self, tensor: Tensor) -> None:
        confine(tensor)
