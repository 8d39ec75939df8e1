"""What a check or a refusal means, with and without known faults."""

from contextlib import closing

import pytest

from pytest_moeperf import Case, KernelFailure
from pytest_moeperf.core.errors import FailureKind
from pytest_moeperf.core.outcome import Ground
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.admission import Refusal
from pytest_moeperf.measure.checks import Check
from pytest_moeperf.measure.faults import read_faults
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.results import classify
from pytest_moeperf.measure.settings import Settings

FAULT = '[[fault]]\nkernel = "torch.*"\nwhen = "tokens == 2"\nsometimes = "tokens == 3"\ndescription = "listed"'
WRONG = KernelFailure("bad", FailureKind.WRONG_RESULT)
ATTEMPTS = {
    "nothing yet": lambda job: None,
    "refusal": lambda job: Refusal(Ground.UNSUPPORTED, "no"),
    "pass": Check,
    "empty pass": lambda job: Check(job, proves_nothing=True),
    "failure": lambda job: Check(job, WRONG),
    "failure on a cut batch": lambda job: Check(job, WRONG, token_counts=frozenset({2})),
    "crash": lambda job: Check(job, KernelFailure("bad", FailureKind.CRASH)),
    "kill": lambda job: Check(job, KernelFailure("bad", FailureKind.MACHINE)),
    "broken library": lambda job: Check(job, KernelFailure("bad", FailureKind.UNUSABLE)),
}


@pytest.mark.parametrize(
    ("attempt", "without_fault", "with_certain_fault", "with_possible_fault"),
    [
        ("nothing yet", "unmeasured", "known_fault", "unmeasured"),
        ("refusal", "refused", "refused", "refused"),
        ("pass", "right", "right", "right"),
        ("failure", "wrong", "known_fault", "known_fault"),
        ("failure on a cut batch", "known_fault", "known_fault", "known_fault"),
        ("empty pass", "refused", "refused", "refused"),
        ("crash", "wrong", "wrong", "wrong"),
        ("kill", "stopped", "stopped", "stopped"),
        ("broken library", "broken", "broken", "broken"),
    ],
)
def test_each_finding_has_one_meaning(
    tmp_path, in_process, attempt, without_fault, with_certain_fault, with_possible_fault
):
    (tmp_path / "faults.toml").write_text(FAULT)
    settings = Settings(select(["torch.int4"])[:1], faults=read_faults(tmp_path / "faults.toml"))
    jobs = [Job(Case(format="int4", tokens=tokens), settings.specs[0]) for tokens in (1, 2, 3)]
    with closing(WorkerPool()) as pool:
        outcomes = [classify(job, ATTEMPTS[attempt](job), settings, pool).outcome for job in jobs]
    assert outcomes == [without_fault, with_certain_fault, with_possible_fault]
