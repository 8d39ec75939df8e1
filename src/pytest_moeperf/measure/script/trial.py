"""Running a script once, to see that it fails as the kernel did."""

import signal
import site
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

from torch import Tensor

from ...core.errors import FailureKind
from ...core.text import printable
from ...worker.guards import distance
from ...worker.host import Host
from ...worker.recording import Recording
from ...worker.script_run import ScriptRun
from ..checks import check, patience_with
from ..job import Job
from ..pool import IMPORT_SECONDS, WorkerPool
from .shrinking import FailingCall
from .text import DATA_FILE, FILE, needs_suite

# Two runs of one kernel may add in another order, and then differ by a rounding of bf16.
SAME_OUTPUT = 2**-7


def library_folder(job: Job) -> str | None:
    """The folder that a script needs on PYTHONPATH, for a library that is not installed."""
    if job.spec.process.build:
        return str(job.spec.process.build)
    module = job.spec.adapter.requires.partition(".")[0]
    if not module or job.spec.process.python != sys.executable:
        return None
    folder = next((str(Path(folder).absolute()) for folder in sys.path if PathFinder.find_spec(module, [folder])), None)
    return None if folder in (*site.getsitepackages(), site.getusersitepackages()) else folder


def why_not_alike(call: FailingCall, recording: Recording, text: str, data: bytes, pool: WorkerPool) -> str | None:
    job = call.job
    search_path = list(filter(None, [library_folder(job)]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, FILE).write_text(text, encoding="utf-8")
        Path(folder, DATA_FILE).write_bytes(data)
        patience = max(patience_with(job), IMPORT_SECONDS)
        ran = pool.worker(job).call_within(patience, Host.run_script, Path(folder, FILE), search_path, needs_suite(job))
    if ran.status == 0:
        return "the fault does not show in one call outside the suite"
    if not _ends_alike(call, recording, ran):
        return f"it failed in another way than the kernel did: {printable(ran.last_line)}"
    if ran.output is not None and not _gives_alike(call, ran.output, pool):
        return "it gave another output than the kernel did, so it might go on failing after a fix"
    return None


def _ends_alike(call: FailingCall, recording: Recording, ran: ScriptRun) -> bool:
    if call.failure.kind is FailureKind.EXCEPTION:
        return bool(ran.raised) and ran.raised == recording.raised
    if call.failure.kind is FailureKind.CRASH:
        return not ran.raised and not ran.finished
    # The script's guard pages stop the kernel, where the suite's only tell on it.
    return ran.finished or (ran.status == -signal.SIGSEGV and call.job.case.fence != "none")


def _gives_alike(call: FailingCall, output: Tensor, pool: WorkerPool) -> bool:
    """A race or stale memory gives another output each time, and so nothing to compare with."""
    wrong = call.wrong_output
    if wrong is None or _are_close(wrong, output):
        return True
    pool.restart(call.job)
    again = check(call.job, pool, [call.batch]).outputs
    return not (again and _are_close(wrong, again[0]))


def _are_close(first: Tensor, second: Tensor) -> bool:
    return distance(first, second) <= SAME_OUTPUT * float(first.double().nan_to_num(0, 0, 0).norm())
