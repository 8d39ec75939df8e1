"""What more can be learnt once a kernel has failed. A passing run comes to none of this."""

import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace

from ..errors import KernelFailure
from ..ops import operation_of
from ..ops.base import Wrong
from ..worker.host import Host
from .own_threads import own_threads
from .trial import Failed

GDB = (
    "-nx",
    "-batch",
    "-iex",
    "set debuginfod enabled off",
    "-ex",
    "echo attached\\n",
    "-ex",
    "continue",
    "-ex",
    "bt 12",
)
GDB_SECONDS = 60
# The interpreter's own frames say nothing about a kernel.
PYTHON_FRAME = re.compile(r" in (_?Py|cfunction_|ffi_call|method_vectorcall)")


def cause_of(failed: Failed) -> str | None:
    if not failed.outputs:
        return None
    trial = replace(failed.trial, case=failed.trial.case.planned(layers=1), token_counts=set(), isas=set())
    wrong = Wrong(failed.batches, failed.outputs, trial.arithmetic, trial.run_all)
    # A kernel that is wrong may well crash on a probe, and its first failure is the one to report.
    with suppress(KernelFailure), own_threads(trial.case):
        return operation_of(trial.case).explain(trial.case, trial.pool.inputs.weights(trial.case), wrong)
    return None


def c_frames(failed: Failed) -> list[str]:
    """Make the crash again with gdb attached. There are no frames if gdb is missing, or may not attach."""
    trial, gdb = failed.trial, shutil.which("gdb")
    if not gdb or trial.spec.process.emulated or trial.spec.process.launcher:
        return []
    trial.worker.call(Host.allow_debuggers)
    command = [gdb, "-p", str(trial.worker.pid), *GDB]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as debugger:  # type: ignore[call-overload]
        next((line for line in debugger.stdout if line.startswith("attached")), None)
        with suppress(KernelFailure):
            trial.run_all(failed.batches)
        trial.pool.restart_worker(trial.job, trial.seat)
        try:
            output = debugger.communicate(timeout=GDB_SECONDS)[0]
        except subprocess.TimeoutExpired:
            debugger.kill()
            return []
    return [line[:200] for line in output.splitlines() if re.match(r"#\d", line) and not PYTHON_FRAME.search(line)]
