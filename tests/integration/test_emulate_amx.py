"""--moe-emulate=amx, as a user meets it."""

from functools import partial

import pytest
from checking import run_inline
from emulators import tile_emulator, variables_for_cpuid

EMULATE, RIGHT = "--moe-emulate=amx", "--moe-kernel=tile_kernels:Right"
CHECK = """
import pytest
@pytest.mark.moe_cases(model="experts=2,top_k=1,hidden=64,intermediate=32", tokens=8)
def test_it(moe_kernel): moe_kernel.check()
"""
TIME = CHECK.replace("(moe_kernel): moe_kernel.check()", "(moe_kernel, moe_benchmark): moe_benchmark(moe_kernel)")


@pytest.fixture
def checked(pytester):
    tile_emulator()
    pytester.makepyfile(test_it=CHECK)
    return partial(run_inline, pytester)


def test_a_users_tile_code_is_checked_labelled_and_counted(checked, run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    names = ("ReadsItsVariable", "ClaimsNothing", "NeedsMore")
    result = run(EMULATE, *(f"--moe-kernel=tile_kernels:{name}" for name in names))
    result.assert_outcomes(passed=2, skipped=1)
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
    lacking = "the library's AMX code also uses avx1024, which this CPU lacks"
    result.stdout.fnmatch_lines([f"1 x tiles.needs_more: cannot emulate AMX: {lacking}"])
    assert len(list((tmp_path / "a cache").rglob("*.so"))) == 1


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
    result.stdout.fnmatch_lines(["amx is required, but *emulation does not count*"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--moe-emulate=sve"], "*--moe-emulate: *sve*"),
        ([EMULATE, "--moe-in-process"], "*--moe-in-process runs no worker, so --moe-emulate=amx cannot apply"),
    ],
)
def test_bad_usage(pytester, options, message):
    run_inline(pytester, *options).stderr.fnmatch_lines([message])


def test_a_launcher_that_brings_tiles_counts_as_an_emulator(checked, pytester):
    pytester.makepyfile(test_time=TIME)
    launcher = " ".join(["env", *(f"'{name}={value}'" for name, value in variables_for_cpuid().items())])
    result = checked(RIGHT, f"--moe-launcher={launcher}")
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["layer * amx (emulated) *", "*checked, but not timed: AMX is emulated*"])
    checked(RIGHT, "--moe-launcher=env").stdout.fnmatch_lines(["2 x tiles.right: needs amx: *"])
