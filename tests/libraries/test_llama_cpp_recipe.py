"""The manual's recipe for a change to llama.cpp. Its lines are read from the manual, and run on the real source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from build_ggml import ccache_variables, llama_cpp_source

MANUAL = (Path(__file__).parents[2] / "docs/comparing.md").read_text()
RECIPE = MANUAL.partition("## A change to llama.cpp")[2].partition("\n## ")[0]
BEFORE, AFTER, WITH_REFS = re.findall(r"```sh\n(.*?)```", RECIPE, re.DOTALL)
LOOP = "for (int ir1 = 0; ir1 < nr1; ir1++) {"


@pytest.fixture
def shell(tmp_path):
    """Runs lines in a clone of llama.cpp, with this environment active and nothing else set."""
    clone = tmp_path / "llama.cpp"
    shutil.copytree(llama_cpp_source(tmp_path), clone, ignore=shutil.ignore_patterns(".git"))
    variables = {name: value for name, value in os.environ.items() if name != "MOEPERF_GGML"}
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path)}
    variables |= ccache_variables(tmp_path)

    def run(lines):
        return subprocess.run(["sh", "-ec", lines], cwd=clone, env=variables, capture_output=True, text=True)

    assert run("git init -q; git add -A; git -c user.name=a -c user.email=a@b commit -qm Start").returncode == 0
    return run


def test_a_change_gets_its_table_at_the_first_attempt(shell, tmp_path):
    done = shell(BEFORE)
    assert done.returncode == 0, done.stderr[-3000:]
    source = tmp_path / "llama.cpp/ggml/src/ggml-cpu/repack.cpp"
    code = source.read_text()
    assert code.count(LOOP) == 1
    source.write_text(code.replace(LOOP, f"for (int again = 0; again < 2; again++) {LOOP}"))
    commit = shell("git rev-parse --short=7 HEAD").stdout.strip()

    for lines in (AFTER, WITH_REFS):
        done = shell(lines)
        said = done.stdout[-3000:] + done.stderr[-3000:]
        builds = rf"- baseline: .*commit {commit}.*\n- candidate: .*commit {commit}\w?-dirty, code \w+"
        assert re.search(builds, said), said
        assert re.search(r"- CPU: .+, \d+ threads?\n", said)
        row = re.search(
            r"\| qwen3-30b-a3b +\| ggml.repack +\| q4\\_k +\| layer, 1 token +\|.*\dx \|.* (\w+) *\|\n", said
        )
        assert row, said
        # How the times fall out is the machine's business, but the status must follow the verdict.
        assert (done.returncode == 1) == (row[1] == "slower")
        assert "the same code" not in said
    assert len(done.stderr.splitlines()) < 100

    source.write_text(code.replace(LOOP, LOOP.replace("ir1 < nr1", "ir1 < std::min<int64_t>(nr1, 4)")))
    for lines in (AFTER, WITH_REFS):
        done = shell(lines)
        assert (done.returncode, "the candidate is wrong" in done.stdout) == (1, True), done.stdout + done.stderr
    (log,) = re.findall(r"the log is (.*)", done.stderr)
    assert "repack.cpp.o" in Path(log).read_text()
    assert "ops.cpp.o" not in Path(log).read_text()
