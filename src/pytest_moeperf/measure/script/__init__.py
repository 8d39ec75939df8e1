"""A script that reproduces a failure with only torch, safetensors and the kernel's library."""

import shlex
import signal
import tempfile
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
from torch import Tensor

from ...core.errors import FailureKind, KernelFailure, NotEmulated
from ...core.files import replace_file
from ...core.output_kinds import SCRIPT, SCRIPT_DATA, SCRIPT_MARK
from ...core.outputs import Output, claim
from ...core.text import WIDTH, printable
from ...core.units import MIB, show_size
from ...kernels.base import UNKNOWN
from ...kernels.function import importable_spec
from ...ops import operation_of
from ...ops.base import USUAL_MAX_TOKENS
from ...ops.rows import RowReference
from ...worker.buffers import pack
from ...worker.guard_pages import GuardPage
from ...worker.guards import distance
from ...worker.host import Host, KernelAddress
from ...worker.recording import Recording
from ...worker.script_run import ScriptRun
from ..checks import Check, check, patience_with, reference_for
from ..dump import worst_batch
from ..job import Job
from ..own_threads import own_threads
from ..pool import IMPORT_SECONDS, WorkerPool
from ..settings import Settings
from .comparison import comparison_of, row_comparison
from .shrinking import FailingCall, Shrinker

FILE, DATA_FILE = "repro.py", "repro.safetensors"
TEMPLATE = Path(__file__).with_name("repro.py.j2")
SHOWN_KINDS = (FailureKind.WRONG_RESULT, FailureKind.CRASH, FailureKind.EXCEPTION, FailureKind.BROKEN_RULE)
# Recording holds several copies of the weights, for which no budget has room, and nobody could attach them anyway.
MAX_WEIGHT_BYTES = 256 * MIB
# Two runs of one kernel may add in another order, and then differ by a rounding of bf16.
SAME_OUTPUT = 2**-7


class NoScript(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class Script:
    command: str
    case: str
    data_bytes: int

    @property
    def contents(self) -> str:
        return f"{self.case}, with {show_size(self.data_bytes)} of data"


def write_script(failed: Check, settings: Settings, pool: WorkerPool, folder: Path) -> Script:
    """The script is written only after it has been seen to fail as the kernel did."""
    outputs = [Output("the script", folder / FILE, SCRIPT), Output("the script", folder / DATA_FILE, SCRIPT_DATA)]
    claim(outputs, inputs=[])
    job, may_shrink = _job_in_worker(failed)
    try:
        with own_threads(job.case):
            shrinker = Shrinker(replace(failed, job=job), settings, pool)
            call = shrinker.alone(job, worst_batch(failed, pool))
            if call is None:
                raise NoScript("the failure needs earlier calls, or comes by chance")
            if may_shrink:
                call = shrinker.shrunk(call, lambda smaller: _is_seen(smaller, pool))
            if call.job.weight_bytes > MAX_WEIGHT_BYTES:
                raise NoScript(f"the smallest case that fails has {show_size(call.job.weight_bytes)} of weights")
            recording = _record(call, pool)
            text, data = _render(call, recording, pool)
            _try_out(call, recording, text, data, pool)
    except (KernelFailure, NotEmulated) as failure:
        raise NoScript(f"while it was being made, {str(failure).splitlines()[0]}") from failure
    replace_file(folder / DATA_FILE, data)
    replace_file(folder / FILE, text.encode())
    return Script(_command(call.job, folder / FILE), _label(call), len(data))


def _job_in_worker(failed: Check) -> tuple[Job, bool]:
    """A smaller case may crash, so it never runs in our process. Returns also whether the case may change."""
    assert failed.failure is not None
    spec, may_shrink = failed.job.spec, True
    if failed.failure.kind not in SHOWN_KINDS:
        raise NoScript("a script shows a wrong result, a crash, an exception or an access out of bounds")
    if failed.job.own_batch:
        importable = importable_spec(spec)
        if isinstance(importable, str):
            raise NoScript(importable)
        spec, may_shrink = importable
    if spec.adapter.requires in ("", "torch") and not spec.adapter.script_import:
        raise NoScript("the kernel is the adapter's own code, or lies in a library that `requires` does not name")
    if spec.process.emulated == "cuda" or spec.process.launcher:
        raise NoScript("it could not be tried, since the kernel runs on the CUDA emulator or under a launcher")
    return Job(failed.job.case.planned(layers=1, draws=1), spec.with_process(in_process=False)), may_shrink


def _is_seen(call: FailingCall, pool: WorkerPool) -> bool:
    """A script has fewer measures than the suite, and must still see the fault."""
    got, reference = call.wrong_output, reference_for(call.job, pool, [call.batch])
    if got is None or not isinstance(reference, RowReference):
        return True
    return row_comparison(reference, pool.arithmetic(call.job), got).rejects(got)


def _record(call: FailingCall, pool: WorkerPool) -> Recording:
    """This needs a worker of its own, since an adapter may keep objects of the library between layers."""
    job, failure = call.job, call.failure
    address, weights = KernelAddress.of(job.spec, job.device), pool.inputs.weights(job.case)
    max_tokens = max(job.case.tokens, operation_of(job.case).token_count(job.case, call.batch), USUAL_MAX_TOKENS)
    arguments = (address, weights, job.case, max_tokens, pack([call.batch]), failure.kind is FailureKind.CRASH)
    pool.restart(job)
    try:
        recording = pool.worker(job).call_within(max(patience_with(job), IMPORT_SECONDS), Host.record, *arguments)
    finally:
        pool.restart(job)
    if isinstance(recording, str):
        raise NoScript(recording)
    return recording


def _render(call: FailingCall, recording: Recording, pool: WorkerPool) -> tuple[str, bytes]:
    from safetensors.torch import save

    job, adapter = call.job, call.job.spec.adapter
    reference = reference_for(job, pool, [call.batch])
    comparison = comparison_of(reference, pool.arithmetic(job), call.wrong_output, recording.outputs)
    template = jinja2.Template(TEMPLATE.read_text(), trim_blocks=True, keep_trailing_newline=True)
    text = template.render(
        header=_header(call, pool),
        recording=recording,
        comparison=comparison.statements,
        has_namespaces=any("SimpleNamespace(" in statement for statement in recording.calls),
        threads=job.spec.process.threads.count,
        guard_page=job.case.fence != "none" and GuardPage(job.case.fence, adapter.alignment, adapter.padding),
        alignment=max(adapter.alignment, 8),
    )
    return text, save(recording.data | comparison.data, {"moeperf_script": "1"})


def _label(call: FailingCall) -> str:
    case = call.job.case
    return str(replace(case, tokens=operation_of(case).token_count(case, call.batch)))


def _header(call: FailingCall, pool: WorkerPool) -> list[str]:
    """Names and messages may come from a stranger, so each line is a comment and holds no line break."""
    job, library = call.job, pool.usable_library(call.job)
    # An exception goes on with the adapter's frames.
    message = str(call.failure).splitlines()
    if call.failure.kind is FailureKind.EXCEPTION:
        message = message[:1]
    release = [job.spec.adapter.requires]
    if library.version != UNKNOWN:
        release.append(library.version)
    if library.build != UNKNOWN:
        release.append(f"({library.build})")
    lines = [
        f"{job.spec.title} on {_label(call)}: {message[0]}",
        *message[1:2],
        f"Seen with {' '.join(release)} and torch {library.torch_version}.",
        f"Run it beside {DATA_FILE}. It exits with 0 once the fault is fixed.",
        f"{SCRIPT_MARK}, which it does not need.",
    ]
    return [part for line in lines for part in textwrap.wrap(printable(line), WIDTH - 2, break_on_hyphens=False)]


def _try_out(call: FailingCall, recording: Recording, text: str, data: bytes, pool: WorkerPool) -> None:
    job = call.job
    search_path = [str(job.spec.process.build)] if job.spec.process.build else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, FILE).write_text(text, encoding="utf-8")
        Path(folder, DATA_FILE).write_bytes(data)
        patience = max(patience_with(job), IMPORT_SECONDS)
        ran = pool.worker(job).call_within(patience, Host.run_script, Path(folder, FILE), search_path)
    if ran.status == 0:
        raise NoScript("the fault does not show in one call outside the suite")
    if not _ends_alike(call, recording, ran):
        raise NoScript(f"it failed in another way than the kernel did: {printable(ran.last_line)}")
    if ran.output is not None and not _gives_alike(call, ran.output, pool):
        raise NoScript("it gave another output than the kernel did, so it might go on failing after a fix")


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


def _command(job: Job, script: Path) -> str:
    process = job.spec.process
    variables = dict(process.environment)
    if not process.emulated:
        variables |= dict(process.library_environment)
    if process.build:
        variables["PYTHONPATH"] = str(process.build)
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*settings, "python", shlex.quote(str(script))])
