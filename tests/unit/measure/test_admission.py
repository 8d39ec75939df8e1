"""Whether a kernel gets a case."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from made_runs import ROW

from pytest_moeperf import Case, Model
from pytest_moeperf.core.machine import allowed_cpus
from pytest_moeperf.core.units import GIB
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.admission import Ground, why_not_projected, why_not_run
from pytest_moeperf.measure.job import NO_KERNEL, Job
from pytest_moeperf.measure.plan import Planner
from pytest_moeperf.measure.sweeps import SWEEPS, Scope, expand
from pytest_moeperf.ops import operation_of

TESTS = Path(__file__).parents[2]
SUITE = sorted([*TESTS.glob("correctness/test_*.py"), *TESTS.glob("perf/test_*.py")])


def declared_cases(file):
    module = runpy.run_path(str(file))
    tests = [value for name, value in module.items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", [])]
    marks += [module["pytestmark"]] if "pytestmark" in module else []
    return {case for mark in marks for sweep in SWEEPS for case in expand(mark.kwargs, Scope(sweep))}


@pytest.mark.parametrize("file", SUITE, ids=lambda file: file.stem)
def test_every_declared_case_reaches_a_built_in_kernel(file):
    specs = select(["kt.*", "ggml.*", "torch.*", "sglang.*", "flashinfer.*"])
    # Of the built-in kernels only layers have switches, and a user's kernel for any operation may.
    planner = Planner([spec.with_parameters(switches=("any",)) for spec in specs], (), 16 * GIB)

    def reaches_a_kernel(case):
        jobs = planner.jobs([case], with_kernel=True, timed=False)
        return any(operation_of(job.case).why_unsupported(job.case) is None for job in jobs)

    assert sorted(str(case) for case in declared_cases(file) if not reaches_a_kernel(case)) == []


@pytest.mark.parametrize(
    ("fields", "ground", "reason"),
    [
        ({"format": "int4"}, Ground.INAPPLICABLE, "it is no grouped_gemm kernel for int4 weights"),
        ({"expert_map": True}, Ground.INAPPLICABLE, "it does not declare expert_map"),
        ({"weights": "signed_scales"}, Ground.INAPPLICABLE, "bf16 cannot express signed_scales weights"),
        ({"routing": "repeated"}, Ground.UNSUPPORTED, "it has no repeated routing"),
        ({"tokens": 5000}, Ground.UNSUPPORTED, "a group holds at most 4096 rows"),
        ({"model": Model(512, 1, 8192, 8192)}, Ground.TOO_LARGE, "raise --moe-memory"),
    ],
)
def test_each_refusal_has_its_ground_and_reason(fields, ground, reason):
    (spec,) = (selected for selected in select(["torch.grouped_mm"]) if selected.adapter.operation == "grouped_gemm")
    case = Case(op="grouped_gemm", format="bf16", routing="skipped", draws=1, layers=1)
    assert why_not_run(Job(case, spec), 4 * GIB) is None
    refusal = why_not_run(Job(replace(case, **fields), spec), 4 * GIB)
    assert refusal.ground is ground
    assert reason in refusal.reason


def test_no_case_is_labelled_with_a_routing_that_it_lacks():
    (given_rows,) = expand({"op": "grouped_gemm", "rows": [(1,) * 9], "routing": "skewed"}, Scope())
    assert "skewed" not in str(given_rows)
    one_expert_each = Case(format="bf16", model=Model(4, 1, 64, 64), routing="repeated")
    assert why_not_run(Job(one_expert_each, NO_KERNEL), GIB).ground is Ground.UNSUPPORTED


def test_threads_without_cores_get_no_projection():
    crowded = replace(ROW, cores_wanted=len(allowed_cpus()) + 1)
    assert why_not_projected(crowded) is None
    assert "threads busy on" in why_not_projected(replace(crowded, scale=8, stands_for=[64, 16])).reason
    starved = replace(ROW, starved=0.5, other_load=0.9)
    assert why_not_projected(starved) is None
    assert "other programs took" in why_not_projected(replace(starved, scale=8, stands_for=[64, 16])).reason
