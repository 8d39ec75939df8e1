"""Noticing code that was compiled beforehand. It calls the real CUDA runtime, which asks for NVIDIA's driver."""

import ctypes
import inspect
import os
import re
from functools import cache
from pathlib import Path

from ....core.errors import NotEmulated
from ....core.hardware import gpu
from ...building import shared_library
from ..gpu import GPU

REMEDY = "the emulator runs only CUDA C++ that is built from source with torch.utils.cpp_extension.load or load_inline"
CUDA_LIBRARY = re.compile(r"\blib(c10_cuda|torch_cuda|cudart|cublas(Lt)?)\.so[.\d]*")
DRIVER = Path(__file__).with_name("driver.c")


def gap_of_loading(error: BaseException) -> NotEmulated | None:
    """With a CPU build of torch, such code does not even load."""
    library = CUDA_LIBRARY.search(str(error)) if isinstance(error, ImportError | OSError) else None
    return NotEmulated(f"it was compiled beforehand, and needs {library[0]}; {REMEDY}") if library else None


def _report(caller: bytes, is_launch: bool) -> None:
    if is_launch or not _is_importing():
        reason = f"{Path(os.fsdecode(caller)).name} was compiled beforehand, and calls NVIDIA's driver; {REMEDY}"
        GPU.lacks(reason)
        # The runtime remembers that it found no GPU, so from now on it fails without a sign.
        GPU.lasting_gap = GPU.lasting_gap or reason


def _is_importing() -> bool:
    """Many packages look for a GPU as they are imported, and do without one."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "importlib._bootstrap":
        frame = frame.f_back
    return frame is not None


REPORT = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int)(_report)


@cache
def refuse_compiled_code() -> None:
    # The answer is kept, so that it stays that of the machine's own driver.
    gpu()
    path = shared_library("driver", DRIVER.read_text(), "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", "-ldl")
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL), "ptx_report")
    hook.value = ctypes.cast(REPORT, ctypes.c_void_p).value
