"""--moe-emulate, as a user meets it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_moeperf.hardware import cpu_flags, why_unusable
from pytest_moeperf.kernels.kt import KERNELS
from pytest_moeperf.worker import amx_emulator

EMULATE, RIGHT = "--moe-emulate=amx", "--moe-kernel=tile_kernels:Right"
CHECK = """
import pytest
@pytest.mark.moe_cases(model="experts=2,top_k=1,hidden=64,intermediate=32", tokens=8)
def test_it(moe_kernel): moe_kernel.check()
"""
TIME = CHECK.replace("(moe_kernel): moe_kernel.check()", "(moe_kernel, moe_benchmark): moe_benchmark(moe_kernel)")
ONEDNN = """
import numpy as np, torch
from pytest_moeperf.kernels.torch_base import _onednn_log, isa_from_log
rng, results = np.random.default_rng(0), []
for m, k, n in (64, 256, 64), (37, 200, 56):
    for dtype, top, multiply in (torch.int8, 128, torch._int_mm), (torch.bfloat16, 9, torch.mm):
        left, right = rng.integers(-top, top, (m, k)), rng.integers(-top, top, (k, n))
        log = _onednn_log(lambda: results.append(multiply(torch.tensor(left).to(dtype), torch.tensor(right).to(dtype))))
        assert isa_from_log(log, "amx", "") == "amx", log
        assert torch.equal(results[-1], torch.tensor(left @ right).to(results[-1].dtype))
"""


@pytest.fixture
def emulator():
    if why_unusable("amx") is None:
        pytest.skip("this CPU has tiles, so nothing is emulated")
    if isinstance(library := amx_emulator.built(), str):
        pytest.skip(library)
    return library


@pytest.fixture
def checked(run, pytester, emulator):
    pytester.makepyfile(test_it=CHECK)
    return run


@pytest.fixture
def with_cpuid(emulator):
    if reason := amx_emulator.why_no_cpuid():
        pytest.skip(reason)
    return amx_emulator.environment(emulator)


def test_onednns_products_are_exact(request):
    emulated, script = why_unusable("amx") is not None, ONEDNN
    if emulated:
        script += "from pytest_moeperf.worker.amx_emulator import executed\n"
        script += "assert executed()['tdpbssd'] and executed()['tdpbf16ps']"
    variables = request.getfixturevalue("with_cpuid") if emulated else {}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)


def test_a_users_tile_code_is_checked_labelled_and_counted(checked, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    result = checked(EMULATE, "--moe-kernel=tile_kernels:ReadsItsVariable,tile_kernels:ClaimsNothing")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(
        [
            "moeperf: *; amx (emulated); *",
            "moeperf: tiles wanted on amx (emulated)",
            "layer * tiles.claims_nothing * amx (emulated) *",
            "layer * tiles.variable * amx (emulated) *",
            # Each of two kernels has two experts, with three products of four blocks each.
            "* in all: 96 tileloadd, 48 tdpbf16ps, 32 tilezero, 32 tilestored, 12 ldtilecfg, 12 tilerelease",
        ]
    )
    assert len(list((tmp_path / "a cache").rglob("*.so"))) == 1


def test_without_the_option_it_skips_and_the_header_tells_of_it(checked):
    result = checked(RIGHT)
    result.assert_outcomes(skipped=1)
    assert (f"no AMX ({EMULATE}" in result.stdout.str()) == ("avx512f" in cpu_flags())


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("NeverAsks", "died of SIGILL during `run`: tilezero is refused, because the process has not asked Linux *"),
        ("WrongShape", "died of SIGILL during `run`: tdpbf16ps is refused, because the shapes do not match: *"),
        ("ClaimsVectors", "isa() says avx512, but the call executed 104 tile instructions"),
        ("ClaimsTiles", "isa() says amx, but the call executed no tile instructions"),
    ],
)
def test_the_failure_names_the_rule(checked, kernel, message):
    result = checked(EMULATE, f"--moe-kernel=tile_kernels:{kernel}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"tiles.* on layer-*{message}"])


def test_no_time_is_given(checked, pytester):
    pytester.makepyfile(test_it=TIME)
    result = checked(EMULATE, RIGHT)
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["layer * amx (emulated) *", "*checked, but not timed: AMX is emulated*"])
    result.stdout.no_fnmatch_line("*moeperf: speed*")
    checked(EMULATE, RIGHT, "--benchmark-autosave").assert_outcomes(failed=1)
    assert not list(pytester.path.rglob("*.json"))


def test_it_never_stands_in_for_required_hardware(checked):
    result = checked(EMULATE, RIGHT, "--moe-require=amx")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["amx is required, but *emulated tiles do not count*"])


@pytest.mark.parametrize(
    ("variables", "kernel", "reason"),
    [
        ({"CC": "no-such-cc"}, "Right", "it takes a C compiler, and no-such-cc was not found*"),
        ({"CC": "false"}, "Right", "the C compiler false failed: status 1"),
        ({"XDG_CACHE_HOME": os.devnull}, "Right", "it cannot be built in *set XDG_CACHE_HOME*"),
        ({}, "NeedsMore", "the library's AMX code also uses avx1024, which this CPU lacks"),
    ],
)
def test_what_stands_in_its_way_is_a_skip_that_says_so(checked, monkeypatch, tmp_path, variables, kernel, reason):
    for name, value in ({"XDG_CACHE_HOME": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    result = checked(EMULATE, f"--moe-kernel=tile_kernels:{kernel}")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines([f"1 x tiles.*: cannot emulate AMX: {reason}"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--moe-emulate=sve"], "*--moe-emulate: *sve*"),
        ([EMULATE, "--moe-in-process"], "*--moe-in-process runs no worker, so --moe-emulate cannot apply"),
    ],
)
def test_bad_usage(run, options, message):
    run(*options).stderr.fnmatch_lines([message])


def test_a_launcher_that_brings_tiles_counts_as_an_emulator(checked, pytester, with_cpuid):
    pytester.makepyfile(test_time=TIME)
    launcher = " ".join(["env", *(f"'{name}={value}'" for name, value in with_cpuid.items())])
    result = checked(RIGHT, f"--moe-launcher={launcher}")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["layer * amx (emulated) *", "*checked, but not timed: AMX is emulated*"])
    checked(RIGHT, "--moe-launcher=env").stdout.fnmatch_lines(["2 x tiles.right: needs amx: *"])


def test_the_standard_benchmarks_reach_kt_kernels_tiles_with_or_without_the_whole_layer(pytester, perf):
    tiled = [spec.name for spec in KERNELS if spec.adapter.kt_class.tiles and spec.adapter.operation == "layer"]
    for budget in ("4GiB", "1TiB"):
        options = ["-m", "amx", f"--moe-memory={budget}", "--import-mode=importlib"]
        jobs = [item.callspec.params["moe_case"] for item in pytester.inline_genitems(Path(perf), *options)[0]]
        past = [j for j in jobs if j.case.op == "layer" and j.case.tokens > 4 * j.case.experts // j.case.top_k]
        assert {job.spec.name for job in past} >= set(tiled)
