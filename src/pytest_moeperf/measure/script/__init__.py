"""A script that reproduces a failure with only torch, safetensors and the kernel's library."""

import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ...core.errors import FailureKind, KernelFailure, NotEmulated
from ...core.files import replace_file
from ...core.output_kinds import SCRIPT, SCRIPT_DATA, with_checksum
from ...core.outputs import Output, claim
from ...core.units import MIB, show_size
from ...kernels.benchmarked_call import importable_spec
from ...ops import operation_of
from ...ops.base import USUAL_MAX_TOKENS
from ...ops.rows import RowReference
from ...worker.buffers import pack
from ...worker.host import Host, KernelAddress
from ...worker.recording import Recording
from ..checks import Check, patience_with, reference_for
from ..dump import worst_batch
from ..job import Job
from ..own_threads import own_threads
from ..pool import IMPORT_SECONDS, WorkerPool
from ..settings import Settings
from .comparison import row_comparison
from .shrinking import FailingCall, Shrinker
from .text import DATA_FILE, FILE, label_of, render
from .trial import library_folder, why_not_alike

SHOWN_KINDS = (FailureKind.WRONG_RESULT, FailureKind.CRASH, FailureKind.EXCEPTION, FailureKind.BROKEN_RULE)
# Recording holds several copies of the weights, for which no budget has room, and nobody could attach them anyway.
MAX_WEIGHT_BYTES = 256 * MIB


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
                raise NoScript("alone in a new process, the call does not fail in that way")
            if may_shrink:
                call = shrinker.shrunk(call, lambda smaller: _is_seen(smaller, pool))
            if call.job.weight_bytes > MAX_WEIGHT_BYTES:
                raise NoScript(f"the smallest case that fails has {show_size(call.job.weight_bytes)} of weights")
            recording = _record(call, pool)
            text, data = render(call, recording, pool)
            reason = why_not_alike(call, recording, text, data, pool)
    except (KernelFailure, NotEmulated) as failure:
        raise NoScript(f"while it was being made, {str(failure).splitlines()[0]}") from failure
    if reason:
        raise NoScript(reason)
    replace_file(folder / DATA_FILE, data)
    replace_file(folder / FILE, with_checksum(text.encode()))
    return Script(_command(call.job, folder / FILE), label_of(call), len(data))


def _job_in_worker(failed: Check) -> tuple[Job, bool]:
    """A smaller case may crash, so it never runs in our process. Returns also whether the case may change."""
    assert failed.failure is not None
    spec, may_shrink = failed.job.spec, True
    if failed.failure.kind not in SHOWN_KINDS:
        raise NoScript("a script shows a wrong result, a crash, an exception or an access out of bounds")
    if not operation_of(failed.job.case).has_weights:
        raise NoScript(f"a script compares with one expected output, and `{failed.job.case.op}` has many correct ones")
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


def _command(job: Job, script: Path) -> str:
    process = job.spec.process
    variables = dict(process.environment)
    if not process.emulated:
        variables |= dict(process.library_environment)
    if folder := library_folder(job):
        variables["PYTHONPATH"] = folder
    settings = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    python = "python" if process.python == sys.executable else process.python
    return " ".join([*settings, shlex.join([python, str(script)])])
