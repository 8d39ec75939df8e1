"""Building the emulator of AMX tiles, which is amx_emulator.c, and reading its counts."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from functools import cache
from itertools import count, takewhile
from pathlib import Path

from ..errors import KernelFailure
from ..hardware import cpu_flags
from ..machine import cache_folder
from ..row import digest

SOURCE = Path(__file__).with_suffix(".c")
FLAGS = ("-shared", "-fPIC", "-O3", "-march=native", "-fopenmp-simd", "-pthread", "-ldl", "-lm")
CPUID_SWITCH = "MOEPERF_AMX_CPUID"
REFUSAL = r"^AMX emulator: (.*)$"
# A library may load a configuration in case it needs the tiles, so these show nothing about a call.
CONFIGURING = ("ldtilecfg", "sttilecfg", "tilerelease")


@cache
def built(source: Path = SOURCE) -> Path | str:
    """The library, or why there is none."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "it takes Linux on x86-64"
    # A home folder may be shared between machines, and the library is compiled for this one.
    key = digest(source.read_bytes(), FLAGS, sorted(cpu_flags()), platform.libc_ver())
    library = cache_folder() / "amx" / f"libmoeperf-amx-{key:016x}.so"
    if os.access(library, os.R_OK):
        return library
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(compiler[0]):
        return f"it takes a C compiler, and {compiler[0]} was not found; install gcc, or name one in CC"
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # xdist's workers may all be building it, so it appears only when it is whole.
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            command = [*compiler, str(source), "-o", f"{folder}/new.so", *FLAGS]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line]
                return f"the C compiler {compiler[0]} failed: {errors[0] if errors else f'status {done.returncode}'}"
            return Path(folder, "new.so").replace(library)
    except OSError as error:
        return f"it cannot be built in {library.parent}: {error.strerror}; set XDG_CACHE_HOME to another folder"


def why_no_cpuid() -> str | None:
    """Why libraries that ask CPUID are not told of tiles. Those that hear of tiles take AVX-512 for granted."""
    missing = [flag for flag in ("avx512_bf16", "cpuid_fault") if flag not in cpu_flags()]
    return f"this CPU has no {missing[0]}" if missing else None


def environment(library: Path) -> dict[str, str]:
    """The variables that load the library. LD_PRELOAD cannot hold a path with spaces, so it gets only the name."""
    added = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    joined = {name: ":".join(filter(None, (os.environ.get(name), value))) for name, value in added.items()}
    return joined | ({} if why_no_cpuid() else {CPUID_SWITCH: "1"})


def executed() -> Counter[str]:
    """The tile instructions that this process has executed so far, by kind."""
    process = ctypes.CDLL(None)
    if not hasattr(process, "moeperf_amx_counts"):
        raise KernelFailure("the AMX emulator was not loaded; a launcher must pass LD_PRELOAD and LD_LIBRARY_PATH on")
    names = ctypes.pointer(ctypes.c_char_p.in_dll(process, "moeperf_amx_names"))
    counts = ctypes.pointer(ctypes.c_uint64.in_dll(process, "moeperf_amx_counts"))
    return Counter({names[kind].decode(): counts[kind] for kind in takewhile(names.__getitem__, count())})
