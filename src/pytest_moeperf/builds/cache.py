"""Builds are kept between commands, each in a folder that is named after all that went into it."""

import fcntl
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
from ..core.row import digest

# Build systems read these, besides any that the command names itself.
BUILD_VARIABLES = re.compile(r"CC|CXX|\w*FLAGS|CMAKE_\w+|CUDA\w+|TORCH_CUDA_ARCH_LIST|CPUINFER_\w+|PKG_CONFIG_PATH")
# A command does not say which compilers it will run, so all that it may find count.
COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "icx", "icpx", "nvcc", "rustc")
NAMING_A_COMPILER = ("CC", "CXX", "CUDACXX", "CUDAHOSTCXX", "NVCC_CCBIN")
BUILD_FOLDER = re.compile(r"([0-9a-f]{40,64}|working\d+)-[0-9a-f]{12}")
# A base moves on with every rebase, and a build may take gigabytes.
UNUSED_DAYS = 30


@contextmanager
def commit_folder(cache: Path, commit: str, command: str | None) -> Iterator[Path]:
    """It waits for any other command that is building the same."""
    with _locked(folder := _folder(cache, commit, command), fcntl.LOCK_EX):
        yield folder


@contextmanager
def working_folder(cache: Path, command: str | None) -> Iterator[Path]:
    """This one changes with each command, so one that is in use is passed over."""
    for number in count(1):
        with _locked(folder := _folder(cache, f"working{number}", command), fcntl.LOCK_EX | fcntl.LOCK_NB) as is_ours:
            if is_ours:
                yield folder
                return


def remove_unused(cache: Path) -> None:
    for lock in cache.glob("*.lock"):
        with suppress(OSError):
            if BUILD_FOLDER.fullmatch(lock.stem) and time.time() - lock.stat().st_mtime > UNUSED_DAYS * 86400:
                shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                lock.with_suffix(".log").unlink(missing_ok=True)
                lock.unlink()


def _folder(cache: Path, source: str, command: str | None) -> Path:
    named = re.findall(r"\$\{?(\w+)", command or "")
    variables = sorted(pair for pair in os.environ.items() if pair[0] in named or BUILD_VARIABLES.fullmatch(pair[0]))
    # A home folder may be shared between machines, and builds are often for the native CPU or for one torch.
    machine = sys.executable, sorted(cpu_flags()), version("torch")
    key = digest(command, Path.cwd().resolve(), variables, machine, command and compiler_key(*_compilers()))
    return cache.resolve() / f"{source}-{key >> 16:012x}"


def _compilers() -> list[str]:
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    return [*COMPILERS, str(toolkit / "bin/nvcc"), *(os.environ.get(name, "") for name in NAMING_A_COMPILER)]


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    """Opening the lock also notes when the folder was last used."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        try:
            fcntl.flock(lock, how)
            is_ours = True
        except BlockingIOError:
            is_ours = False
        yield is_ours
