"""A case that applies and could not run, in the commands. Kernels are really checked, and their times are made up."""

import pytest
from projects import BENCH, json_of

from pytest_moeperf.core.outcome import Ground
from pytest_moeperf.measure import results
from pytest_moeperf.measure.admission import Refusal, why_not_run

COMMANDS = ("ab", "history", "bisect")
TINY = "experts=4,top_k=2,hidden=256,intermediate=128"
BUSY = Refusal(Ground.BUSY, "other programs have the memory")
REFUSALS = {"free": None, "busy": BUSY, "refuses": Refusal(Ground.UNSUPPORTED, "too hard")}
ONE_CASE = f"1 case could not run. The first reason: {BUSY.reason}"


@pytest.fixture
def refuse(times, monkeypatch):
    """Takes a function that gives a job's refusal, or None to let it run."""
    monkeypatch.setattr("pytest_moeperf.core.machine.cache_capacity", lambda: 1)

    def install(refusal_of):
        monkeypatch.setattr(results, "why_not_run", lambda job, *more: why_not_run(job, *more) or refusal_of(job))

    return install


@pytest.fixture
def project(run_here, pytester, commit, short_sweep, refuse, monkeypatch):
    """Makes a commit for each state, which decides what becomes of the cases with so many tokens."""
    monkeypatch.setattr("pytest_moeperf.measure.same_code.code_of", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(pytester.mkdir(".cache")))
    pytester.makepyfile(test_it=BENCH.replace("tokens=2", "tokens=[1, 11]"))
    (pytester.path / ".gitignore").write_text("*\n!*.py\n!state\n")

    def make(*states, tokens=11):
        def refusal_of(job):
            return REFUSALS[(job.spec.process.folder / "state").read_text()] if job.case.tokens == tokens else None

        refuse(refusal_of)
        commits = []
        for state in states:
            (pytester.path / "state").write_text(state)
            commits.append(commit(state))
        return commits

    return make


@pytest.fixture
def command(moeperf, pytester):
    def call(name, *options, first="HEAD~1"):
        builds = [f"{first}..HEAD", "-o=trend.svg"] if name == "history" else [first, "HEAD"]
        code, out, _ = moeperf(name, *builds, "--json=found.json", *options, "--", "--moe-kernel=torch.int8")
        return code, out, json_of(pytester, "found.json")

    return call


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("states", ["free busy", "busy free", "busy busy", "busy refuses"])
def test_a_timed_case_is_counted_and_neither_lost_nor_passed(project, command, name, states):
    project(*states.split())
    code, out, document = command(name, "--no-accuracy")
    assert (code, ONE_CASE in document["notes"], document["broken"]) == (2, True, False)
    assert ": lost" not in out
    assert command(name, "--no-accuracy", "--allow-unchecked")[0] == 0


def test_the_saved_builds_do_not_call_it_lost_either(project, command, moeperf):
    project("free", "busy")
    command("ab", "--no-accuracy")
    code, out, _ = moeperf("compare", "1", "2")
    assert (code, ": lost" in out) == (2, False)


@pytest.mark.parametrize("name", ["ab", "bisect"])
def test_a_case_of_the_accuracy_sweep_is_counted(project, command, name):
    project("free", "busy", tokens=65)
    code, _, document = command(name)
    assert code == 2
    assert ONE_CASE.replace("case", "case of the accuracy sweep of torch.int8") in document["notes"]
    assert command(name, "--allow-unchecked")[0] == 0


STUCK = """
from pytest_moeperf.core.errors import {error}

def test_fine(moe_kernel):
    moe_kernel.check()

def test_stuck(moe_kernel):
    raise {error}("no way on")
"""


@pytest.mark.parametrize("error", ["CouldNotRun", "NotEmulated"])
def test_a_test_of_the_sweep_that_cannot_go_on_is_counted(project, command, own_sweep, error):
    own_sweep(STUCK.format(error=error))
    project("free", "free")
    code, out, _ = command("ab")
    assert (code, "1 case of the accuracy sweep" in out, "no way on" in out) == (2, True, True)


def test_a_commit_that_could_not_run_hides_no_loss_and_gets_no_blame(project, command):
    commits = project("free", "busy", "refuses")
    code, _, document = command("history", "--allow-unchecked", first=commits[0])
    assert (code, [case["lost"] for case in document["unmatched"]]) == (1, [False, True])
    code, _, document = command("bisect", first=commits[0])
    assert (code, document["culprit"], document["suspects"]) == (1, None, commits[1:])


@pytest.mark.parametrize(
    ("tokens", "refusal", "verdict"),
    [
        pytest.param(1, BUSY, "unavailable", id="in decode"),
        pytest.param(4, BUSY, "right", id="in a choice's last check"),
        pytest.param(32, Refusal(Ground.TOO_LARGE, BUSY.reason), "unavailable", id="too large a prompt"),
    ],
)
def test_pick_counts_a_candidate_and_still_answers(refuse, moeperf, pytester, tokens, refusal, verdict):
    refuse(lambda job: refusal if (job.spec.name, job.case.tokens) == ("torch.int8", tokens) else None)
    line = ["pick", TINY, "--kernel=torch.int[48]", "--prompt=32", "--threads=1", "--json=found.json"]
    code, out, _ = moeperf(*line)
    assert (code, "1 case could not run" in out, "Fast" in out) == (2, True, True)
    verdicts = {row["kernel"]: row["verdict"] for row in json_of(pytester, "found.json")["candidates"]}
    assert verdicts == {"torch.int4": "right", "torch.int8": verdict}
    assert moeperf(*line, "--allow-unchecked")[0] == 0


def test_pick_only_lists_a_kernel_over_its_budget_that_nobody_named(refuse, moeperf, pytester):
    refuse(lambda job: Refusal(Ground.TOO_LARGE, "too large") if job.spec.name != "torch.int4" else None)
    code, out, _ = moeperf("pick", TINY, "--format=int4", "--prompt=32", "--threads=1")
    assert (code, "too large" in out) == (0, True)


def test_tune_counts_a_case_and_still_answers(refuse, moeperf, pytester):
    refuse(lambda job: BUSY if job.spec.process.threads.count == 2 else None)
    line = ["tune", "torch.int8", f"--model={TINY}", "--tokens=1", "--threads=1,2", "--json=found.json"]
    assert moeperf(*line)[0] == 2
    assert ONE_CASE in json_of(pytester, "found.json")["notes"]
    assert len(json_of(pytester, "found.json")["best"]) == 1
    assert moeperf(*line, "--allow-unchecked")[0] == 0
