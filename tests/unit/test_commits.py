"""A project with a slowdown in its history, through every tool."""

import json
import os
import subprocess
import sys

import pytest

# The call sleeps so long that no machine's noise can hide it.
KERNEL = """
import time
from faulty_kernels import SoundBf16

class Mine(SoundBf16):
    name = "mine.kernel"

    def finish(self, batch, output):
        time.sleep({delay})
        batch.out.copy_(output * {gain})
"""
BENCH = """
import pytest

@pytest.mark.moe_cases(model="experts=2,top_k=1,hidden=64,intermediate=64", layers=1, draws=1)
def test_speed(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""
CHOICE = "--moe-kernel=mine:Mine"


@pytest.fixture
def tool(run, pytester):
    def call(name, *arguments):
        return subprocess.run([sys.executable, "-m", name, *arguments], capture_output=True, text=True, check=False)

    pytester.makepyfile(test_bench=BENCH)
    (pytester.path / ".gitignore").write_text("*\n!*.py\n")
    return call


def ab(tool, pytester, *arguments):
    done = tool("pytest_moeperf", "ab", "--json=ab.json", *arguments)
    assert (pytester.path / "ab.json").exists(), done.stderr
    assert "moeperf: speed" not in done.stderr
    return done.returncode, json.loads((pytester.path / "ab.json").read_text())["cases"]


def test_every_tool_shows_the_slowdown(run, tool, pytester, commit):
    for message, delay in [("Start", 0.002), ("Tidy", 0.002), ("Slow down", 0.1)]:
        pytester.makepyfile(mine=f"# {message}" + KERNEL.format(delay=delay, gain=1))
        commit(message)
        run(CHOICE, "--benchmark-autosave", "--benchmark-max-time=0.2").assert_outcomes(passed=1)

    compared = tool("pytest_moeperf", "compare", "HEAD~1", "HEAD")
    assert compared.returncode == 1
    assert "1 slower" in compared.stdout

    assert tool("pytest_moeperf", "report").returncode == 0
    opening = (pytester.path / "report.html").read_text().partition('id="cases"')[0]
    assert 'class="slower"' in opening
    assert "Slow down" in opening

    stock = tool("pytest_benchmark", "compare", "--histogram=plot", "--csv=stock", "--columns=median", "--sort=name")
    assert stock.returncode == 0, stock.stderr
    (plot,) = pytester.path.glob("plot-layer-*.svg")
    assert all(f"({number}_" in plot.read_text() for number in ("0001", "0002", "0003"))
    medians = [float(line.split(",")[-1]) for line in (pytester.path / "stock.csv").read_text().splitlines()[1:]]
    assert max(medians) == medians[2]

    # Neither side may see work in progress, and it must survive.
    pytester.makepyfile(mine=KERNEL.format(delay=0, gain=5))
    before = (pytester.path / "mine.py").read_text()
    code, (case,) = ab(tool, pytester, "HEAD~2", "HEAD", "--", CHOICE)
    assert (code, case["verdict"], case["case"]) == (1, "slower", "layer-mine.kernel-int4-e2k1h64i64-t1")
    assert 1.03 < case["low"] < case["ratio"] < case["high"]
    assert (pytester.path / "mine.py").read_text() == before
    assert len(subprocess.check_output(["git", "worktree", "list"]).splitlines()) == 1
    assert "Slow down" in tool("pytest_moeperf", "compare", "4", "5").stdout
    subprocess.run(["git", "checkout", "-q", "mine.py"], check=True)
    run(CHOICE, "--benchmark-compare", "--benchmark-max-time=0.01").stdout.fnmatch_lines(
        ["*0005_ab-new.json is a side of `moeperf ab`, so it is not the baseline", "*(0003_*"]
    )


def test_a_kernel_in_neither_ref_and_a_broken_test_are_not_compared(tool, pytester, commit):
    pytester.makepyfile(test_typo=BENCH.replace("test_speed", "test_typo").replace("(moe_kernel)", "(kernel)"))
    commit("Start")
    pytester.makepyfile(mine=KERNEL.format(delay=0, gain=1))
    assert ab(tool, pytester, "HEAD", "HEAD", "--", CHOICE) == (2, [])
    same, typo = (each["reason"] for each in json.loads((pytester.path / "ab.json").read_text())["unmatched"])
    assert "mine.py, so they would run the same code" in same
    assert typo == "the test itself failed"


def test_a_side_is_built_in_its_own_environment_and_a_wrong_one_gets_no_time(tool, pytester, commit):
    pytester.makepyfile(mine=KERNEL.format(delay=0, gain="__import__('built').GAIN"), source="GAIN = 2")
    commit("Wrong")
    pytester.makepyfile(source="GAIN = 1")
    commit("Right")
    build = 'cp source.py "$(python -c "import site; print(site.getsitepackages()[0])")/built.py"'
    shape = "--moe-model=experts=2,top_k=1,hidden=64,intermediate=64"
    # With no benchmark of the project's own, the suite's run.
    (pytester.path / "test_bench.py").unlink()
    code, (case,) = ab(
        tool, pytester, "HEAD~1", "HEAD", "--build", build, "--", CHOICE, shape, "--moe-tokens=1", "--moe-layers=1"
    )
    assert (code, case["verdict"], case["ratio"]) == (1, "wrong", None)
    assert case["note"].startswith("the base side is wrong")
    assert "the new side" not in case["note"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["HEAD", "nowhere"], "neither a Python interpreter nor a git ref"),
        (["HEAD", "HEAD", "--build", "exit 3"], "the build of HEAD failed with status 3"),
        ([sys.executable, sys.executable, "--build", "make"], "--build is for git refs"),
        ([sys.executable, sys.executable, "--", "-n", "2"], "-n cannot be used with ab"),
        ([sys.executable, sys.executable, "--", "-o", "moe_in_process=true"], "moe_in_process cannot be used with ab"),
        ([sys.executable, sys.executable, "--", "-o", "moe_python=python"], "moe_python cannot be used with ab"),
        (["HEAD", "HEAD", "--threshold", "3"], "such as 3%"),
    ],
)
def test_bad_usage(tool, commit, arguments, message):
    commit("Start")
    done = tool("pytest_moeperf", "ab", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert len(subprocess.check_output(["git", "worktree", "list"]).split(os.linesep.encode())) == 2
