"""The fixtures and set-up of the unit and integration tests. The suite's own folders must run without them."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_timing import fake_worker_sampler
from hypothesis import settings

from pytest_moeperf.cli import COMMANDS, main
from pytest_moeperf.core.hardware import cpu_flags, cpu_info
from pytest_moeperf.measure import measurement, pool
from pytest_moeperf.runner import accuracy
from pytest_moeperf.worker.process import InProcess

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

# The tests run side by side, and a spinning thread that lacks a core makes torch several times slower.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# pytester forgets the modules that a run imports, and few of these can be imported twice.
IMPORTED_ONCE = ["scipy.stats", "pygal", "matplotlib.backends.backend_svg", "pytest_moeperf.plugin.summary"]
for module in (*IMPORTED_ONCE, "pytest_moeperf.plugin.session", *(f"pytest_moeperf.cli.{name}" for name in COMMANDS)):
    importlib.import_module(module)
# pygal adds an import hook of a kind that --import-mode=importlib trips over.
sys.meta_path[:] = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]

TESTS = Path(__file__).parents[2]


@pytest.fixture
def run(pytester, monkeypatch):
    """Run pytest in a process of its own, in an empty folder, with our test kernels importable."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "unit/helpers"), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(name, raising=False)
    pytester.makeini("[pytest]")
    return lambda *arguments: pytester.runpytest_subprocess(
        "-c", "tox.ini", "-p", "no:cacheprovider", *arguments, timeout=900
    )


@pytest.fixture
def in_process(monkeypatch):
    """Kernels run in this very process, and the machine's peaks are not measured. Both take seconds otherwise."""
    monkeypatch.setattr(pool, "Subprocess", lambda process, *_: InProcess(process))
    monkeypatch.setattr(pool.WorkerPool, "peak", lambda *_: 1e12)


@pytest.fixture
def times(in_process, monkeypatch):
    """Kernels are checked for real, and then take the seconds that `times.of(job)` gives."""
    times = SimpleNamespace(of=lambda job: 1e-3)
    monkeypatch.setattr(measurement, "WorkerSampler", fake_worker_sampler(lambda job: times.of(job)))
    return times


@pytest.fixture
def run_here(run, pytester, monkeypatch, in_process):
    """Like `run`, but in this process and without workers, which takes a fraction of a second."""
    # Asking takes a second, and pytest-benchmark does so in every run.
    monkeypatch.setattr("pytest_benchmark.plugin.get_cpu_info", cpu_info)
    cpu_info()
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return lambda *arguments: pytester.runpytest_inprocess("-c", "tox.ini", "-p", "no:cacheprovider", *arguments)


@pytest.fixture
def short_sweep(monkeypatch):
    """The commands' accuracy sweep has only one of its tests."""
    monkeypatch.setattr(accuracy, "ISOLATED", (*accuracy.ISOLATED, "-k", "test_token_counts"))


@pytest.fixture
def own_sweep(monkeypatch, tmp_path_factory):
    """Takes the source of the tests that the commands' accuracy sweep is to have."""

    def install(source):
        folder = tmp_path_factory.mktemp("sweep")
        (folder / "test_token_counts.py").write_text(source)
        monkeypatch.setattr(accuracy, "suite_folder", lambda _: folder)

    return install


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
def moeperf(tmp_path, monkeypatch, capsys, request):
    """The command, in pytester's folder or else an empty one: its exit code, output and errors."""
    if "pytester" not in request.fixturenames:
        monkeypatch.chdir(tmp_path)

    def command(*arguments):
        capsys.readouterr()
        try:
            return main(arguments), *capsys.readouterr()
        except SystemExit as refused:
            return refused.code, *capsys.readouterr()

    return command


@pytest.fixture
def commit():
    """Commit everything in the working folder."""

    def commit_all(message):
        identity = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
        for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-q", "--allow-empty", "-m", message]):
            subprocess.run(["git", *command], check=True, capture_output=True)
        return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()

    return commit_all
