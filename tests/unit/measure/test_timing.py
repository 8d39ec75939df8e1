"""The sampler on real kernels, and what its results mean."""

import os
import random
import threading
from contextlib import closing
from dataclasses import fields, replace
from functools import wraps

import pytest
from made_runs import ROW

from pytest_moeperf import Case, Model
from pytest_moeperf.core.machine import allowed_cpus
from pytest_moeperf.core.row import Workload
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.measurement import admitted, measure
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.settings import Settings
from pytest_moeperf.measure.timing import Limits
from pytest_moeperf.stats.rules import Once, Steps
from pytest_moeperf.worker.host import Host
from pytest_moeperf.worker.placement import placed

pytestmark = pytest.mark.usefixtures("in_process")


def measured(names, rule, limits):
    specs = [select([name])[0] for name in names]
    cases = [Case(model=Model(2, 1, 128, 128), format=spec.adapter.formats[0], layers=1, draws=1) for spec in specs]
    with closing(WorkerPool()) as pool:
        return measure(admitted([*map(Job, cases, specs)], Settings(specs), pool), rule, limits, Settings(specs), pool)


def test_jobs_keep_their_own_formats_and_gather_samples_over_their_repetitions():
    # With so large a threshold, no step is open after the least repetitions.
    rule = Steps(threshold=1e9, seconds=0)
    first, second, wrong = measured(["torch.int4", "torch.int8", "faulty_kernels:uses_gelu"], rule, Limits(0)).paired(
        0.01
    )
    assert [(result.timing.row.format, len(result.timing.samples)) for result in (first, second)] == [
        ("int4", 3),
        ("int8", 3),
    ]
    assert first.timing.row.paired.keys() == second.timing.row.paired.keys()
    assert (wrong.outcome, wrong.timing) == ("wrong", None)


@pytest.mark.parametrize("late_step", ["load", "run", "sample"])
def test_a_repetition_is_given_up_at_the_deadline_and_the_earlier_ones_stay(monkeypatch, late_step):
    real, hosts = getattr(Host, late_step), set()

    @wraps(real)
    def step(host, *arguments):
        hosts.add(host)
        return real(host, *arguments)

    monkeypatch.setattr(Host, late_step, step)
    # The deadline passes when a worker of the second repetition takes that step.
    monkeypatch.setattr("pytest_moeperf.core.clock.running_time", lambda: len(hosts))
    limits = Limits(0, most_jobs=2, deadline=2)
    measurement = measured(["torch.int4", "torch.int8", "torch.expert"], Once(), limits)
    assert [result.outcome for result in measurement.results] == ["right", "right", "unmeasured"]
    assert sorted(measurement.evidence.fastest_first()) == [0, 1]


@pytest.mark.parametrize(("patience", "starved"), [(1000, 0), (0, 0.5)])
def test_crowded_rounds_are_made_again_while_patience_lasts(monkeypatch, patience, starved):
    real, turns = Host.sample, iter(range(10**6))

    def sample(*arguments):
        crowded = next(turns) < 40
        return replace(real(*arguments), samples=[9.0 if crowded else 1.0], seconds=1, starved=0.5 * crowded)

    monkeypatch.setattr(Host, "sample", sample)
    (result,) = measured(["torch.int4"], Once(), Limits(max_time=10, min_rounds=5, patience=patience)).results
    assert result.timing.row.starved == starved
    assert result.timing.samples == [9.0 if starved else 1.0] * 10


@pytest.mark.parametrize(("ends_early", "noise", "rounds"), [(True, 0, 25), (True, 0.5, 100), (False, 0, 100)])
def test_rounds_end_early_only_where_they_are_steady(monkeypatch, ends_early, noise, rounds):
    real, rng = Host.sample, random.Random(0)

    def sample(*arguments):
        return replace(real(*arguments), samples=[rng.lognormvariate(0, noise)], seconds=1, starved=0)

    monkeypatch.setattr(Host, "sample", sample)
    results = measured(["torch.int4", "torch.int8"], Once(), Limits(max_time=100, ends_early=ends_early)).results
    assert [len(result.timing.samples) for result in results] == [rounds] * 2


@pytest.mark.parametrize("change", [{"stands_for": [64, 8]}, {"launcher": "numactl"}, {"numa_nodes": [0, 1]}])
def test_rows_of_other_conditions_have_another_fingerprint(change):
    workload = Workload(**{field.name: getattr(ROW, field.name) for field in fields(Workload)})
    assert replace(workload, **change).fingerprint() != workload.fingerprint()


@pytest.mark.skipif(len(allowed_cpus()) < 2, reason="needs two cores")
def test_other_threads_keep_off_a_pinned_workers_core_and_get_their_masks_back():
    cores, pinned, done = set(allowed_cpus()), threading.Event(), threading.Event()
    worker = threading.Thread(target=lambda: (os.sched_setaffinity(0, {min(cores)}), pinned.set(), done.wait()))
    worker.start()
    pinned.wait()
    with placed(threads=1):
        during = os.sched_getaffinity(0)
    done.set()
    assert during == cores - {min(cores)}
    assert os.sched_getaffinity(0) == cores
