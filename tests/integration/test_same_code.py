"""`ab` goes by the code that its workers really load. These are real workers, with made-up times."""

import re
import shutil

import pytest
from fake_timing import fake_worker_sampler
from numpy._core import _multiarray_umath
from projects import BENCH, json_of

ADAPTER = """
from pytest_moeperf.adapters.torch.layer import Int4

class Mine(Int4):
    name, requires = "mine.kernel", {requires!r}

    def bind(self, batch):
        right = super().bind(batch)
        return lambda: (__import__("acme"), right())[1]
"""
INSTALL = '--build=cp csrc/acme.py "$(python -c "import site; print(site.getsitepackages()[0])")"'


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr("pytest_moeperf.measure.measurement.WorkerSampler", fake_worker_sampler(lambda _: 1e-3))
    monkeypatch.setattr("venv.EnvBuilder._setup_pip", lambda *_: None)


@pytest.mark.parametrize(
    ("requires", "library", "changed", "options", "code"),
    [
        pytest.param("acme", "outside", ["csrc/acme.py"], [], 2, id="installed library"),
        pytest.param("", "outside", ["csrc/acme.py"], [], 2, id="that the adapter does not name"),
        pytest.param("", "outside", ["csrc/acme.py"], ["--build=true"], 2, id="that the build does not replace"),
        pytest.param("acme", "outside", ["csrc/acme.py", "mine.py"], [], 2, id="while the adapter changes too"),
        pytest.param("acme", "outside", ["csrc/acme.py"], ["--allow-unchecked"], 0, id="allowed"),
        pytest.param("acme", "outside", ["notes.txt"], [INSTALL], 0, id="built library"),
        pytest.param("", "committed", ["notes.txt"], [], 0, id="committed library"),
    ],
)
def test_commits_that_differ_must_be_what_runs(
    run, pytester, commit, moeperf, tmp_path, requires, library, changed, options, code
):
    pytester.makepyfile(test_it=BENCH, mine=ADAPTER.format(requires=requires), **{"csrc/acme": "# The kernel."})
    ((tmp_path if library == "outside" else pytester.path) / "acme.py").write_text("import jinja2")
    pytester.syspathinsert(tmp_path)
    commit("Start")
    for name in changed:
        with (pytester.path / name).open("a") as file:
            file.write("\n# A change.")
    commit("Change")
    line = ["ab", "HEAD~1", "HEAD", "--json=found.json", "--no-accuracy", *options, "--", "--moe-kernel=mine:Mine"]
    assert moeperf(*line)[0] == code
    said = " ".join(json_of(pytester, "found.json")["notes"])
    assert ("acme.py, which was built from neither" if changed[0] == "csrc/acme.py" else "loads the same code") in said


@pytest.mark.parametrize(
    ("holders", "code", "said"),
    [
        (["old", "new"], 1, "the candidate is wrong"),
        (["old", "."], 2, "and not a build in"),
        (["."], 2, "and not a build in"),
        (["old"], 2, "and not a build in"),
    ],
)
def test_a_folder_is_a_build_if_the_library_comes_from_it(run, pytester, moeperf, holders, code, said):
    for name in ("old", "new"):
        pytester.mkdir(name)
    for name in holders:
        (pytester.path / name / "acme.py").write_text(f"GAIN = {2 if name == 'new' else 1}")
    scaled = ADAPTER.format(requires="acme").replace(
        "right())[1]", "right(), batch.out.mul_(__import__('acme').GAIN))[1]"
    )
    pytester.makepyfile(test_it=BENCH, mine=scaled)
    status, out, _ = moeperf("ab", "old", "new", "--no-accuracy", "--", "--moe-kernel=mine:Mine")
    assert (status, said in out) == (code, True)
    assert re.search(r"baseline: old \(code \w{8}\)", out)


def test_a_compiled_library_from_elsewhere_is_noticed_although_its_wrapper_changes(
    run, pytester, commit, moeperf, tmp_path
):
    library = shutil.copy(_multiarray_umath.__file__, tmp_path / "libacme.so")
    pytester.makepyfile(test_it=BENCH, mine=ADAPTER.format(requires="acme"))
    for version in (1, 2):
        pytester.makepyfile(acme=f"import ctypes; ctypes.CDLL({str(library)!r}); __version__ = {version}")
        pytester.makefile(".c", acme=f"int version = {version};")
        commit("Change")
    code, out, _ = moeperf("ab", "HEAD~1", "HEAD", "--no-accuracy", "--", "--moe-kernel=mine:Mine")
    assert code == 2
    assert f"acme.c differs, but both builds load {library}" in out
