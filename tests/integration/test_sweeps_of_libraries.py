"""The suite's own sweeps, on the libraries that they were written for."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from checking import run_inline

from pytest_moeperf.adapters.ggml.library import BASE, folder
from pytest_moeperf.adapters.kt.classes import CLASSES
from pytest_moeperf.core import machine
from pytest_moeperf.core.units import GIB

NODE = machine.numa_nodes()[0]


def pools(count):
    return [f"--moe-threads={count}", f"--moe-numa={','.join([str(NODE)] * count)}"]


def test_the_avx2_build_runs_its_classes_and_skips_the_rest(run, correctness, monkeypatch, real_kt):
    monkeypatch.setenv("KT_KERNEL_CPU_VARIANT", "avx2")
    result = run(correctness, "--moe-sweep=quick", "--moe-kernel=kt.AVX2*,kt.AMXInt8", "-v")
    # The class that this build lacks was named, and so had to run.
    assert (result.ret, result.parseoutcomes().get("failed")) == (2, None)
    result.stdout.fnmatch_lines(
        ["layer * kt.AVX2RawInt4 * avx2 *", "*this avx2 build of kt-kernel has no moe.AMXInt8_MOE*"]
    )


def test_two_sub_pools_share_a_layer(pytester, correctness, real_kt):
    options = ["--moe-sweep=quick", "--moe-kernel=kt.AMXInt4_KGroup", "-k", "token_counts or export"]
    run_inline(pytester, correctness, *options, *pools(2)).assert_outcomes(passed=9)


def test_slices_that_are_quantized_again_are_judged_as_tightly_as_a_whole(pytester, correctness, real_kt):
    kernels = "--moe-kernel=kt.AMXInt4,kt.AMXInt4_1,kt.AMXInt8"
    result = run_inline(pytester, correctness / "test_quantization.py", kernels, *pools(2))
    result.assert_outcomes(passed=3)
    result.stdout.re_match_lines([rf"layer +kt\.AMXInt{kind} .* [2-6]\d%$" for kind in ("4", "4_1", "8")])
    result.stdout.fnmatch_lines(["- kt.AMXInt4, kt.AMXInt8: *down in 2 slices", "- kt.AMXInt4_1: *down in 2 slices"])


def test_four_sub_pools_skip_no_kernel(pytester, correctness, real_kt):
    options = ["--moe-kernel=kt.AMXInt4", "--moe-require=kt.AMXInt4", "--moe-sweep=quick", "-k", "routing_weights"]
    run_inline(pytester, correctness, *options, *pools(4)).assert_outcomes(passed=3)


def test_the_standard_benchmarks_reach_kt_kernels_tiles_with_or_without_the_whole_layer(pytester, perf):
    tiled = [f"kt.{kt_class.name}" for kt_class in CLASSES if kt_class.tiles]
    for budget in ("4GiB", "1TiB"):
        options = ["-m", "amx", "--moe-kernel=kt.*", f"--moe-memory={budget}", "--import-mode=importlib"]
        jobs = [item.callspec.params["moe_case"] for item in pytester.inline_genitems(Path(perf), *options)[0]]
        past = [j for j in jobs if j.case.op == "layer" and j.case.tokens > 4 * j.case.experts // j.case.top_k]
        assert {job.spec.name for job in past} >= set(tiled)


def test_the_full_sweep_has_all_102_grouped_cases_within_its_budget(pytester, perf):
    options = ["--moe-sweep=full", "--moe-kernel=flashinfer.nvfp4,torch.nvfp4_layout"]
    items, _ = pytester.inline_genitems(perf, "--import-mode=importlib", *options)
    jobs = [item.callspec.params["moe_case"] for item in items]
    assert sum(job.spec.name == "flashinfer.nvfp4" for job in jobs) == 102
    assert max(job.memory for job in jobs) < 16 * GIB


def test_marlins_layer_aligns_its_slots_in_the_timed_call(pytester, saved_rows):
    pytester.makepyfile("def test_it(moe_kernel, moe_benchmark): moe_benchmark(moe_kernel)")
    run_inline(
        pytester,
        "--moe-kernel=torch.marlin_layout",
        "--moe-in-process",
        "--moe-layers=1",
        "--benchmark-max-time=0.01",
        "--benchmark-json=run.json",
    )
    assert [row["extra_info"].get("left_out") for row in saved_rows()] == [None]


@pytest.mark.skipif(not (folder() / BASE).exists(), reason="needs a build of ggml")
@pytest.mark.usefixtures("run")
def test_ab_takes_ggml_from_the_build_folder_of_each_commit(pytester, commit, monkeypatch):
    installed = folder()
    for message in ("First", "Second"):
        pytester.makefile(".txt", notes=message)
        commit(message)

    def ab(ggml):
        monkeypatch.setenv("MOEPERF_GGML", str(ggml))
        options = [f"--build=mkdir built && cp -a '{installed}'/libggml* built", "--time=1", "--no-accuracy"]
        case = ["--moe-kernel=ggml.mul_mat_id", "--moe-format=q4_0", "--moe-sweep=quick", "--moe-tokens=1"]
        command = [sys.executable, "-m", "pytest_moeperf", "ab", "HEAD~1", "HEAD", "--json=ab.json", *options]
        return subprocess.run([*command, "--", *case, "--moe-layers=1"], capture_output=True, text=True, check=False)

    done = ab("built")
    assert [case["paired"] for case in json.loads(Path("ab.json").read_text())["cases"]] == [True], done.stderr
    one_build = ab(installed)
    assert one_build.returncode == 2
    assert "would run the same code" in one_build.stdout + one_build.stderr


@pytest.mark.skipif(not (folder() / BASE).exists(), reason="needs a build of ggml")
@pytest.mark.usefixtures("run")
def test_a_folder_without_ggml_is_a_mistake_and_no_lost_case(pytester):
    case = ["--moe-kernel=ggml.mul_mat_id", "--moe-format=q4_0", "--moe-sweep=quick", "--moe-tokens=1", "-k", "layer"]
    done = pytester.run(sys.executable, "-m", "pytest_moeperf", "ab", folder(), pytester.mkdir("src"), "--", *case)
    assert (done.ret, "src does not seem to hold a build" in done.stdout.str()) == (2, True)
