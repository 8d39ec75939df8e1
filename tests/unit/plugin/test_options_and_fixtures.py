"""Options, markers, fixtures and known faults, as a user meets them."""

import shlex

import pytest
from projects import CHOICE, kernel

from pytest_moeperf.core import hardware
from pytest_moeperf.core.outcome import Ground
from pytest_moeperf.plugin.record import Record
from pytest_moeperf.plugin.requirements import why_unmet

CHECK = "def test_it(moe_kernel): moe_kernel.check()"
MARKED = """
import pytest

@pytest.mark.amx
def test_amx(): pass

@pytest.mark.amx(fallback="avx512_bf16")
def test_on_a_flag_we_have(): pass

@pytest.mark.amx(fallback="sve2")
def test_on_a_flag_we_lack(): pass

@pytest.mark.amx(fallback=True)
def test_anywhere(): pass

@pytest.mark.cuda
def test_cuda(): pass

@pytest.mark.sm100
def test_sm100(): pass
"""


@pytest.fixture
def plain_machine(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_flags", lambda: frozenset({"avx512_bf16"}))
    monkeypatch.setattr(hardware, "_amx_obstacle", lambda: "this CPU has no amx_tile")
    monkeypatch.setattr(hardware, "gpu", lambda: "no NVIDIA driver is installed")


def test_markers_skip_with_the_cause(pytester, plain_machine):
    pytester.makepyfile(MARKED)
    result = pytester.runpytest("--strict-markers")
    result.assert_outcomes(passed=2, skipped=4)
    result.stdout.fnmatch_lines(
        [
            "*needs amx: this CPU has no amx_tile",
            "*needs cuda: no NVIDIA driver is installed; pytest --moe-emulate=cuda checks it on a CPU",
        ]
    )
    pytester.runpytest("-o", "moe_markers=false").assert_outcomes(passed=6)


@pytest.mark.parametrize(("required", "selection"), [("amx", "anywhere"), ("cuda", "cuda"), ("sm100", "no_such_test")])
def test_require_fails_on_a_fallback_a_skip_or_nothing(pytester, plain_machine, required, selection):
    pytester.makepyfile(MARKED)
    result = pytester.runpytest(f"--moe-require={required}", "-k", selection)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines([f"{required} is required, but *"])


def test_what_counts_against_a_requirement():
    def record(**fields):
        return Record(**{"kernel": "kt.A", "hardware": ["amx"], "build": "amx", "isas": ["amx"], **fields})

    refused = record(outcome="skipped", skip="ragged", ground=Ground.UNSUPPORTED)
    assert why_unmet("amx", [record(), refused]) is None
    assert why_unmet("kt.*", [record(), refused]) is None
    assert why_unmet("kt.A", [refused]) == "no test ran on it"
    assert "too big" in why_unmet("kt.A", [record(), record(outcome="skipped", skip="too big")])
    assert why_unmet("amx", [record(build="avx2")]) == "kt.A fell back to avx2"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--moe-model=llama", "unknown model 'llama'; give a preset"),
        ("--moe-model=experts=2,top_k=4,hidden=64,intermediate=64", "top_k (4) cannot exceed experts (2)"),
        ("--moe-model=experts=2,top_k=1", "lacks hidden and intermediate"),
        ("--moe-model=experts=2,top_k=1,hidden=1e3,intermediate=64", "hidden must be a whole number"),
        ("--moe-model=experts=99999999999,top_k=1,hidden=64,intermediate=64", "from 1 to 65536"),
        ("--moe-tokens=1,many", "not 'many'"),
        ("--moe-tokens=0", "from 1 to"),
        ("--moe-tokens=", "not ''"),
        ("--moe-memory=8", "write it like 8GiB"),
        ("--moe-sweep=all", "choose from quick, standard, full"),
        ("--moe-threads=-1", "from 1 to 4096"),
        ("--moe-timeout=nan", "number of seconds"),
        ("--moe-numa=999", "unknown NUMA node '999'"),
        ("--moe-format=int3", "unknown format 'int3'"),
        ("--moe-kernel=kt.Int3", "no kernel matches 'kt.Int3'"),
        ("--moe-kernel=nowhere:Kernel", "cannot import 'nowhere'"),
        ("--moe-kernel=json:JSONDecoder", "must be a function, or a subclass of pytest_moeperf.Kernel"),
        ("--moe-require=tpu", "'tpu' matches none of amx, cuda, sm100"),
        ("--moe-python=/no/python", "is not an executable"),
        ("--moe-threshold=3", "such as 3%"),
        ("--moe-launcher=no-such-program -x", "'no-such-program' is not an executable"),
        ("--moe-launcher=", "'' is not an executable"),
        ("--moe-launcher=env 'open", "cannot split"),
        ("--moe-launcher=nobody=env", "'nobody' matches none of"),
        ("--moe-faults=none.toml", "cannot read known faults"),
    ],
)
def test_a_bad_option_is_a_one_line_usage_error(pytester, option, message):
    result = pytester.runpytest(option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    (line,) = filter(None, result.errlines)
    assert line.startswith(f"ERROR: {option.partition('=')[0]}: ")
    assert message in line


def test_ini_twins_yield_to_the_command_line(pytester):
    pytester.makeini("[pytest]\nmoe_kernel =\n  torch.int4\n  torch.int8\nmoe_tokens = 3, 5")
    pytester.makepyfile(test_it=CHECK)
    assert len(pytester.inline_genitems()[0]) == 4
    listed = pytester.runpytest("--moe-tokens=7", "-m", "amx", "--collect-only", "-q").outlines
    assert [line for line in listed if "::" in line] == ["test_it.py::test_it[layer-torch.int8-int8-e9k3h384i256-t7]"]


def test_a_mistake_in_a_marker_is_named(pytester):
    pytester.makepyfile("import pytest\n@pytest.mark.moe_cases(token=3)\n" + CHECK)
    result = pytester.runpytest()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["test_it: unknown moe_cases argument 'token'; choose from *"])


def test_fixtures_work_without_an_adapter(run_here, pytester):
    pytester.makepyfile(
        """
        import pytest, torch
        from pytest_moeperf import KernelFailure

        @pytest.mark.moe_cases(format=["int4", "bf16"], tokens=9)
        def test_mine(moe_case, moe_weights, moe_batch, moe_reference):
            x, total = moe_batch.x.float(), 0
            for e in range(moe_case.experts):
                gate, up, down = (m.decode(e) for m in (moe_weights.gate, moe_weights.up, moe_weights.down))
                mix = (moe_batch.routing_weights * (moe_batch.ids == e)).sum(1, keepdim=True)
                total += mix * ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T)
            torch.testing.assert_close(total.double(), moe_reference.exact, rtol=1e-4, atol=1e-5)
            assert moe_reference.check(total.bfloat16()) < 0.003
            with pytest.raises(KernelFailure, match="systematic gain"):
                moe_reference.check(total.bfloat16() * 1.02)

        def test_by_hand(moe_kernel, moe_batch, moe_reference):
            assert moe_reference.check(moe_kernel.run(moe_batch)) > 0.005
        """
    )
    run_here("--moe-kernel=torch.int8").assert_outcomes(passed=3)


def test_a_failure_says_where_and_how_to_rerun_it(run_here, correctness):
    faulty = ["--moe-kernel=faulty_kernels:one_column_ten_percent", "--moe-seed=5"]
    result = run_here(correctness / "test_layer.py", *faulty, "-k", "token_counts and t65")
    result.stdout.fnmatch_lines(
        [
            "faulty.one_column_ten_percent on layer-int4-*-t65: wrong result*",
            "  worst column, 383: kernel error *%, tolerance *%",
            "  concentrated in columns 383",
        ]
    )
    (command,) = (line.removeprefix("Rerun: pytest ") for line in result.outlines if line.startswith("Rerun:"))
    again = run_here(*shlex.split(command))
    again.assert_outcomes(failed=1)
    assert [line for line in again.outlines if "limit" in line] == [line for line in result.outlines if "limit" in line]


def test_known_faults_are_strict_listed_and_never_timed(run_here, pytester, saved_rows):
    entries = [
        ("faulty.uses_gelu", "tokens > 1", "it is GELU"),
        ("torch.int4", "tokens == 2", "stale"),
        ("typo.*", "True", "idle"),
    ]
    text = "".join(f'[[fault]]\nkernel = "{k}"\nwhen = "{when}"\ndescription = "{d}"\n' for k, when, d in entries)
    (pytester.path / "faults.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    pytester.makepyfile(
        """
        def test_it(moe_kernel, moe_benchmark):
            moe_benchmark(moe_kernel)

        def test_a_relation_proves_no_fix(moe_kernel, moe_batch):
            moe_kernel.check_agreement(moe_kernel.run(moe_batch), moe_kernel.run(moe_batch))
        """
    )
    options = [
        "--moe-kernel=torch.int4,faulty_kernels:uses_gelu",
        "--moe-tokens=2,3",
        "--moe-layers=1",
        "--moe-faults=faults.toml",
        "--benchmark-max-time=0.01",
        "--benchmark-json=run.json",
    ]
    result = run_here(*options)
    result.assert_outcomes(passed=5, failed=1, xfailed=2)
    result.stdout.fnmatch_lines(
        [
            "The kernel is now correct here, despite a known fault: stale",
            "2 x faulty.uses_gelu: it is GELU",
            "matched no test in this run: idle",
            'Fixed: "stale". torch.int4 is correct in 1 test *',
            "- Remove the entry from*",
        ]
    )
    assert [row["extra_info"]["tokens"] for row in saved_rows()] == [3]
    run_here(*options, "--runxfail").assert_outcomes(passed=6, failed=2)
    assert [row["extra_info"]["tokens"] for row in saved_rows()] == [2, 3]


def test_what_does_not_fit_skips_with_the_bytes_needed(run_here, pytester):
    pytester.makepyfile(CHECK)
    greedy = "--moe-kernel=misbehaving_kernels:Greedy"
    run_here(greedy, "--moe-memory=4GiB").stdout.fnmatch_lines(
        ["*needs 4096.* GiB with 3 experts, and the budget is 4.00 GiB; raise --moe-memory"]
    )
    run_here(greedy, "--moe-memory=5TiB").stdout.fnmatch_lines(["*needs 4096.* GiB, and this machine has * free"])


def test_a_kernel_is_not_blamed_for_a_case_that_it_never_claimed(run_here, pytester):
    pytester.makepyfile(
        """
        from dataclasses import replace

        def test_it(moe_kernel, moe_case):
            for change in ({"format": "bf16"}, {"op": "export"}, {"group": 16}, {"weights": "code_bands"}):
                assert moe_kernel.on(replace(moe_case, **change)) is None
            assert moe_kernel.on(replace(moe_case, group=64)).check() > 0
        """
    )
    run_here("--moe-kernel=torch.int4").assert_outcomes(passed=1)


def test_a_kernel_that_was_never_called_is_not_checked(run_here, pytester):
    pytester.makepyfile("def test_it(moe_kernel): assert moe_kernel.name")
    result = run_here("--moe-kernel=torch.int4", "--moe-require=torch.int4")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*moeperf: not checked*", "torch.int4 is required, but its tests took moe_kernel*"])
    assert "moeperf: accuracy" not in result.stdout.str()


def test_the_summary_counts_the_errors_of_failed_tests(run_here, pytester):
    pytester.makepyfile(
        mine=kernel(gain="(2 if len(output) == 9 else 1)"),
        test_it="import pytest\n@pytest.mark.moe_cases(tokens=[1, 2, 9])\n" + CHECK,
    )
    lines = run_here(CHOICE).outlines
    (line,) = (line for line in lines if line.startswith("layer  mine.kernel"))
    *_, passed, failed, _, _, worst = line.split()
    assert (passed, failed) == ("2", "1")
    assert "- mine.kernel: the batch's dtype throughout" in lines
    assert int(worst.rstrip("%")) > 1000
