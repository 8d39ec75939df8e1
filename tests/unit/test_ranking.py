"""Kernels that take turns in a table, and the projected time of a stand-in."""

import os
import signal
import sys
import threading
from contextlib import closing
from dataclasses import fields, replace

import pytest
from made_runs import RELEASED

from pytest_moeperf import Case, Model
from pytest_moeperf.history.runs import read_run
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.machine import allowed_cpus
from pytest_moeperf.progress import ProgressLine
from pytest_moeperf.row import Workload
from pytest_moeperf.runner.admission import why_not_projected
from pytest_moeperf.runner.pool import WorkerPool
from pytest_moeperf.runner.speed_table import speed_tables
from pytest_moeperf.runner.timing import Limits, check_and_time
from pytest_moeperf.runner.trial import Trial
from pytest_moeperf.worker.host import Host
from pytest_moeperf.worker.placement import placed

# The calls sleep so long that no machine's noise can change their order.
KERNELS = """
import os, time
from faulty_kernels import SoundBf16
from pytest_moeperf import Memory

class Base(SoundBf16):
    name, delay, baseline = "a.base", 0.04, "int4"

    @classmethod
    def memory(cls, case, weight_bytes):
        return Memory(copy=100 << 20)

    def finish(self, batch, output):
        time.sleep(self.delay)
        with open("calls", "a") as calls:
            print(self.name, file=calls)
        batch.out.copy_(output)

class Fast(Base):
    name, delay, baseline = "a.fast", 0.004, ""

class Same(Base):
    name, baseline = "b.same", ""
"""
BENCH = """
import pytest

@pytest.mark.moe_cases(model="experts=2,top_k=1,hidden=64,intermediate=64", layers=1, draws=1)
def test_speed(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""
ROW = read_run(RELEASED).results[0].row


@pytest.mark.parametrize("budget", ["4GiB", "1100MiB"], ids=["all_at_once", "two_at_a_time"])
def test_a_table_has_intervals_and_ties_and_can_be_shown_again(run, pytester, saved_rows, monkeypatch, budget):
    monkeypatch.setenv("COLUMNS", "80")
    pytester.makepyfile(mine=KERNELS, test_it=BENCH)
    options = ["--moe-kernel=mine:Fast,mine:Same,mine:Base", f"--moe-memory={budget}", "--benchmark-json=run.json"]
    result = run(*options, "--benchmark-max-time=0.1", "--benchmark-min-rounds=9", "-q")
    result.assert_outcomes(passed=3)
    fast, same, base = (row["extra_info"] for row in saved_rows())
    assert 1 < fast["speedup_low"] < fast["speedup"] < fast["speedup_high"]
    assert same["tied_with"] == [base["case"]]
    assert fast["tied_with"] == []
    assert set(base["controls"]) == {"read", "product", "int4"}
    calls = " ".join((pytester.path / "calls").read_text().split())
    assert calls.count("a.base a.fast") + calls.count("a.base b.same") + calls.count("b.same a.base") >= 6
    assert ("a.fast b.same" in calls) == (budget == "4GiB")
    assert [line for line in result.outlines if len(line) > 120 and "run.json" not in line] == []

    shown = pytester.run(sys.executable, "-m", "pytest_moeperf", "show", "run.json").outlines
    result.stdout.fnmatch_lines(["1  a.fast *x ±*% *"])
    assert set(shown[1:]) <= set(result.outlines)


def test_a_run_that_is_told_to_end_prints_its_table(run, pytester):
    ending = (
        f"\n\ndef test_next():\n    import os, time\n    os.kill(os.getpid(), {signal.SIGTERM:d})\n    time.sleep(60)"
    )
    pytester.makepyfile(BENCH + ending)
    result = run("--moe-kernel=torch.int4", "--benchmark-max-time=0.01")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["*moeperf: speed*", "torch.int4 *"])


def test_a_stand_in_is_saved_as_it_ran_and_shown_as_projected(run, pytester, perf, saved_rows):
    options = ["--moe-kernel=torch.int8", "--moe-tokens=16", "--moe-memory=1.25GiB", "--moe-layers=1"]
    result = run(perf, *options, "--benchmark-max-time=0.05", "--benchmark-json=run.json")
    (row,) = saved_rows()
    facts = row["extra_info"]
    assert (facts["experts"], facts["top_k"], facts["scale"], facts["stands_for"]) == (16, 1, 8, [128, 8])
    assert facts["layer_seconds"] == 8 * row["stats"]["median"]
    result.stdout.fnmatch_lines(
        ["layer qwen3-30b-a3b: 16 of 128 experts at top 1*", "kernel * projected *", "Projected: 8 *"]
    )
    (saved,) = read_run(pytester.path / "run.json").results
    workload = Workload(**{field.name: getattr(saved.row, field.name) for field in fields(Workload)})
    assert replace(workload, stands_for=None).fingerprint() != workload.fingerprint()


def test_threads_without_cores_get_no_projection():
    crowded = replace(ROW, cores_wanted=len(allowed_cpus()) + 1)
    assert why_not_projected(crowded) is None
    assert "lower --moe-threads" in why_not_projected(replace(crowded, scale=8, stands_for=[64, 16])).reason
    starved = replace(ROW, starved=0.5, other_load=0.9)
    assert why_not_projected(starved) is None
    assert "other programs took" in why_not_projected(replace(starved, scale=8, stands_for=[64, 16])).reason


@pytest.mark.parametrize(
    ("facts", "remark"),
    [
        ({"other_load": 0.9}, "The machine was busy: other programs used up to 0.9 of its cores."),
        ({"controls_spread": 1.6}, "the time of fixed work varied by 1.6x"),
        ({"other_load": 0.9, "starved": 0.5}, "torch.int4: other programs took its cores"),
    ],
)
def test_a_busy_machine_is_named(facts, remark):
    assert remark in "\n".join(speed_tables([replace(ROW, **facts)], 120))
    assert "busy" not in "\n".join(speed_tables([ROW], 120))


def test_the_footer_gives_one_peak_for_reading():
    assert " ".join(speed_tables([ROW, replace(ROW, peak_gb_per_s=1)], 500)).count("for reading") == 1


@pytest.mark.parametrize(("patience", "starved"), [(1000, 0), (0, 0.5)])
def test_crowded_rounds_are_made_again_while_patience_lasts(monkeypatch, patience, starved):
    real, turns = Host.sample, iter(range(10**6))

    def sample(*arguments):
        crowded = next(turns) < 40
        return replace(real(*arguments), samples=[9.0 if crowded else 1.0], seconds=1, starved=0.5 * crowded)

    monkeypatch.setattr(Host, "sample", sample)
    spec = select(["torch.int4"])[0].with_process(in_process=True)
    with closing(WorkerPool()) as pool:
        trial = Trial(spec, Case(model=Model(2, 1, 64, 64), format="int4", layers=1, draws=1), pool)
        (timing,) = check_and_time([trial], Limits(max_time=10, min_rounds=5, patience=patience))
    assert timing.row.starved == starved
    assert timing.samples == [9.0 if starved else 1.0] * 10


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


def test_progress_gives_the_time_left(monkeypatch):
    now, lines = [0], []
    monkeypatch.setattr("pytest_moeperf.progress.time.monotonic", lambda: now[0])
    progress = ProgressLine(lines.append)
    progress.subject, progress.total, now[0] = "layer", 4, 20
    progress.advance(1)
    now[0] = 30
    progress("timing")
    progress("too soon to say")
    assert lines == ["1 of 4 done, about 50 s left; layer: timing"]


@pytest.mark.parametrize(
    ("variations", "cache", "ending"),
    [
        ((), "cold", "thread, cold cache"),
        ((), "warm", "thread, warm cache"),
        (("warm",), "warm", "thread, warm"),
        (("warm",), "cold", "thread, warm, but too large to stay in the cache"),
    ],
)
def test_a_title_tells_the_cache_that_was_asked_for_from_the_one_that_was_had(variations, cache, ending):
    _, title, *_ = speed_tables([replace(ROW, variations=variations, cache=cache, threads=1)], 500)
    assert title.endswith(ending)
