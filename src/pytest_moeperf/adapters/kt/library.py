"""Finding kt-kernel, as a wheel or as a CMake build folder, and what a release of it lacks."""

import sys
from collections.abc import Iterable
from functools import reduce
from importlib import import_module
from importlib.machinery import PathFinder
from typing import Any

PACKAGE, EXTENSION = "kt_kernel", "kt_kernel_ext"


def _first_on_the_path() -> str:
    """A wheel has the extension inside its package, and a build folder has it alone. A process can load only one."""
    for folder in sys.path:
        for name in (PACKAGE, EXTENSION):
            if PathFinder.find_spec(name, [folder]):
                return name
    return PACKAGE


MODULE = _first_on_the_path()


def extension() -> Any:
    module = import_module(MODULE)
    return module if MODULE == EXTENSION else module.kt_kernel_ext


def first_lacking(names: Iterable[str]) -> str | None:
    """The names are dotted, as in `moe.MOEConfig.max_len`."""
    for name in names:
        try:
            reduce(getattr, name.split("."), extension())
        except AttributeError:
            return name
    return None
