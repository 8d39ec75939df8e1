"""What surrounds the adapters of other libraries: finding them, listing them, and their faults that come and go."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_moeperf.kernels.ggml_library import BASE, folder

needs_ggml = pytest.mark.skipif(not (folder() / BASE).exists(), reason="needs a build of ggml")
WITHOUT_FP16_SCALES = """
from pytest_moeperf import Arithmetic
from pytest_moeperf.kernels.registry import select

class Undeclared(select(["ggml.mul_mat_id"])[0].adapter):
    name = "undeclared.scales"

    @classmethod
    def arithmetic_for(cls, case):
        return Arithmetic(activations="int8", group=32, intermediates="fp32")
"""
WRONG_AT_TWO = """
from faulty_kernels import SoundBf16

class Mine(SoundBf16):
    name = "mine.kernel"

    def finish(self, batch, output):
        batch.out.copy_(output * (2 if len(output) in (2, 3) else 1))
"""
CHECK = """
import pytest

@pytest.mark.moe_cases(tokens=[1, 2, 3])
def test_it(moe_kernel):
    moe_kernel.check()
"""


@pytest.mark.parametrize("more", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_a_missing_library_is_one_skip_for_each_kernel_and_one_line(run, correctness, monkeypatch, tmp_path, more):
    monkeypatch.setenv("MOEPERF_GGML", str(tmp_path))
    result = run(correctness / "test_layer.py", "--moe-kernel=ggml.*", "--moe-require=ggml.repack", *more)
    assert result.ret == 1
    result.stdout.fnmatch_lines(["2 x ggml.mul_mat_id, ggml.repack: no ggml is in *; get it with: build llama.cpp*"])
    result.stdout.fnmatch_lines(["ggml.repack is required, but * skipped*"])


def test_the_list_has_a_table_for_each_library_within_120_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = subprocess.check_output([sys.executable, "-m", "pytest_moeperf", "list"], text=True).splitlines()
    assert max(map(len, lines)) <= 120
    assert {line.split()[0] for line in lines if " kernels " in line} >= {"kt", "ggml", "onnxruntime", "torch"}


def test_a_fault_that_shows_only_sometimes_excuses_failures_and_lets_passes_be(run, pytester):
    pytester.makepyfile(mine=WRONG_AT_TWO, test_it=CHECK)
    entry = '[[fault]]\nkernel = "mine.*"\nwhen = "False"\nsometimes = "tokens < 3"\ndescription = "now and then"'
    pytester.makefile(".toml", faults=entry)
    run("--moe-kernel=mine:Mine", "--moe-faults=faults.toml").assert_outcomes(passed=1, xfailed=1, failed=1)
    run("--moe-kernel=mine:Mine", "--moe-faults=faults.toml", "--runxfail").assert_outcomes(passed=1, failed=2)


@needs_ggml
def test_fp16_activation_scales_must_be_declared(run, pytester, correctness):
    pytester.makepyfile(mine=WITHOUT_FP16_SCALES)
    chosen = ["--moe-kernel=ggml.mul_mat_id,mine:Undeclared", "--moe-format=q8_0", "-k", "t24-magnitudes"]
    result = run(correctness / "test_layer.py", *chosen)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["undeclared.scales on *: wrong result*"])


@needs_ggml
def test_ab_takes_ggml_from_the_build_folder_of_each_commit(run, pytester, commit, monkeypatch):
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


def test_a_kernel_whose_generated_cases_all_meet_a_fault_can_still_be_required(run, pytester, correctness):
    entry = '[[fault]]\nkernel = "torch.int4"\nwhen = "False"\nsometimes = "True"\ndescription = "now and then"'
    pytester.makefile(".toml", faults=entry)
    options = ["--moe-kernel=torch.int4", "--moe-require=torch.int4", "--moe-faults=faults.toml", "--moe-sweep=quick"]
    result = run(correctness / "test_generated.py", correctness / "test_relations.py", *options)
    result.assert_outcomes(passed=3, skipped=1)
    assert result.ret == 0


INTERPRETED = """
from faulty_kernels import SoundBf16
from pytest_moeperf import Needs

class Slow(SoundBf16):
    name = "mine.interpreted"

    @classmethod
    def interpreted(cls):
        return True

class Absent(SoundBf16):
    name, requires, hardware = "mine.absent", "not_installed", Needs("amx", fallback=True)

class Optional(Absent):
    name, optional = "mine.optional", True
"""


def test_an_interpreted_kernel_gets_small_cases_and_no_time(run, pytester, correctness, perf):
    pytester.makepyfile(mine=INTERPRETED)
    checked = run(correctness / "test_layer.py", "--moe-kernel=mine:Slow", "-k", "t13 or e270k10h128i128-t112 or many")
    checked.stdout.fnmatch_lines(["* x mine.interpreted: it runs under an interpreter here, for which * too large"])
    assert checked.parseoutcomes()["passed"] >= 1
    timed = run(
        perf, "--moe-kernel=mine:Slow", "--moe-sweep=quick", "--moe-tokens=1", "--moe-layers=1", "--moe-draws=1"
    )
    timed.assert_outcomes(skipped=1)
    timed.stdout.fnmatch_lines(["*checked, but not timed: it runs under an interpreter*"])


def test_only_an_optional_library_may_be_missing_from_its_hardware(run, pytester):
    listing = (
        "def pytest_runtest_logreport(report):\n    print('HARDWARE', getattr(report, 'moeperf', {}).get('hardware'))"
    )
    pytester.makepyfile(mine=INTERPRETED, test_it=CHECK, conftest=listing)
    run("--moe-kernel=mine:Absent", "-s").stdout.fnmatch_lines(["*HARDWARE [[]'amx'[]]*"])
    run("--moe-kernel=mine:Optional", "-s").stdout.no_fnmatch_line("*HARDWARE [[]'amx'[]]*")
