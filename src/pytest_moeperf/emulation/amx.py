"""Building the emulator of AMX tiles, which is amx.c, and reading its counts."""

import ctypes
import os
import platform
import sys
from collections import Counter
from functools import cache
from itertools import count, takewhile
from pathlib import Path

from ..core.errors import KernelFailure, NotEmulated
from ..core.hardware import cpu_flags
from .building import preloading, shared_library

SOURCE = Path(__file__).with_suffix(".c")
CPUID_SWITCH = "MOEPERF_AMX_CPUID"
REFUSAL = r"^AMX emulator: (.*)$"
# A library may load a configuration in case it needs the tiles, so these show nothing about a call.
CONFIGURING = ("ldtilecfg", "sttilecfg", "tilerelease")


@cache
def built(source: Path = SOURCE) -> Path | str:
    """The library, or why there is none."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "it takes Linux on x86-64"
    try:
        return shared_library("libmoeperf-amx", source.read_text(), "-fopenmp-simd", "-pthread", "-ldl", "-lm")
    except NotEmulated as error:
        return str(error)


def why_no_cpuid() -> str | None:
    """Why libraries that ask CPUID are not told of tiles. Those that hear of tiles take AVX-512 for granted."""
    missing = [flag for flag in ("avx512_bf16", "cpuid_fault") if flag not in cpu_flags()]
    return f"this CPU has no {missing[0]}" if missing else None


def environment(library: Path) -> dict[str, str]:
    """The variables that load the library."""
    return preloading(library, os.environ) | ({} if why_no_cpuid() else {CPUID_SWITCH: "1"})


def executed() -> Counter[str]:
    """The tile instructions that this process has executed so far, by kind."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "moeperf_amx_counts"):
        raise KernelFailure("the AMX emulator was not loaded; a launcher must pass LD_PRELOAD and LD_LIBRARY_PATH on")
    names = ctypes.pointer(ctypes.c_char_p.in_dll(process, "moeperf_amx_names"))
    counts = ctypes.pointer(ctypes.c_uint64.in_dll(process, "moeperf_amx_counts"))
    return Counter({names[kind].decode(): counts[kind] for kind in takewhile(names.__getitem__, count())})
