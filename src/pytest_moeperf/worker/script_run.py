"""Running a script as its reader would, under a worker's interpreter and variables, but without this package."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

# An entry of None makes the import fail. The exit status is 1 for an exception too, so the ending goes to a file.
RUNNER = """
import sys, torch
script, report, *blocked = sys.argv[1:]
sys.modules.update(dict.fromkeys(blocked))
variables = {"__name__": "__main__", "__file__": script}
try:
    exec(compile(open(script, "rb").read(), script, "exec"), variables)
except BaseException as error:
    raised = type(error).__name__ if isinstance(error, Exception) else ""
    torch.save((raised, not raised and "problems" in variables, variables.get("got")), report)
    raise
"""


@dataclass(frozen=True)
class ScriptRun:
    status: int
    """Negative for a signal."""
    last_line: str
    raised: str = ""
    """The name of the exception that ended it, if one did."""
    finished: bool = False
    """It came to its own checks, and failed them."""
    output: Tensor | None = None


def run_script(script: Path, search_path: list[str], with_suite: bool = False) -> ScriptRun:
    blocked = [] if with_suite else ["pytest_moeperf"]
    folders = [*search_path, *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "ending")
        process = subprocess.run(
            [sys.executable, "-P", "-c", RUNNER, str(script), str(report), *blocked],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(folders)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        ending = torch.load(report) if report.exists() else ()
    return ScriptRun(process.returncode, process.stderr.strip().rpartition("\n")[2], *ending)
