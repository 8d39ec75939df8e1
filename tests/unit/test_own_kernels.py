"""An outside engineer's kernel: as an installed package, and as a plain function."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    return tmp_path / "site"


def listing(*arguments):
    return subprocess.check_output([sys.executable, "-m", "pytest_moeperf", "list", *arguments], text=True)


def test_the_example_package_gets_both_suites_through_its_entry_point(run, site, saved_rows, correctness, perf):
    install = ["install", "-q", "--no-deps", "--no-build-isolation", f"--target={site}", EXAMPLE]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    chosen = ["--moe-kernel=acme.int4", "--moe-require=acme.int4", "--moe-sweep=quick"]
    result = run(correctness, perf, *chosen, *BRIEF, "--benchmark-json=run.json")
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] > 30
    assert {(row["extra_info"]["kernel"], row["extra_info"]["kernel_version"]) for row in saved_rows()} == {
        ("acme.int4", "1.0")
    }


def test_a_broken_entry_point_is_named_and_hides_no_other_kernel(run, site, correctness):
    (info := site / "broken-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: broken\nVersion: 1")
    (info / "entry_points.txt").write_text("[pytest_moeperf.kernels]\nmine = nowhere:Mine")
    result = run(correctness / "test_export.py", "--moe-sweep=quick")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*the entry point mine*cannot import 'nowhere'*"])

    shown = listing()
    assert "the entry point mine" in shown
    rows = {line.split()[0]: line for line in shown.splitlines() if line}
    assert "runs: version" in rows["torch.expert"]
    assert "pip install" in rows["flashinfer.nvfp4"]
    assert rows["int4"].split()[1:3] == ["4.5", "32"]


def test_a_function_is_checked_and_timed_without_an_adapter(run, pytester, saved_rows):
    pytester.makepyfile(FUNCTION)
    result = run(*BRIEF, "--benchmark-json=run.json")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["function.my_layer on layer-fp32-*: wrong result*"])
    result.stdout.fnmatch_lines(["function.clone on *: a time of * is impossible*", "*the call returned a ndarray*"])
    (row,) = saved_rows()
    assert row["extra_info"]["kernel"] == "function.my_layer"
    assert "1.01" not in row["name"]


def test_options_without_tests_point_to_the_suite(run):
    run("--moe-sweep=quick").stdout.fnmatch_lines(["*--pyargs pytest_moeperf.suite*"])


def test_the_accuracy_suite_spreads_over_gateways(run, correctness):
    gateways = [f"--tx=popen//python={sys.executable}"] * 2
    chosen = ["--moe-kernel=torch.int4,faulty_kernels:SoundBf16", "--moe-sweep=quick"]
    result = run(correctness / "test_layer.py", "--dist=worksteal", *gateways, *chosen, "-v")
    assert result.ret == 0
    assert all(f"[{gateway}]" in result.stdout.str() for gateway in ("gw0", "gw1"))
    result.stdout.re_match_lines([r"layer +torch.int4 +int4 +\S+ +[1-9]\d+ +0 "])
