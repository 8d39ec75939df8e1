"""One real run of each command that times kernels, with real builds, workers and clocks."""

import re
import subprocess
import sys

import pytest
from projects import BENCH, CHOICE, json_of, kernel, saved

# A smaller layer would take more copies to fill the cache, and each copy is checked.
SMALL = "experts=4,top_k=4,hidden=1024,intermediate=768"
TUNABLE = "tunable_kernels:Tunable"


@pytest.fixture
def command(run, pytester, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pytester.makepyfile(test_it=BENCH)
    (pytester.path / ".gitignore").write_text("*\n!*.py\n")

    def call(name, *arguments):
        line = [sys.executable, "-m", "pytest_moeperf", name, "--json=found.json", *arguments]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        assert "Traceback" not in done.stderr, done.stderr
        assert "Warning" not in done.stderr
        return done.returncode, json_of(pytester, "found.json")

    return call


def test_ab_of_a_commit_and_the_working_tree(command, pytester, commit, run_here):
    pytester.makeini("[pytest]\nfilterwarnings = error")
    bench = BENCH.replace("moe_benchmark):", "moe_benchmark, benchmark):\n    benchmark.extra_info['mine'] = 1")
    pytester.makepyfile(
        test_it=bench.replace("tokens=2", "tokens=[1, 3]"), mine=kernel(more="formats = 'int4', 'int8'")
    )
    commit("Start")
    coarse = "arithmetic = __import__('pytest_moeperf').Arithmetic(activations='fp8')"
    picky = "def unsupported(self, case): return 'too hard' if case.tokens == 3 else None"
    # The timed case has one token, so only the sweep can see the gain.
    work = kernel(0.1, "__import__('untracked').gain(output)", f"{coarse}\n    {picky}")
    pytester.makepyfile(mine=work, untracked="def gain(output): return 2 if len(output) == 65 else 1")
    code, document = command("ab", "HEAD", ".", "--time=6", "--", CHOICE)
    timed, swept = (case for case in document["cases"] if case["verdict"] != "refused")
    # The baseline claims int8 and cannot load it, and the candidate drops that claim.
    assert {case["case"].split("-")[2] for case in document["cases"] if case["verdict"] == "refused"} == {"int8"}
    assert (code, timed["coarser"], timed["paired"]) == (1, True, True)
    assert timed["ratio"] > 2
    assert (swept["verdict"], swept["case"]) == ("wrong", "test_token_counts[layer-mine.kernel-int4-e9k3h384i256-t65]")
    assert [(gap["reason"], gap["lost"]) for gap in document["unmatched"]] == [
        ("on the working tree: too hard", True),
        ("the candidate no longer takes the format", True),
    ]
    assert [(run.commit.dirty, run.results[0].row.details["mine"]) for run in saved(pytester)] == [
        (False, 1),
        (True, 1),
    ]
    assert (pytester.path / "mine.py").read_text() == work.strip()
    assert len(subprocess.check_output(["git", "worktree", "list"]).splitlines()) == 1

    stock = pytester.run(sys.executable, "-m", "pytest_benchmark", "compare", "--histogram=plot")
    assert stock.ret == 0
    assert all(f"({number}_" in next(pytester.path.glob("plot-layer-*.svg")).read_text() for number in ("0001", "0002"))
    gated = run_here(CHOICE, "--benchmark-compare", "--benchmark-max-time=0.01", "-kt1")
    gated.stdout.fnmatch_lines(["*0002_ab-new.json was saved by `moeperf ab` *, so it is not the baseline"])


def test_ab_refuses_to_time_one_file_against_itself(command, pytester, commit):
    commit("Start")
    pytester.makepyfile(mine=kernel())
    code, document = command("ab", "HEAD", "HEAD", "--", CHOICE)
    assert (code, document["cases"]) == (2, [])
    assert re.search(r"both builds load .*mine\.py.* so they would run the same code", document["notes"][0])


def test_ab_of_two_settings_runs_the_suites_benchmarks_and_saves_nothing(command, pytester):
    (pytester.path / "test_it.py").unlink()
    case = [f"--moe-model={SMALL}", "--moe-sweep=quick", "--moe-tokens=1", "--moe-layers=1"]
    code, document = command("ab", f"{TUNABLE}@pause=0", f"{TUNABLE}@pause=40", "--no-accuracy", "--", *case)
    assert (code, [case["verdict"] for case in document["cases"]], saved(pytester)) == (1, ["slower"], [])


def test_history_and_bisect_of_builds_of_which_one_does_not_import(command, pytester, commit):
    pytester.makepyfile(mine=kernel(delay="__import__('built').DELAY", more="requires = 'built'"))
    commits = []
    for source in ("DELAY = 0.002", "DELAY = 0.05", "import nowhere", "import nowhere  # still"):
        pytester.makepyfile(source=source)
        commits.append(commit("Change"))
    build = '--build=cp source.py "$(python -c "import site; print(site.getsitepackages()[0])")/built.py"'
    code, document = command(
        "history", "HEAD~3..HEAD~1", build, "--no-accuracy", "--threshold=50%", "--time=120", "--", CHOICE
    )
    assert (code, [(step["commit"], step["verdict"]) for step in document["steps"]]) == (
        1,
        [(commits[1], "slower"), (commits[2], "wrong")],
    )
    assert 'class="slower"' in (pytester.path / "history.html").read_text().partition('id="cases"')[0]
    code, document = command("bisect", "HEAD~3", "HEAD", build, "--", CHOICE)
    assert (code, document["verdict"], document["culprit"]) == (1, "wrong", commits[2])


def test_tune_takes_the_fastest_setting_that_is_right(command):
    settings = ["--param=skips=nothing,work,signs", "--tokens=2", "--threads=1"]
    code, document = command("tune", f"{TUNABLE}@pause=0", f"--model={SMALL}", *settings)
    assert (code, [best["setting"] for best in document["best"]]) == (0, [{"pause": 0, "skips": "nothing"}])
    assert {title.rpartition("=")[2] for title in document["wrong"]} == {"work", "signs"}


def test_pick_takes_the_fastest_kernel_that_is_right(command):
    kernels = f"--kernel={TUNABLE}@skips=work,{TUNABLE}@pause=20,torch.int8"
    code, document = command("pick", SMALL, kernels, "--time=600", "--prompt=16", "--threads=1")
    assert (code, [(row["kernel"], row["verdict"]) for row in document["candidates"]]) == (
        0,
        [("torch.int8", "right"), ("mine.tunable@pause=20", "right"), ("mine.tunable@skips=work", "wrong")],
    )


def test_pick_shows_a_known_fault_at_the_models_shape_as_wrong(command, real_kt):
    code, document = command("pick", "deepseek-v3", "--kernel=kt.AMXMXFP8_KGroup")
    assert (code, document["recommended"], document["candidates"][0]["verdict"]) == (1, None, "wrong")
