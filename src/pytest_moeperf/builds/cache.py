"""Builds are kept between commands, each in a folder that is named after all that went into it."""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path

from ..core.compilers import compiler_key
from ..core.hardware import cpu_flags
from ..core.locks import locked
from ..core.row import digest

# Build systems read these, besides any that the command names itself.
BUILD_VARIABLES = re.compile(r"CC|CXX|\w*FLAGS|CMAKE_\w+|CUDA\w+|TORCH_CUDA_ARCH_LIST|CPUINFER_\w+|PKG_CONFIG_PATH")
# A command does not say which compilers it will run, so all that it may find count.
COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "icx", "icpx", "nvcc", "rustc")
NAMING_A_COMPILER = ("CC", "CXX", "CUDACXX", "CUDAHOSTCXX", "NVCC_CCBIN")
BUILD_FOLDER = re.compile(r"([0-9a-f]{40,64}|working\d+)-[0-9a-f]{12}")
# A baseline moves on with every rebase, and a build may take gigabytes.
UNUSED_DAYS = 30
# This part of the key keeps us out of 0.2.0's folders. Those are worktrees, whose refs and settings are the user's own.
LAYOUT = "clone"


@contextmanager
def commit_folder(cache: Path, commit: str, command: str | None) -> Iterator[Path]:
    """It waits for any other command that is building the same."""
    folder = _folder(cache, commit, command)
    with _using(folder, wait=True):
        yield folder


@contextmanager
def working_folder(cache: Path, command: str | None) -> Iterator[Path]:
    """This one changes with each command, so one that is in use is passed over."""
    for number in count(1):
        folder = _folder(cache, f"working{number}", command)
        with _using(folder, wait=False) as is_ours:
            if is_ours:
                yield folder
                return


def remove_unused(cache: Path) -> None:
    for lock_file in cache.glob("*.lock"):
        with suppress(OSError):
            if BUILD_FOLDER.fullmatch(lock_file.stem) and time.time() - lock_file.stat().st_mtime > UNUSED_DAYS * 86400:
                _remove_unless_locked(lock_file)


def _remove_unless_locked(lock_file: Path) -> None:
    with locked(lock_file, wait=False) as is_ours:
        if is_ours:
            shutil.rmtree(lock_file.with_suffix(""), ignore_errors=True)
            lock_file.with_suffix(".log").unlink(missing_ok=True)
            lock_file.unlink()


def _folder(cache: Path, source: str, command: str | None) -> Path:
    named = re.findall(r"\$\{?(\w+)", command or "")
    variables = sorted(pair for pair in os.environ.items() if pair[0] in named or BUILD_VARIABLES.fullmatch(pair[0]))
    # A home folder may be shared between machines, and builds are often for the native CPU or for one torch.
    machine = sys.executable, sorted(cpu_flags()), version("torch")
    key = digest(LAYOUT, command, Path.cwd().resolve(), variables, machine, command and compiler_key(*_compilers()))
    return cache.resolve() / f"{source}-{key >> 16:012x}"


def _compilers() -> list[str]:
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return [*COMPILERS, str(toolkit / "bin/nvcc"), *(os.environ.get(name, "") for name in NAMING_A_COMPILER)]


@contextmanager
def _using(folder: Path, wait: bool) -> Iterator[bool]:
    """The time of the lock file says when the folder was last used."""
    lock_file = folder.with_suffix(".lock")
    try:
        with locked(lock_file, wait) as is_ours:
            yield is_ours
    finally:
        # Some releases of filelock delete the file as they unlock it, so it is touched afterwards.
        with suppress(OSError):
            lock_file.touch()
