"""Cheap ways to put a kernel through the suite: one case by plain calls, or pytest inside this process."""

from contextlib import closing, nullcontext

import pytest

from pytest_moeperf.core.units import GIB
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.admission import why_not_run
from pytest_moeperf.measure.checks import check
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.plan import Planner
from pytest_moeperf.measure.pool import WorkerPool

BUDGET = 4 * GIB


def job_for(kernel, case, emulate=(), **process):
    """`kernel` is a name or a class. `process` has the fields of its worker's `Process`."""
    choice = kernel if isinstance(kernel, str) else f"{kernel.__module__}:{kernel.__name__}"
    (spec,) = (each for each in select([choice]) if each.adapter.operation == case.op)
    spec = spec.with_process(**process).emulating(emulate)
    return Planner([spec], (), BUDGET).size(Job(case, spec), timed=False)


def refusal_of(job, pool=None):
    """Why the job does not run, or None. Only with a pool is its library asked."""
    refusal = why_not_run(job, BUDGET, pool)
    return refusal and refusal.reason


def checked(job, pool=None):
    """The verdicts on a job that must be admitted. A wrong kernel raises KernelFailure."""
    with nullcontext(pool) if pool else closing(WorkerPool()) as pool:
        assert refusal_of(job, pool) is None
        if (found := check(job, pool)).failure:
            raise found.blame
        return list(found.verdicts)


def run_inline(pytester, *arguments):
    """Like the `run` fixture, without the seconds that a new interpreter takes to import torch."""
    pytester.makeini("[pytest]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "200")
        for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
            patch.delenv(name, raising=False)
        patch.syspath_prepend(pytester.path)
        options = ("-c", "tox.ini", "-p", "no:cacheprovider", "--import-mode=importlib")
        return pytester.runpytest_inprocess(*options, *arguments)
