"""Running compilers, and keeping what they make by the content of what they were given."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from ..core.compilers import compiler_key
from ..core.errors import KernelFailure, NotEmulated
from ..core.hardware import cpu_flags
from ..core.locks import locked
from ..core.machine import cache_folder
from ..core.row import digest


def build_folder() -> Path:
    return cache_folder() / "emulation"


def cached(name: str, key: object, make: Callable[[Path], object]) -> Path:
    """Takes a file's name and a key, and returns the path of that file in the cache.

    If there is none yet, `make` writes it, in a folder that is then thrown away. The C compiler and the variables that
    compilers read are part of every key.
    """
    stem, dot, suffix = name.partition(".")
    path = build_folder() / f"{stem}-{digest(key, compiler_key(_c_command())):016x}{dot}{suffix}"
    if os.access(path, os.R_OK):
        return path
    lock_file = Path(f"{path}.lock")
    try:
        # xdist's workers often want the same file at once. One makes it, and it appears only when it is whole.
        with locked(lock_file), tempfile.TemporaryDirectory(dir=path.parent) as folder:
            if not os.access(path, os.R_OK):
                make(Path(folder, name))
                Path(folder, name).replace(path)
            lock_file.unlink(missing_ok=True)
    except OSError as error:
        remedy = "set XDG_CACHE_HOME to another folder"
        raise NotEmulated(f"it cannot be built in {path.parent}: {error.strerror}; {remedy}") from error
    return path


@cache
def content_of(file: str) -> str:
    """Takes a file's path, and returns a hash of its content for a key of `cached`. It is empty if there is no file."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if Path(file).is_file() else ""


def output_of(*command: object) -> str:
    """Takes the words of a command, runs it, and returns what it printed. If it fails, so does the kernel."""
    if not shutil.which(str(command[0])):
        raise NotEmulated(f"it needs {command[0]}, which was not found")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line or "undefined" in line]
        cause = "\n".join(errors[:5]) or done.stderr.strip() or f"status {done.returncode}"
        raise KernelFailure(f"{Path(str(command[0])).name} failed: {cause}")
    return done.stdout + done.stderr


def _c_command() -> str:
    return os.environ.get("CC", "").strip() or "cc"


def c_compiler() -> list[str]:
    """Returns the words of the C compiler's command, which CC may name. Without one it raises `NotEmulated`."""
    compiler = shlex.split(_c_command())
    if not shutil.which(compiler[0]):
        raise NotEmulated(f"it takes a C compiler, and {compiler[0]} was not found; install gcc, or name one in CC")
    return compiler


def shared_library(name: str, source: str, *flags: object) -> Path:
    """Our own C, compiled for this CPU. A home folder may be shared between machines, so the CPU is in the key."""

    def make(library: Path) -> None:
        source_file = library.with_suffix(".c")
        source_file.write_text(source)
        try:
            output_of(*c_compiler(), "-shared", "-fPIC", "-O3", "-march=native", source_file, "-o", library, *flags)
        except KernelFailure as failure:
            raise NotEmulated(f"the C compiler {str(failure).splitlines()[0]}") from None

    return cached(f"{name}.so", (source, flags, sorted(cpu_flags()), platform.libc_ver()), make)


def preloading(library: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Those of these variables that change to preload it. LD_PRELOAD cannot hold a path with spaces."""
    added = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return {name: ":".join(filter(None, (variables.get(name), value))) for name, value in added.items()}
