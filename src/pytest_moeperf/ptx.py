"""The public face of the PTX emulator, for the adapter of a CUDA library: `from pytest_moeperf import ptx`."""

from .core.errors import NotEmulated
from .emulation.building import c_compiler, cached, content_of, output_of
from .emulation.ptx.cards import B200, H100, L40S, Card
from .emulation.ptx.cuda_cpp.host_code import HostCode
from .emulation.ptx.cuda_cpp.nvcc import Compiler
from .emulation.ptx.kernel import PtxKernel
from .emulation.ptx.start import pretend
from .emulation.ptx.toolkit import nvcc
from .emulation.ptx.translation.program import LANES

__all__ = ["B200", "H100", "L40S", "LANES", "Card", "NotEmulated", "PtxKernel", "pretend"]
# These are for a library that compiles its kernels, or launches them from compiled host code.
__all__ += ["Compiler", "HostCode", "c_compiler", "cached", "content_of", "nvcc", "output_of"]
