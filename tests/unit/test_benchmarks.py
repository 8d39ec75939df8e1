"""Our samples in pytest-benchmark. These also hold the attributes of its fixture that it does not promise."""

import json
import statistics
import subprocess

import pytest
from pytest_benchmark.stats import Metadata

from pytest_moeperf.plugin.bridge import UNPROMISED

BENCH = """
import pytest

@pytest.mark.moe_cases(model="experts=4,top_k=2,hidden=256,intermediate=128", tokens=2, layers=1, draws=2)
def test_it(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""
QUICK = ["--benchmark-max-time=0.05", "--benchmark-json=run.json"]
PROMISED = (
    "schema op kernel kernel_version isa format experts top_k hidden intermediate tokens routing threads timer cache "
    "bytes flops gb_per_s tflops rel_error workload"
)


def test_a_saved_run_says_what_ran_and_compares_after_a_move(run, pytester):
    pytester.makepyfile(test_first=BENCH)
    for command in ("init -q", "add test_first.py", "-c user.name=a -c user.email=a@b commit -qm Tune"):
        subprocess.run(["git", *command.split()], check=True)
    kernels = ["--moe-kernel=torch.int4,torch.expert", "--moe-format=int4,bf16", "--benchmark-max-time=0.05"]
    result = run(
        *kernels, "--benchmark-save=first", "--benchmark-histogram=plot", "--benchmark-only", "--moe-threads=2"
    )
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(
        ["*benchmark 'layer-e4k2h256i128-t2': 2 tests*", "layer *warm cache", "*torch.expert [*] *bf16*1.00x*%"]
    )
    assert list(pytester.path.glob("plot-*.svg"))

    (path,) = pytester.path.glob(".benchmarks/*/0001_first.json")
    saved = json.loads(path.read_text())
    assert saved["commit_info"]["message"] == "Tune"
    assert not saved["commit_info"]["dirty"]
    assert {"cpu", "cores", "sockets", "memory_gib"} <= saved["machine_info"]["moeperf"].keys()
    row = next(row for row in saved["benchmarks"] if row["params"]["kernel"] == "torch.int4")
    facts, median = row["extra_info"], statistics.median(row["stats"]["data"])
    assert set(PROMISED.split()) <= facts.keys()
    assert row["stats"]["median"] == median
    assert (facts["flops"], facts["threads"]) == (6 * 256 * 128 * 2 * 2, 2)
    assert facts["gb_per_s"] == pytest.approx(facts["bytes"] / median / 1e9)
    assert 0 < facts["rel_error"] < 0.01

    (pytester.path / "test_first.py").rename("test_moved.py")
    moved = run(*kernels, "--benchmark-compare", "--moe-threads=2")
    moved.stdout.fnmatch_lines(["*torch.int4*(0001_first)*"])
    assert "machine_info is different" not in moved.stdout.str() + moved.stderr.str()
    other_workload = run(*kernels, "--benchmark-compare", "--moe-threads=2", "--moe-seed=1")
    assert "(0001_first)" not in other_workload.stdout.str()


def test_no_time_without_a_verdict(run, pytester, saved_rows):
    pytester.makeconftest(
        "import os, pathlib; pathlib.Path('pytest.pid').write_text(str(os.getpid()))\n"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    )
    failing_later = BENCH.replace("test_it", "test_asserts") + "    assert moe_kernel.name != 'good.returns'\n"
    pytester.makepyfile(test_it=failing_later)
    names = ["faulty_kernels:SoundBf16", "faulty_kernels:uses_gelu"]
    names += [f"misbehaving_kernels:{name}" for name in ("Decays", "CrashesLater", "Returns", "InterruptsLater")]
    result = run(*(f"--moe-kernel={name}" for name in names), *QUICK)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.assert_outcomes(passed=1, failed=4, warnings=0)
    result.stdout.fnmatch_lines(
        ["bad.decays on *while being timed, wrong result*", "*while being timed, the worker died*"]
    )
    assert [row["extra_info"]["kernel"] for row in saved_rows()] == ["sound.bf16"]


def test_rounds_follow_the_options_and_the_marker(run, pytester, saved_rows):
    marked = BENCH.replace("def test_it", "@pytest.mark.benchmark(min_rounds=11, group='mine')\ndef test_marked")
    loose = BENCH.replace("def test_it", "@pytest.mark.benchmark(max_time=1000, precision=0.5)\ndef test_precise")
    pytester.makepyfile(BENCH + marked + loose)
    result = run(
        "--moe-kernel=torch.int4",
        "--benchmark-max-time=0.0000001",
        "--benchmark-min-rounds=7",
        "--benchmark-warmup=on",
        "--benchmark-warmup-iterations=50",
        "--benchmark-cprofile=cumtime",
        QUICK[1],
    )
    result.assert_outcomes(passed=3)
    plain, marked, _ = saved_rows()
    assert (plain["stats"]["rounds"], marked["stats"]["rounds"], marked["group"]) == (7, 11, "mine")


def test_disable_still_checks_and_skip_does_not(run, pytester):
    pytester.makepyfile(BENCH)
    kernels = ["--moe-kernel=torch.int4", "--moe-kernel=faulty_kernels:uses_gelu"]
    disabled = run(*kernels, "--benchmark-disable", *QUICK)
    disabled.assert_outcomes(passed=1, failed=1)
    assert "moeperf: speed" not in disabled.stdout.str()
    run(*kernels, "--benchmark-skip").assert_outcomes(skipped=2)


def test_layers_rotate_until_the_cache_is_defeated(run, perf, saved_rows):
    run(
        perf, "--moe-sweep=quick", "--moe-tokens=1", "--moe-kernel=torch.int4,torch.copy", "--moe-memory=8GiB", *QUICK
    ).assert_outcomes(passed=2)
    from pytest_moeperf.machine import cache_capacity

    for facts in (row["extra_info"] for row in saved_rows()):
        rotated = facts["layers"] * 8 * 3 * 1024 * 512 * 9 // 16
        assert rotated >= 3 * cache_capacity() or facts["layers"] == 256
        assert facts["cache"] == "cold" or facts["layers"] == 256


def test_the_installed_release_has_every_member_that_we_use(request, benchmark):
    benchmark.pedantic(int)
    session = request.config.pluginmanager.get_plugin("pytest-benchmark")
    found = {"session": session, "fixture": benchmark, "result": Metadata}
    session.benchmarks.clear()
    assert [
        (kind, name) for kind, names in UNPROMISED.items() for name in names if not hasattr(found[kind], name)
    ] == []


def test_a_release_that_lacks_a_member_gets_a_clear_message(run, pytester):
    pytester.makeconftest(
        "def pytest_sessionstart(session): del session.config.pluginmanager.get_plugin('pytest-benchmark').machine_id"
    )
    pytester.makepyfile(BENCH)
    result = run("--moe-kernel=torch.int4")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: pytest-benchmark * has no `machine_id` on its session*"])
