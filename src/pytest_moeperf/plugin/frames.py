"""How a crash's C frames are shown."""

from collections.abc import Sequence
from pathlib import Path

# Nobody rebuilds these to find a kernel's fault.
RUNTIMES = (
    "libc.",
    "libm.",
    "libpthread",
    "libstdc++",
    "libgcc",
    "libgomp",
    "libffi",
    "libpython",
    "libtorch",
    "_ctypes",
)
HOW_TO_BUILD = (
    "  Build it with -g, and do not strip it.",
    "  With CMake, use -DCMAKE_BUILD_TYPE=RelWithDebInfo, since pybind11 strips a Release build even with -g.",
    "  For kt-kernel's install.sh or pip install, set CPUINFER_BUILD_TYPE=RelWithDebInfo.",
)


def frame_lines(frames: Sequence[str]) -> list[str]:
    if not frames:
        return []
    # gdb names a frame's library only where it knows no source line.
    libraries = [Path(frame.rpartition(" () from ")[2]).name for frame in frames if " () from " in frame]
    without_symbols = [name for name in libraries if not name.startswith(RUNTIMES)]
    advice = [f"{without_symbols[0]} has no debug symbols.", *HOW_TO_BUILD] if without_symbols else []
    return ["C frames, from gdb:", *frames, *advice]
