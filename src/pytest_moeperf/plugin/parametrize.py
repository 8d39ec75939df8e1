"""Making one test for each case and kernel."""

from collections import Counter

import pytest

from ..errors import BadInput
from ..runner.job import Job
from ..runner.sweeps import expand
from .session import session_of


def parametrize(metafunc: pytest.Metafunc) -> None:
    try:
        jobs = _jobs(metafunc)
    except BadInput as error:
        # The failure is raised outside this handler, so that pytest shows no chain of causes.
        problem = f"{metafunc.definition.name}: {error}"
    else:
        labels = Counter(job.label for job in jobs)
        params = [pytest.param(job, id=_id(job, labels), marks=_markers(job)) for job in jobs]
        # pytest would report an empty list as a skip, so the session gets a placeholder, which it drops and mentions.
        metafunc.parametrize("moe_case", params or [None], indirect=True)
        return
    pytest.fail(problem, pytrace=False)


def _id(job: Job, labels: Counter[str]) -> str:
    return job.label if labels[job.label] == 1 else f"{job.label}-d{job.case.plan.draws}l{job.case.plan.layers}"


def _jobs(metafunc: pytest.Metafunc) -> list[Job]:
    session, fixtures = session_of(metafunc.config), metafunc.fixturenames
    markers = list(metafunc.definition.iter_markers("moe_cases"))[::-1]
    if any(marker.args for marker in markers):
        raise BadInput("moe_cases takes keyword arguments only, such as moe_cases(tokens=[1, 16])")
    declarations = [marker.kwargs for marker in markers] or [{}]
    cases = [case for declared in declarations for case in expand(declared, session.settings.scope)]
    jobs = session.planner.jobs(cases, with_kernel="moe_kernel" in fixtures, timed="moe_benchmark" in fixtures)
    return [job for job in jobs if "moe_twin" not in fixtures or (job.spec and job.spec.adapter.twin)]


def _markers(job: Job) -> list[pytest.MarkDecorator]:
    if job.needs is None:
        return []
    marker: pytest.MarkDecorator = getattr(pytest.mark, job.needs.marker)
    return [marker(fallback=job.needs.fallback) if job.needs.fallback else marker]
