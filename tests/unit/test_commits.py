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
def tool(run, pytester, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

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
    code, (case,) = ab(tool, pytester, "HEAD~2", "HEAD", "--no-accuracy", "--", CHOICE)
    assert (code, case["verdict"], case["case"]) == (1, "slower", "layer-mine.kernel-int4-e2k1h64i64-t1")
    assert 1.03 < case["low"] < case["ratio"] < case["high"]
    assert (pytester.path / "mine.py").read_text() == before
    assert len(subprocess.check_output(["git", "worktree", "list"]).splitlines()) == 1
    (again,) = json.loads(tool("pytest_moeperf", "compare", "4", "5", "--format=json").stdout)["cases"]
    assert again == case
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


def test_the_working_tree_is_a_side_and_gets_the_accuracy_sweep(tool, pytester, commit):
    pytester.makepyfile(mine=KERNEL.format(delay=0, gain=1))
    pytester.makepyfile(
        test_bench=BENCH.replace("moe_benchmark):", "moe_benchmark, benchmark):\n    benchmark.extra_info['mine'] = 1")
    )
    commit("Start")
    # The timed case has one token, so only the sweep can see this.
    pytester.makepyfile(mine=KERNEL.format(delay=0, gain="__import__('untracked').gain(output)"))
    pytester.makepyfile(untracked="def gain(output): return 2 if len(output) == 65 else 1")
    code, (timed, swept) = ab(tool, pytester, "HEAD", ".", "--time=1", "--", CHOICE)
    assert code == 1
    assert timed["ratio"] is not None
    assert swept["verdict"] == "wrong"
    assert swept["case"] == "test_token_counts[layer-mine.kernel-int4-e9k3h384i256-t65]"
    base, new = (json.loads(path.read_text()) for path in sorted(pytester.path.glob(".benchmarks/*/*.json")))
    assert [run["commit_info"]["dirty"] for run in (base, new)] == [False, True]
    assert [run["benchmarks"][0]["extra_info"]["mine"] for run in (base, new)] == [1, 1]


def test_a_slow_side_gets_a_shorter_rotation(tool, pytester, commit):
    pytester.makepyfile(test_bench=BENCH.replace("layers=1, draws=1", "layers=20, draws=20"))
    for delay in (0.25, 0):
        pytester.makepyfile(mine=KERNEL.format(delay=delay, gain=1))
        commit("Change")
    _, (case,) = ab(tool, pytester, "HEAD~1", "HEAD", "--time=3", "--no-accuracy", "--", CHOICE)
    assert case["ratio"] < 0.5
    facts = json.loads(next(pytester.path.glob(".benchmarks/*/*.json")).read_text())["benchmarks"][0]["extra_info"]
    assert facts["layers"] * facts["draws"] <= 2


@pytest.fixture
def series(pytester, commit):
    """Commits with these delays. None does not build, and a text is a wrong gain."""

    def make(*delays):
        commits = []
        for number, delay in enumerate(delays):
            wrong = isinstance(delay, str)
            pytester.makepyfile(mine=KERNEL.format(delay=0 if wrong else delay, gain=delay if wrong else 1))
            pytester.makepyfile(
                builds=f"open({str(pytester.path / 'builds.log')!r}, 'a').write('.'); exit({delay is None})"
            )
            commits.append(commit(f"Commit {number}"))
        return commits

    return make


def search(tool, pytester, command, *arguments):
    done = tool(
        "pytest_moeperf", command, "--json=found.json", "--threshold=50%", "--time=40", *arguments, "--", CHOICE
    )
    assert "Traceback" not in done.stderr
    return done, json.loads((pytester.path / "found.json").read_text())


def test_history_marks_the_step_and_bisect_reuses_its_builds(tool, pytester, series):
    commits, build = series(0.002, None, 0.002, 0.03, 0.03), "--build=python builds.py"
    # Without room for all at once, the builds are timed in overlapping stretches.
    pytester.makeini("[pytest]\nmoe_memory = 800MiB")
    done, found = search(tool, pytester, "history", f"{commits[0]}..HEAD", build, "-o", "trend.svg")
    assert done.returncode == 1
    assert [(step["previous"], step["commit"]) for step in found["steps"] if step["verdict"] == "slower"] == [
        tuple(commits[2:4])
    ]
    assert [step["paired"] for step in found["steps"]] == [True] * 3
    assert f"the build of {commits[1][:8]} failed" in done.stdout
    assert len(found["runs"]) == 4
    assert f" {found['steps'][1]['ratio'] - 1:+.1%}" in (pytester.path / "trend.svg").read_text()

    done, found = search(tool, pytester, "bisect", commits[0], "HEAD", build, "--no-accuracy")
    assert done.returncode == 1
    assert found["culprit"] == commits[3]
    assert (pytester.path / "builds.log").read_text() == "." * (5 + (commits[1] in found["tested"]))
    assert len(subprocess.check_output(["git", "worktree", "list"]).splitlines()) == 1


def test_bisect_names_the_suspects_when_a_commit_in_the_way_does_not_build(tool, pytester, series):
    commits = series(0, None, "2", "2")
    done, found = search(tool, pytester, "bisect", commits[0], "HEAD", "--build=python builds.py")
    assert done.returncode == 1
    assert found["verdict"] == "wrong"
    assert found["culprit"] is None
    assert found["suspects"] == commits[1:3]


def test_a_commit_that_does_not_import_is_found_and_hides_no_other(tool, pytester, series, commit):
    series(0, 0)
    working = (pytester.path / "mine.py").read_text()
    pytester.makepyfile(mine="import nowhere")
    culprit, _ = commit("Break"), commit("Edit the README")
    pytester.makepyfile(mine=working)
    assert search(tool, pytester, "bisect", "HEAD~3", "HEAD")[1]["culprit"] == culprit
    timed, broken = search(tool, pytester, "history", "HEAD~3..HEAD~1", "--time=1")[1]["steps"]
    assert timed["paired"]
    assert (broken["commit"], broken["verdict"]) == (culprit, "wrong")


def test_bisect_says_when_a_change_is_spread(tool, pytester, series):
    commits = series(0.004, 0.008, 0.016, 0.032)
    _, found = search(tool, pytester, "bisect", commits[0], "HEAD", "--no-accuracy")
    assert found["spread"]
    assert found["culprit"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["history", "HEAD"], "a history takes 2 to 64 builds"),
        (["history", "HEAD..HEAD~1"], "put the older commit first"),
        (["history", "HEAD", "../nowhere/python"], "neither a Python interpreter nor a git ref"),
        (["history", "HEAD~1..HEAD", "--moe-tokens=1"], "arguments for pytest go after --"),
        (["history", "HEAD..nowhere"], "is not a range of two git refs"),
        (["history", "HEAD~1..HEAD", "-o", "a.pdf"], "choose from .html"),
        (["bisect", "HEAD", "HEAD~1"], "must be an ancestor"),
        (["bisect", "HEAD", "nowhere"], "'nowhere' is not a git ref"),
    ],
)
def test_bad_usage_of_history_and_bisect(tool, series, arguments, message):
    series(0, 0)
    done = tool("pytest_moeperf", *arguments)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["HEAD", "nowhere"], "neither a Python interpreter nor a git ref"),
        (["HEAD", "HEAD", "--build", "exit 3"], "the build of HEAD failed with status 3"),
        ([sys.executable, sys.executable, "--build", "make"], "--build is for git refs"),
        ([sys.executable, sys.executable, "--", "-n", "2"], "-n cannot be used with ab"),
        ([sys.executable, sys.executable, "--", "-o", "moe_in_process=true"], "moe_in_process cannot be used with ab"),
        ([sys.executable, sys.executable, "--", "-o", "moe_python=python"], "moe_python cannot be used with ab"),
        ([sys.executable, sys.executable, "--", "nowhere.py"], "not found: nowhere.py"),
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
