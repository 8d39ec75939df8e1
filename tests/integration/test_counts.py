"""Counts on the emulated GPU, from pytest's table to the commands that compare them. tests/ptx checks their values."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from projects import json_of, saved

from pytest_moeperf.core.hardware import why_unusable
from pytest_moeperf.core.machine import cache_folder

pytestmark = pytest.mark.skipif(not why_unusable("cuda"), reason="this machine has a GPU, which would be used")
CACHE = cache_folder().parent
BENCH = """
import pytest

@pytest.mark.moe_cases(model="experts=4,top_k=2,hidden=64,intermediate=64", tokens=8)
def test_it(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""
# The kernel copies the output's 1,024 bytes word by word, with the statements of a file that is no module.
KERNEL = """
from pathlib import Path
import torch
from card_kernels import COPY, Right
from pytest_moeperf import Needs

assert torch.cuda.get_device_capability() == (9, 0)

class Mine(Right):
    name, hardware = "mine.kernel", Needs("cuda")
    ptx = COPY.replace("ret;", Path(__file__).with_name("more.ptx").read_text() + "ret;", 1)
"""
READ_AGAIN, SPOIL = "ld.global.b32 %r1, [%rd0];", "st.global.b32 [%rd1], 0;"
CHOICE = ("--moe-kernel=mine:Mine", "--moe-emulate=h100")


@pytest.fixture
def project(run, pytester, monkeypatch, commit):
    """It has one commit. Calling it commits other statements."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    monkeypatch.setenv("PYTHONPATH", str(pytester.path), prepend=os.pathsep)
    pytester.makepyfile(test_bench=BENCH, mine=KERNEL)
    Path(".gitignore").write_text(".benchmarks\n*.json\n*.html\n*.png\n__pycache__\nrunpytest*\nstdout\nstderr\n")

    def commit_statements(statements, message):
        Path("more.ptx").write_text(statements)
        return commit(message)

    commit_statements("", "Add the kernel")
    return commit_statements


def command(*arguments):
    """A process keeps its emulated GPU for good, so the command gets one of its own."""
    return subprocess.run([sys.executable, "-m", "pytest_moeperf", *arguments], capture_output=True, text=True)


def test_counts_are_saved_apart_from_times_and_compared_across_machines(project, run, pytester, moeperf):
    result = run(*CHOICE, "--benchmark-autosave")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*moeperf: counts*", "blocks * 256", "bytes read * 1,024", "active lanes * 3.1%"])
    project(READ_AGAIN, "Read twice")
    run(*CHOICE, "--benchmark-autosave", "--moe-threads=2", "--moe-memory=3GiB").assert_outcomes(passed=1)
    first, second = saved(pytester)
    document = json.loads(second.path.read_text())
    assert document["benchmarks"] == []
    document["machine_info"]["moeperf"]["cpu"] = "another"
    second.path.write_text(json.dumps(document))

    status, output, _ = moeperf("compare", "1", "2", "--format=csv")
    (line,) = csv.DictReader(output.splitlines())
    assert status == 0
    assert [json.loads(line[side])["bytes_read"] for side in ("base_counts", "new_counts")] == [1024, 2048]
    assert line["ratio"] == line["base_seconds"] == line["new_seconds"] == ""
    assert "2,048" in moeperf("show", "2")[1]
    assert moeperf("report", "-o", "counts.png")[0] == 0
    assert not first.results


@pytest.mark.parametrize("option", ["--benchmark-histogram", "--benchmark-compare", "-n1 --benchmark-autosave"])
def test_what_needs_times_or_cannot_be_saved_still_fails(project, run, option):
    result = run(*CHOICE, *option.split())
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["not timed: *"])


def test_ab_shows_the_counts_that_changed_and_passes(project, pytester):
    project(READ_AGAIN, "Read twice")
    done = command("ab", "HEAD~1", "HEAD", "--no-accuracy", "--format=markdown", "--json=ab.json", "--", *CHOICE)
    assert done.returncode == 0, done.stdout + done.stderr
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()]
    assert ["bytes read", "1,024", "2,048", "x2.00"] in table
    assert "bytes written" not in done.stdout
    assert "tokens/s" not in done.stdout.lower()
    (case,) = json_of(pytester, "ab.json")["cases"]
    assert (case["base_counts"]["tensor_flops"], case["new_counts"]["global_loads"]) == (0, 512)
    assert (case["verdict"], case["ratio"], case["base_seconds"], case["new_seconds"]) == ("right", None, None, None)


def test_ab_never_passes_two_commits_that_load_one_copy_of_the_kernel(project, pytester, tmp_path, monkeypatch):
    for name in ("mine.py", "more.ptx"):
        Path(name).rename(tmp_path / name)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    project("", "Use the installed kernel")
    project(READ_AGAIN, "Edit what is not loaded")
    done = command("ab", "HEAD~1", "HEAD", "--no-accuracy", "--", *CHOICE)
    assert done.returncode == 2
    assert "would run the same code" in done.stdout


def test_ab_never_passes_a_source_that_both_commits_take_from_the_working_tree(project):
    """The line numbers of the kernel say where its source is."""
    Path("mine.py").write_text(f"{KERNEL}    ptx = ptx.replace('/src/copy.cu', {str(Path('copy.cu').absolute())!r})")
    for text in ("// One way.", "// Another way."):
        Path("copy.cu").write_text(text)
        project("", text)
    done = command("ab", "HEAD~1", "HEAD", "--no-accuracy", "--", *CHOICE)
    assert done.returncode == 2
    assert "copy.cu differs, but both builds load" in done.stdout


def test_history_and_bisect_name_the_commit_and_a_wrong_one_has_no_counts(project, pytester):
    reads_twice = project(READ_AGAIN, "Read <b>twice</b>")
    project(READ_AGAIN, "Change nothing")
    broken = project(SPOIL, "Spoil the output")
    done = command("history", "HEAD~3..HEAD", "--no-accuracy", "--json=history.json", "--", *CHOICE)
    assert done.returncode == 1, done.stdout + done.stderr
    pytest.LineMatcher(done.stdout.splitlines()).fnmatch_lines(
        [
            f"*..{reads_twice[:8]} Read <b>twice</b>:",
            "*bytes read * 1,024 * 2,048 * x2.00",
            "*nothing: no count changed",
        ]
    )
    (wrong,) = (step for step in json_of(pytester, "history.json")["steps"] if step["verdict"] == "wrong")
    assert (wrong["commit"], wrong["new_counts"]) == (broken, None)
    assert [len(run.status.counted) for run in saved(pytester)] == [1, 1, 1, 0]
    page = Path("history.html").read_text()
    assert all(text in page for text in ("<td>2,048</td>", "Read &lt;b&gt;twice", "Counts of one call"))

    done = command("ab", "HEAD~1", "HEAD", "--format=markdown", "--", *CHOICE)
    assert done.returncode == 1
    assert all(text in done.stdout for text in ("newly broken", "(emulated)", f"commit {broken[:8]}"))
    assert not any(text in done.stdout for text in ("tokens/s", "CPU", "threshold"))

    done = command("bisect", "HEAD~2", "HEAD", "--no-accuracy", "--", *CHOICE)
    assert (done.returncode, f"The culprit is {broken}" in done.stdout) == (1, True)


@pytest.mark.parametrize("kernels", ["card_kernels:Right", "card_kernels:FallsBack", "*.triton", "sglang.marlin_*"])
def test_without_the_option_ab_says_that_there_is_no_gpu(project, moeperf, kernels, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "unit/helpers")
    status, output, errors = moeperf("ab", "HEAD", ".", "--", f"--moe-kernel={kernels}")
    assert (status, output) == (2, "")
    assert "need a GPU" in errors
    assert "--moe-emulate" in errors
