import importlib.util
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from pytest_moeperf.cli import main
from pytest_moeperf.hardware import cpu_flags

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

# The tests run side by side, and a spinning thread that lacks a core makes torch several times slower.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

TESTS = Path(__file__).parents[1]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "pytester" in getattr(item, "fixturenames", ()):
            item.add_marker("whole_run")


@pytest.fixture
def run(pytester, monkeypatch):
    """Run pytest in a process of its own, in an empty folder, with our test kernels importable."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "unit"), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(name, raising=False)
    pytester.makeini("[pytest]")
    return lambda *arguments: pytester.runpytest_subprocess(
        "-c", "tox.ini", "-p", "no:cacheprovider", *arguments, timeout=900
    )


@pytest.fixture
def saved_rows(pytester):
    return lambda name="run.json": json.loads((pytester.path / name).read_text())["benchmarks"]


@pytest.fixture
def correctness():
    return TESTS / "correctness"


@pytest.fixture
def perf():
    return TESTS / "perf"


@pytest.fixture
def real_kt():
    if importlib.util.find_spec("kt_kernel") is None or "avx512bw" not in cpu_flags():
        pytest.skip("needs kt-kernel and a CPU with AVX-512")


@pytest.fixture
def moeperf(tmp_path, monkeypatch, capsys):
    """The command, in an empty folder: its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.fixture
def commit():
    """Commit everything in the working folder."""

    def commit_all(message):
        identity = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
        for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-q", "--allow-empty", "-m", message]):
            subprocess.run(["git", *command], check=True, capture_output=True)
        return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()

    return commit_all
