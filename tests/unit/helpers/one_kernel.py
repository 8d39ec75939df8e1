"""One kernel on one case, without pytest's plugin."""

from contextlib import closing

from pytest_moeperf import Case, Model
from pytest_moeperf.kernels.spec import KernelSpec, Process
from pytest_moeperf.measure.checks import check
from pytest_moeperf.measure.diagnosis import cause_of
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.pool import WorkerPool

CASE = Case(model=Model(4, 2, 256, 352), format="int4", tokens=24, draws=2, layers=1)


def diagnosed(adapter, case):
    """The cause that is named for a wrong result, if any."""
    with closing(WorkerPool()) as pool:
        failed = check(Job(case, KernelSpec(adapter, process=Process(in_process=True))), pool)
        assert failed.failure.kind == "wrong_result"
        return cause_of(failed, pool)
