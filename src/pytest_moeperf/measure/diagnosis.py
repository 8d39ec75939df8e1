"""What more can be learnt once a kernel has failed. A passing run comes to none of this."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..core.clock import running_time
from ..core.errors import KernelFailure, NotEmulated
from ..ops import operation_of
from ..ops.base import Wrong
from ..worker.host import Host
from .checks import Check, run
from .own_threads import own_threads
from .pool import WorkerPool

# A fit may need thousands of calls, which take minutes on an emulator, or on threads that share a core.
PROBING_SECONDS = 60
GDB = ("-nx", "-batch", "-iex", "set debuginfod enabled off")
GDB_SCRIPT = ("-ex", "echo attached\\n", "-ex", "continue", "-ex", "bt 12")
# Reading the symbols of a large library takes gdb tens of seconds.
GDB_SECONDS = 60
# The interpreter's own frames say nothing about a kernel.
PYTHON_FRAME = re.compile(r" in (_?Py|cfunction_|ffi_call|method_vectorcall)")


def cause_of(failed: Check, pool: WorkerPool) -> str | None:
    if not failed.outputs:
        return None
    job, end = failed.job.planned(layers=1), running_time() + PROBING_SECONDS

    def probe(batches: Sequence[Any]) -> list[Any]:
        if job.own_batch:
            raise KernelFailure("a test's own call takes no other inputs")
        if running_time() > end:
            raise KernelFailure("the kernel is too slow to probe")
        outputs, checked = run(job, pool, batches)
        if checked.failure:
            raise checked.failure
        return outputs

    wrong = Wrong(failed.batches, failed.outputs, pool.arithmetic(job), probe)
    # A kernel that is wrong may well crash on a probe, and its first failure is the one to report.
    with suppress(KernelFailure, NotEmulated), own_threads(job.case):
        return operation_of(job.case).explain(job.case, pool.inputs.weights(job.case), wrong)
    return None


def c_frames(failed: Check, pool: WorkerPool) -> list[str]:
    """Make the crash again with gdb attached. There are no frames if gdb is missing, or may not attach."""
    job, gdb = failed.job, shutil.which("gdb")
    if not gdb or job.spec.process.emulated or job.spec.process.launcher:
        return []
    pool.worker(job).call(Host.allow_debuggers)
    command = [gdb, "-p", str(pool.worker(job).pid), *GDB, *GDB_SCRIPT]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as debugger:  # type: ignore[call-overload]
        next((line for line in debugger.stdout if line.startswith("attached")), None)
        run(job, pool, failed.batches)
        pool.restart(job)
        try:
            output = debugger.communicate(timeout=GDB_SECONDS)[0]
        except subprocess.TimeoutExpired:
            debugger.kill()
            return []
    return [line[:200] for line in output.splitlines() if re.match(r"#\d", line) and not PYTHON_FRAME.search(line)]
