"""Making one test for each case and kernel."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import pytest

from ..core.errors import BadInput, KernelFailure
from ..core.text import grouped
from ..measure.admission import why_not_run
from ..measure.job import NO_KERNEL, Job
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..measure.sweeps import expand
from .items import is_ours, is_timed, parameter_of


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    if metafunc.config.option.benchmark_only and "benchmark" not in metafunc.fixturenames:
        # Planning an accuracy suite takes seconds, and its skips would fill the screen.
        metafunc.parametrize("moe_case", [None], indirect=True)
        return
    try:
        jobs = _jobs_of([*metafunc.definition.iter_markers("moe_cases")][::-1], metafunc.fixturenames, settings)
    except BadInput as error:
        # The failure is raised outside this handler, so that pytest shows no chain of causes.
        problem = f"{metafunc.definition.name}: {error}"
    else:
        labels = Counter(job.label for job in jobs)
        is_benchmark = "moe_benchmark" in metafunc.fixturenames
        params = [pytest.param(job, id=_id(job, labels, is_benchmark), marks=_markers(job)) for job in jobs]
        # pytest would report an empty list as a skip, so the session gets a placeholder, which it drops and mentions.
        metafunc.parametrize("moe_case", params or [None], indirect=True)
        return
    pytest.fail(problem, pytrace=False)


def _id(job: Job, labels: Counter[str], is_benchmark: bool) -> str:
    """A benchmark's id is its key in saved runs, so it cannot depend on the machine. Its table has the real shape."""
    label = job.label if is_benchmark else job.case.true_label(job.spec.title)
    return label if labels[job.label] == 1 else f"{label}-d{job.case.plan.draws}l{job.case.plan.layers}"


def _jobs_of(markers: Sequence[pytest.Mark], fixtures: Collection[str], settings: Settings) -> list[Job]:
    """For a test with these `moe_cases` markers, which takes these fixtures."""
    if any(marker.args for marker in markers):
        raise BadInput("moe_cases takes keyword arguments only, such as moe_cases(tokens=[1, 16])")
    declarations = [marker.kwargs for marker in markers] or [{}]
    cases = [case for declared in declarations for case in expand(declared, settings.scope)]
    jobs = settings.planner.jobs(cases, with_kernel="moe_kernel" in fixtures, timed="moe_benchmark" in fixtures)
    return [job for job in jobs if "moe_twin" not in fixtures or job.spec.adapter.twin]


def _markers(job: Job) -> list[pytest.MarkDecorator]:
    if job.needs is None:
        return []
    marker: pytest.MarkDecorator = getattr(pytest.mark, job.needs.marker)
    return [marker(fallback=job.needs.fallback) if job.needs.fallback else marker]


def runnable_checks(items: Sequence[pytest.Item], settings: Settings) -> dict[pytest.Item, Job]:
    """The accuracy tests of kernels that will run, as far as can be said without their libraries."""
    checks = (item for item in items if is_ours(item) and not is_timed(item) and not item.get_closest_marker("skip"))
    jobs = {item: job for item in checks if (job := parameter_of(item)).spec is not NO_KERNEL}
    return {item: job for item, job in jobs.items() if not why_not_run(job, settings.budget)}


def needless_skips(jobs: Mapping[pytest.Item, Job], pool: WorkerPool) -> Iterator[pytest.Item]:
    """A library that is missing gets one skip for each of its kernels, and not hundreds.

    Benchmarks all stay, because a saved run must say of each why it has no time.
    """
    kinds = grouped(jobs, lambda item: (jobs[item].spec.name, jobs[item].case.op, jobs[item].device))
    for first, *others in kinds.values():
        # The tests of a library that is broken say so themselves.
        with suppress(KernelFailure):
            if others and pool.lacks_library(jobs[first]):
                yield from others
