"""The quick sweep as a plain function must be the very sweep that pytest runs."""

from contextlib import closing

from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.settings import Settings
from pytest_moeperf.plugin.sweep import quick_sweep, summed_up


def sweep(name, gathered):
    (spec,) = select([name])
    with closing(WorkerPool()) as pool:
        return gathered(quick_sweep(spec, Settings([spec]), pool))


def test_it_runs_the_tests_that_pytest_collects(run_here, correctness):
    options = ["--moe-kernel=faulty_kernels:SoundBf16", "--moe-sweep=quick", "-k", "not generated", "--co", "-q"]
    collected = run_here(correctness, "--import-mode=importlib", *options).outlines
    results = sweep("faulty_kernels:SoundBf16", dict)
    assert sorted(results) == sorted(line.partition("::")[2] for line in collected if "::" in line)
    assert {result.outcome for result in results.values()} == {"right"}


def test_it_names_the_first_test_that_fails(in_process):
    found = sweep("tunable_kernels:Tunable@pause=0@skips=signs", summed_up)
    assert (found.test.partition("[")[0], found.outcome) == ("test_routing_weights", "wrong")
