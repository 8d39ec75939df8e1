"""Whether AMX, CUDA and SM100 are usable here, and if not, why."""

import ctypes
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .errors import BadInput, one_of
from .markers import HARDWARE

CPUINFO = Path("/proc/cpuinfo")
OTHER_SPELLINGS = {"rdrand": "rdrnd", "sha_ni": "sha"}
AMX_FLAGS = ("amx_tile", "amx_int8", "amx_bf16")
# The compute capabilities that FlashInfer's block-scaled grouped GEMM accepts.
SM100_FAMILY = ((10, 0), (10, 3), (10, 7))
# For each marker, the value of --moe-emulate that stands in for it.
EMULATORS = {"amx": "amx", "cuda": "cuda", "sm100": "cuda"}
# The tables say this for calls on the emulated GPU that were made of torch's operators alone.
NO_LAUNCH = "torch on the CPU"

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3


@dataclass(frozen=True)
class Needs:
    """Hardware that a kernel is written for. It becomes the marker of the same name."""

    marker: str
    fallback: bool | str = False
    """Also run without that hardware: anywhere if True, or on a CPU with the flag named here."""

    def __post_init__(self) -> None:
        one_of("hardware", self.marker, HARDWARE)
        if not isinstance(self.fallback, bool | str):
            raise BadInput(f"fallback is True or the name of a CPU flag, not {self.fallback!r}")

    def obstacle(self, emulated: str = "") -> str | None:
        """Why this cannot run here, not even on its fallback, or on the emulator that is named."""
        reason = None if EMULATORS[self.marker] == emulated else why_unusable(self.marker)
        if reason is None or self.fallback is True:
            return None
        if not self.fallback:
            return f"needs {self.marker}: {reason}"
        if self.fallback in cpu_flags():
            return None
        return f"needs {self.marker} or {self.fallback}: {reason}, and no {self.fallback}"


def why_unusable(marker: str) -> str | None:
    """Takes `amx`, `cuda` or `sm100`, and returns why this machine lacks that hardware, or None if it has it."""
    if marker == "amx":
        return _amx_obstacle()
    if isinstance(device := gpu(), str):
        return device
    if marker == "sm100" and device.capability not in SM100_FAMILY:
        return f"{device.name} is SM{device.capability[0]}{device.capability[1]}, not SM100, SM103 or SM107"
    return None


def shown_isa(isa: str, emulated: str) -> str:
    return f"{isa} (emulated)" if emulated == "cuda" or (emulated and "amx" in isa.lower()) else isa


@cache
def cpu_info() -> dict[str, object]:
    import cpuinfo

    return dict(cpuinfo.get_cpu_info())


def cpu_name() -> str:
    return str(cpu_info().get("brand_raw", "unknown CPU"))


@cache
def cpu_flags() -> frozenset[str]:
    """Returns this CPU's flags, by Linux's names and by py-cpuinfo's, which is not asked since a worker may lack it."""
    text = CPUINFO.read_text() if CPUINFO.exists() else ""
    flags = {flag for line in re.findall(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE) for flag in line.split()}
    return frozenset(flags | {OTHER_SPELLINGS.get(flag, flag.replace("_", "")) for flag in flags})


@cache
def _amx_obstacle() -> str | None:
    if missing := [flag for flag in AMX_FLAGS if flag not in cpu_flags()]:
        return f"this CPU has no {missing[0]}"
    if error := request_amx_permission():
        return f"Linux refused the use of AMX tiles ({error}); it takes Linux 5.16 or later, and a VM that allows it"
    return None


def request_amx_permission() -> str | None:
    """Ask Linux for the tile registers, for this process. Returns its refusal."""
    libc = ctypes.CDLL(None, use_errno=True)
    refused = libc.syscall(*map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA)))
    return os.strerror(ctypes.get_errno()) if refused else None


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory: int
    exclusive: bool = False
    """It is in exclusive-process mode, and so admits one worker at a time."""


@cache
def gpu() -> Gpu | str:
    """The first visible GPU, or why there is none. Asks the driver, since the worker's torch may not be ours."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    device = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return f"the NVIDIA driver shows no GPU (CUDA error {status}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    name, major, minor, memory = ctypes.create_string_buffer(256), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    driver.cuDeviceGetAttribute(ctypes.byref(mode := ctypes.c_int()), _COMPUTE_MODE, device)
    return Gpu(name.value.decode(), (major.value, minor.value), memory.value, mode.value == _EXCLUSIVE_PROCESS)


def gpu_is_exclusive() -> bool:
    return isinstance(device := gpu(), Gpu) and device.exclusive


def cuda_driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver was made for."""
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10
