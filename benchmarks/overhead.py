"""What the plugin costs: its timer against a bare loop around the same kernel, and an unrelated pytest's start.

Given the names of kernels, it compares the timer for those alone, on the experts that one token of Qwen3-30B-A3B uses.

The two are interleaved, in 360 short rounds over 12 loads. The interval is at 95%, over the loads' median ratios.
"""

import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from pytest_moeperf import Case, Model
from pytest_moeperf.core.units import show_time
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.measurement import admitted, measure
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.settings import Settings
from pytest_moeperf.measure.timing import Limits
from pytest_moeperf.stats.intervals import from_repetitions
from pytest_moeperf.stats.rules import Once
from pytest_moeperf.worker.host import Host
from pytest_moeperf.worker.placement import placed

# Each load lies elsewhere in memory, which alone moves its time by a few per cent. The machine's speed changes from
# one moment to the next, so the rounds are short and many.
LOADS, TURNS_PER_LOAD, SECONDS = 12, 30, 0.01
STARTS = 40


def bare_loop(call):
    """It runs on the timer's core, since the cores of a shared machine differ in speed."""
    with placed(1):
        call()
        samples, deadline = [], time.perf_counter() + SECONDS
        while (start := time.perf_counter()) < deadline or not samples:
            call()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def timed_turn(worker, seed):
    worker.thaw()
    turn = worker.call(Host.sample, SECONDS, sys.maxsize, False, False, True, seed)
    worker.freeze()
    return statistics.median(turn.samples)


def timer_against_bare_loop(name, model):
    spec, pool = select([name])[0], WorkerPool()
    weight_format = "q4_k" if "q4_k" in spec.adapter.formats else spec.adapter.formats[0]
    job, settings = Job(Case(model=model, format=weight_format, layers=1, draws=1), spec), Settings([spec])
    # The threads of kt-kernel spin for 50 ms after the bare loop, on the core that the timer needs next.
    log_ratios, pause = [], 0.06 if name.startswith("kt.") else 0
    for _ in range(LOADS):
        pool.restart(job)
        kernel = spec.adapter()
        kernel.threads, kernel.numa_nodes, kernel.max_tokens, kernel.device = 1, (0,), 256, "cpu"
        kernel.load(pool.inputs.weights(job.case))
        batch, dtypes = pool.inputs.batches(job.case)[0], kernel.input_dtypes
        call = kernel.bind(replace(batch, **{name: getattr(batch, name).to(dtypes[name]) for name in dtypes}))
        timing = measure(admitted([job], settings, pool), Once(), Limits(SECONDS), settings, pool).results[0].timing
        turns = []
        for seed in range(TURNS_PER_LOAD):
            time.sleep(pause)
            ours = timed_turn(pool.worker(job), seed)
            time.sleep(pause)
            turns.append((ours, bare_loop(call)))
        log_ratios.append(statistics.median(math.log(ours / bare) for ours, bare in turns))
    pool.close()
    change = from_repetitions([0] * LOADS, log_ratios, threshold=0.03, risk=0.05)
    interval = f"{change.low:.3f} to {change.high:.3f}"
    return f"{name} at {show_time(timing.row.seconds)}: timer / bare loop = {change.ratio:.3f} ({interval})"


def start_up():
    def seconds(folder, *options):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pytest", "-q", *options], cwd=folder, capture_output=True, check=True)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_unrelated.py").write_text("def test_it(): pass")
        delays = [seconds(folder) - seconds(folder, "-p", "no:moeperf") for _ in range(STARTS)]
    return f"an unrelated pytest run takes {statistics.median(delays) * 1e3:.1f} ms longer"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:]:
        print(timer_against_bare_loop(name, Model(8, 8, 2048, 768)), flush=True)
    if not sys.argv[1:]:
        models = [Model(8, 2, 1024, 384), Model(8, 8, 7168, 2048)]
        print("", start_up(), *(timer_against_bare_loop("kt.AMXInt4_KGroup", model) for model in models), sep="\n")
