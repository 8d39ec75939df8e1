"""Running a user's build command, so that nothing of it outlives an interruption."""

import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

# make and ninja delete their half-written files when they are asked to end, which takes a moment.
ENDING_SECONDS = 3


def run_shell(command: str, folder: Path, variables: Mapping[str, str], log: Path) -> int:
    """Returns its status."""
    with log.open("wb") as output:
        shell = subprocess.Popen(
            command, shell=True, cwd=folder, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        return shell.wait()
    except BaseException:
        # On Ctrl-C the shell may have ended already.
        with suppress(psutil.Error):
            _end_with_descendants(psutil.Process(shell.pid))
        raise


def _end_with_descendants(root: psutil.Process) -> None:
    """Each is stopped before its children are listed, so that it starts no more. ninja's have groups of their own."""
    processes = [root]
    # The list grows as it is walked.
    for process in processes:
        with suppress(psutil.Error):
            process.suspend()
            processes += process.children()
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
            process.resume()
    _, survivors = psutil.wait_procs(processes, ENDING_SECONDS)
    for process in survivors:
        with suppress(psutil.Error):
            process.kill()
