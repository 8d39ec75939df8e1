"""The files of code that a worker has loaded. They show whether two builds really differ."""

import os
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import distribution, packages_distributions
from pathlib import Path

import torch  # noqa: F401, since what it imports must count as loaded before any kernel

from ..emulation.building import build_folder
from ..emulation.ptx.coverage import own_sources
from ..emulation.ptx.gpu import GPU

SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
PACKAGE_FOLDERS = ("site-packages", "dist-packages")


@dataclass(frozen=True)
class LoadedCode:
    files: frozenset[str]
    """Every module and shared library, and each source that was compiled for the emulated GPU."""
    kernel: frozenset[str]
    """Those that came with the kernel, and not with Python, torch or the system."""
    named: frozenset[str]
    """Those that the adapter gives as its library."""
    published: frozenset[str]
    """Those of the kernel's that were installed from an index of packages, and so are no build of the user's."""
    programs: frozenset[int] = frozenset()
    """The hashes of the kernels on the emulated GPU, whose PTX may come from any kind of file."""


def _modules() -> dict[str, str]:
    # `vars` keeps lazy modules from importing anything.
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: os.path.realpath(file) for name, file in files.items() if isinstance(file, str) and Path(file).is_file()
    }


def _shared_libraries() -> set[str]:
    fields = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text(errors="replace").splitlines())
    return {row[5] for row in fields if len(row) == 6 and "x" in row[1] and Path(row[5]).is_file()}


_PACKAGES_AT_START = {name.partition(".")[0] for name in sys.modules} | sys.stdlib_module_names
_LIBRARIES_AT_START = _shared_libraries()


def loaded_code(required: str, library_files: tuple[str, ...]) -> LoadedCode:
    modules, libraries = _modules(), _shared_libraries()
    new = {file for name, file in modules.items() if name.partition(".")[0] not in _PACKAGES_AT_START}
    standard = os.path.realpath(sysconfig.get_path("stdlib"))
    packages = tuple(f"{Path(modules[name]).parent}/" for name in ("torch", "numpy") if name in modules)
    new |= {file for file in libraries - _LIBRARIES_AT_START - {*modules.values()} if not file.startswith(packages)}
    kernel = {file for file in new if _package_of(file) or not file.startswith((*SYSTEM_FOLDERS, standard))}
    kernel = _outside_the_emulator(kernel | _existing(own_sources()))
    files = _outside_the_emulator({*modules.values(), *libraries, *_existing(GPU.compiled_files)}) | kernel
    named = {*map(os.path.realpath, library_files), *([modules[required]] if required in modules else [])}
    kernel |= named
    return LoadedCode(
        frozenset(files), frozenset(kernel), frozenset(named), frozenset(_published(kernel)), frozenset(GPU.programs)
    )


def _existing(paths: set[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths if Path(path).is_file()}


def _outside_the_emulator(files: set[str]) -> set[str]:
    """What it builds has the paths of its sources in it, and so says less than they do."""
    folder = build_folder().resolve()
    return {file for file in files if not Path(file).is_relative_to(folder)}


def _package_of(file: str) -> str | None:
    """The top-level name of a file among the installed packages. Wheels keep their libraries in `name.libs`."""
    parts = Path(file).parts
    return next((parts[n + 1].partition(".")[0] for n, part in enumerate(parts) if part in PACKAGE_FOLDERS), None)


def _published(files: set[str]) -> set[str]:
    """pip writes direct_url.json for whatever it installs from a folder, a file or a repository."""
    owners = packages_distributions() if (packages := {*map(_package_of, files)} - {None}) else {}
    from_index = {
        package
        for package in packages
        if any(distribution(owner).read_text("direct_url.json") is None for owner in owners.get(package or "", ()))
    }
    return {file for file in files if _package_of(file) in from_index}
