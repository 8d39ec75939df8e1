"""The lines that say what this run is about to run on."""

from collections.abc import Iterator, Sequence

import pytest

from .. import hardware
from ..cases.model import activation_note
from ..cases.sweeps import Scope
from ..errors import KernelFailure
from ..kernels.base import UNKNOWN, device_of
from ..kernels.registry import Adapter
from ..runner.trial import planning_obstacle
from ..units import show_size
from .parametrize import job_of
from .session import LabSession
from .state import is_ours


def header(session: LabSession, items: Sequence[pytest.Item]) -> list[str]:
    lines = _setting(session, items) if any(map(is_ours, items)) else []
    if names := session.without_cases:
        shown = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
        lines.append(f"moeperf: these kernels, formats and sweep leave no case for {shown}")
    return lines


def _setting(session: LabSession, items: Sequence[pytest.Item]) -> list[str]:
    settings, gpu = session.settings, hardware.gpu()
    jobs = (job_of(item) for item in items if is_ours(item) and not item.get_closest_marker("skip"))
    libraries: dict[object, Adapter] = {}
    for job in jobs:
        if job.adapter:
            python = settings.workers.python_for(job.adapter.name)
            key = job.adapter.name.partition(".")[0], job.adapter.requires, device_of(job.adapter), python
            if key not in libraries and not planning_obstacle(job, session.planner):
                libraries[key] = job.adapter
    for adapter in libraries.values():
        session.lab.worker(adapter).warm_up()
    threads = settings.workers.threads.count
    return [
        f"moeperf: {settings.scope.sweep} sweep, seed {settings.scope.seed}, {threads} thread{'s' * (threads > 1)}, "
        f"budget {show_size(settings.budget)}{', in process' * settings.workers.in_process}",
        f"moeperf: {hardware.cpu_info().get('brand_raw', 'unknown CPU')}; "
        f"{'no AMX' if hardware.why_unusable('amx') else 'AMX'}; {'no GPU' if isinstance(gpu, str) else gpu.name}",
        *(f"moeperf: {note}" for note in _model_notes(settings.scope)),
        *(f"moeperf: {_library(session, adapter)}" for adapter in libraries.values()),
    ]


def _model_notes(scope: Scope) -> Iterator[str]:
    yield from filter(None, map(activation_note, scope.overrides.get("model", ())))
    if scope.source and not scope.source.routes:
        yield "the checkpoint's layer has no router by a known name, so routing is drawn"


def _library(session: LabSession, adapter: Adapter) -> str:
    name = adapter.requires or adapter.name.partition(".")[0]
    try:
        library = session.lab.library(adapter)
    except KernelFailure:
        return f"{name} cannot be used"
    if isinstance(library, str):
        return library.partition(";")[0]
    return (
        name
        + f" {library.version}" * (library.version != UNKNOWN)
        + f" on {library.build}" * (library.build != UNKNOWN)
    )
