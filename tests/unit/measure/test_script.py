"""A dump's script fails while the fault is there, and passes once it is fixed."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import toy_adapters

from pytest_moeperf import Arithmetic, Case, Model
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.core.output_kinds import with_checksum
from pytest_moeperf.kernels.registry import import_adapter
from pytest_moeperf.kernels.spec import KernelSpec
from pytest_moeperf.measure import script
from pytest_moeperf.measure.checks import check
from pytest_moeperf.measure.faults import read_faults
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.script.comparison import comparison_of
from pytest_moeperf.measure.settings import Settings
from pytest_moeperf.ops import operation_of
from pytest_moeperf.worker import host
from pytest_moeperf.worker.process import InProcess
from pytest_moeperf.worker.script_run import ScriptRun
from pytest_moeperf.worker.supervisor import answer

CASE = Case(model=Model(3, 2, 64, 352), format="bf16", tokens=8, draws=1, layers=1)
FUNCTION_TESTS = """
import pytest, torch, toy_library

@pytest.mark.moe_cases(format="bf16", tokens=4, model="experts=3,top_k=2,hidden=64,intermediate=352")
class TestFunctions:
    def test_whole(self, moe_weights, moe_batch, moe_benchmark):
        moe_benchmark(toy_library.layer, moe_weights, moe_batch)

    def test_tensors(self, moe_weights, moe_batch, moe_benchmark):
        w13, batch = torch.cat([moe_weights.gate.data, moe_weights.up.data], 1), moe_batch
        moe_benchmark(toy_library.fused_moe, batch.x, w13, moe_weights.down.data, batch.ids, batch.routing_weights)

    def test_lambda(self, moe_weights, moe_batch, moe_benchmark):
        moe_benchmark(lambda: toy_library.layer(moe_weights, moe_batch))
"""


class Reporting(InProcess):
    """It reports an exception as a real worker does."""

    def _ask(self, method, arguments, named, limit):
        result, problem = answer(self._host, method, arguments, named)
        if problem:
            raise problem
        return result


@pytest.fixture
def untried(monkeypatch):
    """Trying a script takes a new interpreter, so these tests run it themselves."""
    monkeypatch.setattr(script, "why_not_alike", lambda *_: None)


@pytest.fixture
def write(monkeypatch, tmp_path):
    monkeypatch.setattr("pytest_moeperf.measure.pool.Subprocess", lambda process, *_: Reporting(process))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)

    def write_for(fault, adapter=toy_adapters.Returns, faults=(), **fields):
        monkeypatch.setenv("TOY_FAULT", fault)
        job, pool = Job(replace(CASE, **fields), KernelSpec(adapter)), WorkerPool()
        return script.write_script(check(job, pool), Settings([job.spec], faults=faults), pool, tmp_path)

    return write_for


def ending(folder, fault, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", fault)
        patch.setattr("faulthandler.enable", lambda: None)
        patch.setitem(sys.modules, "pytest_moeperf", None)
        try:
            runpy.run_path(str(folder / "repro.py"))
        except (SystemExit, ValueError) as error:
            return str(error)
    return "passed"


@pytest.mark.parametrize(
    ("fault", "adapter", "shrunk", "complaint"),
    [
        ("tail", toy_adapters.Returns, "e1k1h64i96-t1", "row 0 has a relative error"),
        ("tail", toy_adapters.Stages, "e1k1h64i96-t1", "row 0 has a relative error"),
        ("overruns", toy_adapters.Fills, "e1k1h64i96-t1", "wrote 16 bytes past the end of out"),
        ("changes_input", toy_adapters.Fills, "e1k1h64i96-t1", "into its input routing_weights"),
        ("raises", toy_adapters.Fills, "e1k1h64i96-t4", "too many tokens"),
    ],
)
def test_a_shrunk_script_fails_until_the_fix(write, untried, tmp_path, monkeypatch, fault, adapter, shrunk, complaint):
    assert write(fault, adapter, routing="skewed", activations="outliers").case == f"layer-bf16-{shrunk}"
    assert complaint in ending(tmp_path, fault, monkeypatch)
    assert ending(tmp_path, "", monkeypatch) == "passed"


@pytest.mark.parametrize(
    ("fault", "fields", "complaint"),
    [
        ("tail", {"layout": "sliced", "routing": "skipped"}, "relative error"),
        ("tail", {"layout": "unaligned", "activations": "nan"}, "relative error"),
        ("tail", {"layout": "transposed", "fence": "end"}, "relative error"),
        ("element", {"model": Model(3, 2, 256, 64)}, "an element is off"),
        ("gain", {"tokens": 32}, "the output is scaled by 1.00"),
    ],
)
def test_a_script_keeps_what_the_fault_may_need(write, untried, tmp_path, monkeypatch, fault, fields, complaint):
    monkeypatch.setattr(script.Shrinker, "shrunk", lambda _, call, accepts: call)
    write(fault, toy_adapters.Stages, **fields)
    assert complaint in ending(tmp_path, fault, monkeypatch)
    assert ending(tmp_path, "", monkeypatch) == "passed"


@pytest.mark.parametrize(
    "fields", [{"op": "grouped_gemm", "capacity": 16}, {"op": "routed_gemm", "model": Model(2, 2, 64, 64, ep=3)}]
)
def test_rows_that_may_hold_anything_are_not_compared(fields):
    case = replace(CASE, **{"model": Model(2, 2, 64, 64), **fields})
    operation = operation_of(case)
    (batch,) = operation.batches(case)
    reference = operation.reference(case, operation.weights(case, str), [batch], str)
    comparison = comparison_of(reference, Arithmetic(), None, ["got"])
    out = torch.full(batch.out.shape, torch.nan, dtype=torch.float64)
    assert comparison.rejects(out)
    out.flatten(0, -2)[comparison.data["rows"]] = reference.first_exact()
    assert (comparison.rejects(out), bool(out.isnan().any())) == (False, True)


@pytest.mark.parametrize("name", ["toy_library:fused_moe", "toy_adapters:Function"])
def test_a_function_as_a_kernel_gets_a_script(write, untried, tmp_path, monkeypatch, name):
    write("tail", import_adapter(name))
    assert "row 0 has a relative error" in ending(tmp_path, "tail", monkeypatch)
    assert ending(tmp_path, "", monkeypatch) == "passed"


def test_shrinking_does_not_stray_into_another_known_fault(write, untried, tmp_path):
    (tmp_path / "faults.toml").write_text('[[fault]]\nkernel = "toy.*"\nwhen = "top_k == 1"\ndescription = "another"')
    assert write("tail", faults=read_faults(tmp_path / "faults.toml")).case == "layer-bf16-e2k2h64i96-t1"


def test_a_result_that_passes_through_numpy_gets_no_script(write, untried):
    with pytest.raises(script.NoScript, match="gives numpy a result"):
        write("tail", toy_adapters.ThroughNumpy)


@pytest.mark.parametrize(
    ("ran", "reason"),
    [
        (ScriptRun(0, ""), "does not show"),
        (ScriptRun(1, "NameError: x", "NameError"), "in another way .* NameError"),
        (ScriptRun(-11, ""), "in another way"),
        (ScriptRun(1, "FAILED", finished=True, output=torch.zeros(1, 64)), "another output"),
    ],
)
def test_a_script_that_does_not_fail_alike_is_not_handed_out(write, tmp_path, monkeypatch, ran, reason):
    (tmp_path / "repro.py").write_bytes(with_checksum(b"# Written by pytest-moeperf, for an earlier failure\n"))
    monkeypatch.setattr(host, "run_script", lambda *_: ran)
    with pytest.raises(script.NoScript, match=reason):
        write("tail")
    assert not list(tmp_path.iterdir())


def test_a_script_of_the_users_is_not_replaced(write, tmp_path):
    (tmp_path / "repro.py").write_text("mine")
    with pytest.raises(BadInput, match="not an earlier unedited script"):
        write("tail")
    assert (tmp_path / "repro.py").read_text() == "mine"


def test_the_name_of_a_model_stays_a_comment(write, untried, tmp_path, monkeypatch):
    write("tail", model=Model(1, 1, 64, 96, name='\rraise ValueError("ran")\n#'))
    assert ending(tmp_path, "", monkeypatch) == "passed"


@pytest.mark.parametrize(("test", "shrunk"), [("whole", "e1k1h64i96-t1"), ("tensors", "e3k2h64i352-t4")])
def test_a_plain_function_gets_a_script(run_here, untried, pytester, monkeypatch, test, shrunk):
    pytester.makepyfile(test_it=FUNCTION_TESTS)
    monkeypatch.setenv("TOY_FAULT", "tail")
    result = run_here("--moe-dump=dumps", "--benchmark-disable", "-k", f"{test} or lambda")
    result.stdout.fnmatch_lines([f"Script: PYTHONPATH=*helpers python *repro.py  # layer-bf16-{shrunk}, with *"])
    result.stdout.fnmatch_lines(["No script: * defined at the top of a module"])
    (file,) = Path("dumps").glob("*/repro.py")
    assert re.search("FAILED: row", ending(file.parent, "tail", monkeypatch))
    assert ending(file.parent, "", monkeypatch) == "passed"
