"""One test for each case and kernel."""

from collections import Counter

import pytest

from ..cases.sweeps import expand
from ..errors import BadInput
from ..runner.plan import Job
from .state import is_ours, lab_session

_NO_CASES = object()


def parametrize(metafunc: pytest.Metafunc) -> None:
    try:
        jobs = _jobs(metafunc)
    except BadInput as error:
        # Raised outside the handler, so that pytest shows no chain of causes.
        problem = f"{metafunc.definition.name}: {error}"
    else:
        # pytest would report an empty list as a skip, though nothing was asked for that could not run.
        labels = Counter(job.label for job in jobs)
        params = [pytest.param(job, id=_id(job, labels), marks=_markers(job)) for job in jobs]
        metafunc.parametrize("moe_case", params or [_NO_CASES], indirect=True)
        return
    pytest.fail(problem, pytrace=False)


def drop_placeholders(items: list[pytest.Item]) -> list[str]:
    """Returns the names of the tests that had no case."""
    empty = {item: item.name.partition("[")[0] for item in items if is_ours(item) and _param(item) is _NO_CASES}
    items[:] = [item for item in items if item not in empty]
    return list(dict.fromkeys(empty.values()))


def _id(job: Job, labels: Counter[str]) -> str:
    return job.label + f"-d{job.case.draws}l{job.case.layers}" * (labels[job.label] > 1)


def job_of(item: pytest.Item) -> Job:
    job = _param(item)
    assert isinstance(job, Job)
    return job


def _param(item: pytest.Item) -> object:
    return getattr(item, "callspec").params["moe_case"]  # noqa: B009


def _jobs(metafunc: pytest.Metafunc) -> list[Job]:
    session = lab_session(metafunc.config)
    markers = list(metafunc.definition.iter_markers("moe_cases"))[::-1]
    if any(marker.args for marker in markers):
        raise BadInput("moe_cases takes keyword arguments only, such as moe_cases(tokens=[1, 16])")
    declarations = [marker.kwargs for marker in markers] or [{}]
    cases = [case for declared in declarations for case in expand(declared, session.settings.scope)]
    fixtures = metafunc.fixturenames
    jobs = session.planner.jobs(cases, with_kernel="moe_kernel" in fixtures, timed="moe_benchmark" in fixtures)
    return [job for job in jobs if "moe_twin" not in fixtures or (job.adapter and job.adapter.twin)]


def _markers(job: Job) -> list[pytest.MarkDecorator]:
    if job.needs is None:
        return []
    marker: pytest.MarkDecorator = getattr(pytest.mark, job.needs.marker)
    return [marker(fallback=job.needs.fallback) if job.needs.fallback else marker]
