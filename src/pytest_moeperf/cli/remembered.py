"""Printing a command's last answer again, if nothing that it rests on has changed. Importing torch takes seconds."""

import json
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ..core.files import replace_file
from ..core.machine import cache_folder, usable_cores
from ..core.row import digest
from ..core.text import table_width

# Hardware and drivers change only across a restart. Installing a system library or a driver rewrites the second file.
BOOT_ID, SYSTEM_LIBRARIES = Path("/proc/sys/kernel/random/boot_id"), "/etc/ld.so.cache"
# These change with each shell and each command.
PASSING_VARIABLES = ("_", "OLDPWD", "SHLVL")


def remembered(command: str, question: object, answer: Callable[[], tuple[str, bool]]) -> str:
    """`answer` also says whether its text will last. Only the last of each command is kept."""
    variables = sorted(item for item in os.environ.items() if item[0] not in PASSING_VARIABLES)
    boot = BOOT_ID.read_text() if BOOT_ID.exists() else ""
    setting = (question, sys.executable, Path.cwd(), variables, boot, usable_cores(), table_width())
    key, file = digest(*setting), cache_folder() / f"{command}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads(file.read_text())
        if kept["key"] == key and all(_stamp(path) == stamp for path, stamp in kept["stamps"]):
            return str(kept["text"])
    start = time.time_ns()
    text, lasts = answer()
    stamps = [(path, _stamp(path)) for path in {*map(str, _sources())}]
    # What changed meanwhile may have been looked at too early.
    if lasts and all(stamp <= start for _, stamp in stamps):
        with suppress(OSError):
            replace_file(file, json.dumps({"key": key, "stamps": stamps, "text": text}).encode())
    return text


def _stamp(path: str) -> int:
    with suppress(OSError, ValueError):
        return Path(path).stat().st_ctime_ns
    return 0


def _sources() -> Iterator[Path | str]:
    """The files that were read, and the folders in which a library or a compiler would appear."""
    from ..formats.ggml_build import places
    from ..kernels.registry import registered

    # Installing a package changes its folder on the path, so only edited modules need a stamp of their own.
    installed = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))
    files = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    yield from (file for file in files if isinstance(file, str) and not file.startswith(installed))
    yield from (SYSTEM_LIBRARIES, *sys.path, *os.get_exec_path())
    libraries = filter(None, (find_spec(top) for spec in registered() if (top := spec.adapter.requires.split(".")[0])))
    folders = [*places(), *(Path(each.origin).parent for each in libraries if each.origin)]
    named = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    for path in (*folders, *map(Path, filter(None, named))):
        yield path
        with suppress(OSError, ValueError):
            yield from path.iterdir()
