"""What only a pytest with real processes can show: interleaved workers, signals, timeouts and xdist."""

import signal

import pytest
from projects import BENCH, THREE_CASES, json_of, saved

# The calls sleep so long that no machine's noise can change their order.
KERNELS = """
import time
from faulty_kernels import SoundBf16

class Base(SoundBf16):
    name, delay, baseline = "a.base", 0.04, "int4"

    def finish(self, batch, output):
        time.sleep(self.delay)
        with open("calls", "a") as calls:
            print(self.name, file=calls)
        batch.out.copy_(output)

class Fast(Base):
    name, delay, baseline = "a.fast", 0.004, ""
"""


def test_other_suites_import_nothing_heavy(run, pytester):
    pytester.makepyfile(
        "import sys\ndef test_it(): assert not {'torch', 'numpy', 'cpuinfo', 'psutil'} & set(sys.modules)"
    )
    result = run()
    result.assert_outcomes(passed=1)
    assert "moeperf:" not in result.stdout.str()


def test_the_summary_and_requirements_survive_xdist(run, correctness):
    kernels = "--moe-kernel=torch.int4,misbehaving_kernels:Missing"
    result = run(correctness / "test_quantization.py", "-n", "2", kernels, "--moe-require=absent.*")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.assert_outcomes(passed=4, skipped=1)
    result.stdout.fnmatch_lines(
        ["ramp_scale on *, mean of 10 *", "torch.int4 *%*%*%*%*%", "absent.[*] is required, but 1 *"]
    )


def test_kernels_take_turns_and_a_run_that_is_told_to_end_prints_their_table(run, pytester, saved_rows):
    ending = f"\ndef test_next():\n    import os, time; os.kill(os.getpid(), {signal.SIGTERM:d}); time.sleep(60)"
    pytester.makepyfile(mine=KERNELS, test_it=BENCH + ending)
    options = ["--benchmark-max-time=0.1", "--benchmark-min-rounds=9", "--benchmark-json=run.json"]
    result = run("--moe-kernel=mine:Fast,mine:Base", *options)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["*moeperf: speed*", "1  a.fast *x [±(]*", "2  a.base [*] *1.00x *"])
    fast, base = (row["extra_info"] for row in saved_rows())
    assert 1 < fast["speedup_low"] < fast["speedup"] < fast["speedup_high"]
    assert set(base["controls"]) == {"read", "product", "int4"}
    assert " ".join((pytester.path / "calls").read_text().split()).count("a.base a.fast") >= 4


def test_no_time_without_a_verdict(run, pytester):
    pytester.makeconftest(
        "import os, pathlib; pathlib.Path('pytest.pid').write_text(str(os.getpid()))\n"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    )
    failing_later = BENCH + "    assert moe_kernel.name != 'good.returns'\n"
    pytester.makepyfile(test_it=failing_later + BENCH.replace("test_it", "test_interrupted"))
    names = ["faulty_kernels:SoundBf16", "faulty_kernels:uses_gelu"]
    names += [
        f"misbehaving_kernels:{name}" for name in ("Decays", "CrashesLater", "Returns", "Hangs", "InterruptsLater")
    ]
    chosen = "-k", "not test_interrupted and not interrupts or test_interrupted and (interrupts or sound)"
    limits = "--benchmark-max-time=0.05", "--timeout=30", "--benchmark-json=run.json"
    result = run(*(f"--moe-kernel={name}" for name in names), *chosen, *limits)
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.assert_outcomes(passed=1, failed=5, warnings=0)
    result.stdout.fnmatch_lines(["bad.decays on *while being timed, wrong result*", "*being timed, the worker died*"])
    document = json_of(pytester, "run.json")
    assert [row["test_name"].partition("-int4")[0] for row in document["benchmarks"]] == ["test_it[layer-sound.bf16"]
    (stopped,) = (failure for failure in document["moeperf"]["failed"] if "Timeout" in failure["message"])
    assert "bad.hangs" in stopped["name"]


def test_finished_rows_outlive_a_kill_and_the_later_cases_are_lost(run, run_here, pytester, moeperf):
    options = ["--moe-kernel=torch.int4", "--benchmark-max-time=0.01", "--benchmark-autosave"]
    pytester.makepyfile(test_it=THREE_CASES)
    run_here(*options)
    pytester.makepyfile(test_it=THREE_CASES + "    import os\n    if 't3' in repr(moe_kernel): os.kill(os.getpid(), 9)")
    run(*options, "--moe-in-process")
    killed = saved(pytester)[1]
    assert ([result.row.details["tokens"] for result in killed.results], killed.status.complete) == ([1, 2], False)
    code, out, _ = moeperf("compare", "1", "2", "--threshold=1000%")
    assert code == 1
    assert "t3]: lost, only in the baseline; the run ended before it" in out


def test_under_xdist_kernels_are_checked_and_not_timed(run, pytester):
    pytester.makepyfile(BENCH)
    result = run("--moe-kernel=torch.int4", "--moe-in-process", "-n", "1", "--benchmark-autosave")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*not timed: xdist's workers share cores*"])
    result.stdout.re_match_lines([r"layer +torch.int4 +int4 +\w+ +1 +0 +0 "])
