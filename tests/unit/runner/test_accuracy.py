"""The commands' accuracy sweep must be the very sweep that pytest runs."""

from contextlib import closing

from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.settings import Settings
from pytest_moeperf.runner.accuracy import quick_sweep, summed_up
from pytest_moeperf.runner.process import PytestRunner


def sweep(name):
    (spec,) = select([name])
    with closing(PytestRunner()) as runner, closing(WorkerPool()) as pool:
        return quick_sweep(spec, Settings([spec]), runner, pool)


def test_it_runs_the_tests_that_pytest_collects(run_here, correctness):
    options = ["--moe-kernel=faulty_kernels:SoundBf16", "--moe-sweep=quick", "-k", "not generated", "--co", "-q"]
    collected = run_here(correctness, "--import-mode=importlib", *options).outlines
    tests = sweep("faulty_kernels:SoundBf16")
    assert sorted(test.name for test in tests) == sorted(line.partition("::")[2] for line in collected if "::" in line)
    assert {test.checked.outcome for test in tests} == {"right"}


def test_it_names_the_first_test_that_fails(in_process):
    swept = summed_up(sweep("tunable_kernels:Tunable@pause=0@skips=signs"))
    assert (swept.test.partition("[")[0], swept.outcome) == ("test_routing_weights", "wrong")


def test_a_missing_library_leaves_it_unchecked(in_process, monkeypatch):
    monkeypatch.setattr("faulty_kernels.SoundBf16.why_missing", lambda _: "it is not installed")
    swept = summed_up(sweep("faulty_kernels:SoundBf16"))
    assert (swept.outcome, swept.reason) == ("unchecked", "it is not installed")
