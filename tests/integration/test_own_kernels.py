"""An outside engineer's kernel: as an installed package, and as a plain function."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from checking import run_inline

from pytest_moeperf.kernels.registry import installed

EXAMPLE = Path(__file__).parents[2] / "examples/acme-moe"
BRIEF = ["--moe-layers=1", "--benchmark-max-time=0.01"]
FUNCTION = """
import pytest, torch

def my_layer(matrices, batch, gain):
    gate, up, down = (each[batch.ids] for each in matrices)
    x = batch.x[:, None, :, None]
    hidden = torch.nn.functional.silu(gate @ x) * (up @ x)
    return ((down @ hidden)[..., 0] * batch.routing_weights[..., None]).sum(1) * gain

@pytest.mark.parametrize("gain", [1, 1.01])
@pytest.mark.moe_cases(format="fp32", tokens=4)
def test_mine(moe_weights, moe_batch, moe_benchmark, gain):
    moe_benchmark(my_layer, [m.data for m in (moe_weights.gate, moe_weights.up, moe_weights.down)], moe_batch, gain)

@pytest.mark.moe_cases(format="fp32", tokens=256)
@pytest.mark.parametrize("give", [torch.clone, torch.Tensor.numpy])
def test_mistakes(moe_reference, moe_benchmark, give):
    moe_benchmark(give, moe_reference.exact.float())
"""


def test_the_example_package_gets_both_suites_through_its_entry_point(
    run, monkeypatch, tmp_path, saved_rows, correctness, perf
):
    monkeypatch.setenv("PYTHONPATH", str(site := tmp_path / "site"), prepend=os.pathsep)
    install = ["install", "-q", "--no-deps", "--no-build-isolation", f"--target={site}", EXAMPLE]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    chosen = ["--moe-kernel=acme.int4", "--moe-require=acme.int4", "--moe-sweep=quick"]
    result = run(correctness, perf, *chosen, *BRIEF, "--benchmark-json=run.json")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] > 30
    assert {(row["extra_info"]["kernel"], row["extra_info"]["kernel_version"]) for row in saved_rows()} == {
        ("acme.int4", "1.0")
    }


@pytest.fixture
def broken_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "site/broken-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: broken\nVersion: 1")
    (info / "entry_points.txt").write_text("[pytest_moeperf.kernels]\nmine = nowhere:Mine")
    monkeypatch.syspath_prepend(info.parent)
    installed.cache_clear()
    yield
    installed.cache_clear()


def test_a_broken_entry_point_is_named(broken_entry_point, pytester, correctness):
    result = run_inline(pytester, correctness / "test_export.py", "--moe-sweep=quick")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*the entry point mine*cannot import 'nowhere'*"])


def test_the_list_leads_with_what_runs_despite_a_broken_entry_point(broken_entry_point, moeperf, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, shown, _ = moeperf("list")
    assert status == 0
    assert "the entry point mine" in shown
    lines = [line for line in shown.splitlines() if line and "the entry point mine" not in line]
    assert max(map(len, lines)) <= 120
    running, _, others = shown.partition("cannot run here")
    assert lines[1].startswith("runs here")
    assert ("torch.expert" in running, "torch.expert" in others) == (True, False)
    assert ("flashinfer.nvfp4" in running, "flashinfer.nvfp4" in others) == (False, True)
    rows = {line.split()[0]: line for line in lines}
    assert "Its library: pip install 'flashinfer-python" in " ".join(shown.split())
    assert rows["int4"].split()[1:3] == ["4.5", "32"]


def test_a_function_is_checked_and_timed_without_an_adapter(pytester, saved_rows):
    pytester.makepyfile(FUNCTION)
    result = run_inline(pytester, *BRIEF, "--benchmark-json=run.json")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["function.my_layer on layer-fp32-*: wrong result*"])
    result.stdout.fnmatch_lines(["function.clone on *, a time of * is impossible*", "*the call returned a ndarray*"])
    (row,) = saved_rows()
    assert row["extra_info"]["kernel"] == "function.my_layer"
    assert "1.01" not in row["test_name"]


def test_options_without_tests_point_to_the_suite(pytester):
    run_inline(pytester, "--moe-sweep=quick").stdout.fnmatch_lines(["*--pyargs pytest_moeperf.suite*"])
