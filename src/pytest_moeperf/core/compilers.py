"""What decides a compiler's output besides its sources and options. It goes into the key of all that is kept."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

# gcc, clang, nvcc and the linker read these themselves, so no command line shows them.
COMPILER_VARIABLES = re.compile(
    r"CPATH|(C|CPLUS)_INCLUDE_PATH|LIBRARY_PATH|LD_RUN_PATH|COMPILER_PATH|GCC_EXEC_PREFIX|CCC_OVERRIDE_OPTIONS|NVCC_\w+"
)


def compiler_key(*commands: str) -> tuple[object, ...]:
    """The variables, and the identity of each command, such as `gcc` or `ccache clang -m64`. It may be missing."""
    variables = sorted(pair for pair in os.environ.items() if COMPILER_VARIABLES.fullmatch(pair[0]))
    return variables, [(command, _programs_in(command)) for command in commands]


def _programs_in(command: str) -> list[tuple[str, bytes]]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = [command]
    programs = [Path(program) for program in map(shutil.which, words) if program]
    return [_identity(program, program.stat().st_ctime_ns) for program in programs]


@cache
def _identity(program: Path, _changed: int) -> tuple[str, bytes]:
    """A wrapper stays the same when its compiler is upgraded, and a version stays the same when a wrapper is edited."""
    content, version = "", b""
    with suppress(OSError), program.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        untranslated = os.environ | {"LC_ALL": "C"}
        version = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, env=untranslated, check=False
        ).stdout
    return content, version
