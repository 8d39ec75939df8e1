"""The quick accuracy sweep as a plain function. It reads the suite's test files, so the sweep is stated only there."""

import inspect
import runpy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import pytest

from ..core.errors import CouldNotRun, KernelFailure, NotEmulated
from ..core.outcome import Ground, Outcome
from ..kernels.spec import KernelSpec
from ..measure.admission import Refusal, blocked_by
from ..measure.checks import Check, whole_test
from ..measure.handles import KernelHandle, ReferenceHandle, twin_of
from ..measure.job import Job
from ..measure.pool import WorkerPool
from ..measure.results import Result, admit, classify
from ..measure.settings import Settings
from ..measure.sweeps import Scope
from ..models.model import Model
from ..ops import operation_of
from .parametrize import jobs_of
from .suite_paths import suite_folder

# Hypothesis would write into the user's folder, and its shrinking of a failure takes minutes.
LEFT_OUT = "test_generated.py"
Test = Callable[..., None]


@dataclass(frozen=True)
class Swept:
    """What a sweep showed."""

    outcome: Outcome
    """RIGHT, that of the first test which failed, or UNCHECKED if it ran no test or could not run one that applies."""
    test: str = ""
    reason: str = ""
    passed: tuple[Job, ...] = ()
    unchecked: Mapping[str, str] = field(default_factory=dict)
    """By name, the tests that apply and could not run, each with the reason."""


def quick_sweep(
    spec: KernelSpec, settings: Settings, pool: WorkerPool, models: tuple[Model, ...] = ()
) -> Iterator[tuple[str, Result]]:
    """Each test's name and result, as it is run. The sweep has its own shapes, unless models are given."""
    settings = replace(settings, specs=[spec], scope=Scope("quick", settings.scope.seed, models))
    for test, marks in _tests():
        fixtures = list(inspect.signature(test).parameters)
        for job in jobs_of([mark for mark in marks if mark.name == "moe_cases"], fixtures, settings):
            pool.progress(f"checking {job.label}")
            result = admit(job, settings, pool)
            ready = result.outcome is Outcome.UNMEASURED
            yield f"{test.__name__}[{job.label}]", _run(test, fixtures, job, settings, pool) if ready else result


def summed_up(results: Iterable[tuple[str, Result]]) -> Swept:
    """It stops at the first test that fails."""
    passed, unchecked, reason = [], {}, "it has no test for this kernel"
    for name, result in results:
        if result.outcome in (Outcome.WRONG, Outcome.BROKEN, Outcome.STOPPED):
            return Swept(result.outcome, name, result.reason)
        passed += [result.job] if result.outcome is Outcome.RIGHT else []
        if result.outcome is Outcome.UNCHECKED:
            unchecked[name] = result.reason
        reason = result.reason or reason
    if unchecked:
        name, reason = next(iter(unchecked.items()))
        return Swept(Outcome.UNCHECKED, name, reason, tuple(passed), unchecked)
    return Swept(Outcome.RIGHT, passed=tuple(passed)) if passed else Swept(Outcome.UNCHECKED, reason=reason)


def few_experts(model: Model) -> Model:
    """The model's widths, in a layer that is quick to sweep."""
    top_k = min(model.top_k, 2)
    return replace(model, experts=min(model.experts, 2 * top_k), top_k=top_k, name="")


@cache
def _tests() -> list[tuple[Test, list[pytest.Mark]]]:
    """Each test function, with its marks from the top down."""
    tests = []
    for file in sorted(suite_folder("correctness").glob("test_*.py")):
        names = {} if file.name == LEFT_OUT else runpy.run_path(str(file))
        common = [names["pytestmark"].mark] if "pytestmark" in names else []
        functions = (value for name, value in names.items() if name.startswith("test_"))
        tests += [(each, [*common, *reversed(getattr(each, "pytestmark", []))]) for each in functions]
    return tests


def _run(test: Test, fixtures: list[str], job: Job, settings: Settings, pool: WorkerPool) -> Result:
    checks: list[Check] = []
    if isinstance(twin := twin_of(job, settings, pool) if "moe_twin" in fixtures else job, Refusal):
        return classify(job, twin, settings, pool)
    makers: dict[str, Callable[[], object]] = {
        "moe_case": lambda: job.case,
        "moe_weights": lambda: pool.inputs.weights(job.case),
        "moe_batch": lambda: operation_of(job.case).batches(job.case)[0],
        "moe_kernel": lambda: KernelHandle(job, settings, pool, checks),
        "moe_twin": lambda: KernelHandle(twin, settings, pool, []),
        "moe_reference": lambda: ReferenceHandle(job, pool),
    }
    found: Check | Refusal
    try:
        test(**{name: makers[name]() for name in fixtures})
        found = whole_test(job, None, checks)
    except KernelFailure as failure:
        found = whole_test(job, failure, checks)
    except pytest.skip.Exception as skip:
        found = Refusal(Ground.UNSUPPORTED, str(skip))
    except (NotEmulated, CouldNotRun) as error:
        found = blocked_by(error)
    return classify(job, found, settings, pool)
