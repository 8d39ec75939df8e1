"""The pytest plugin with which edit_loop.py keeps a run to given tests, and sees where its time goes.

A timer looks at the stack of pytest's main thread a hundred times a second. The time goes to the innermost function
that is named here, so work in other threads and processes counts only while the main thread waits for it.
"""

import json
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

START_UP, COLLECTION, PYTEST = "start-up and exit", "collection", "pytest, admission and the tests' own code"
WORKERS, WEIGHTS, BATCHES = "starting workers and importing libraries", "making weights", "making inputs"
LOADING, REFERENCES, COMPARING = "loading and binding", "references", "comparing"
CALLS, AUDIT, TIMING, CONTROLS = "checked calls", "auditing the timed calls", "timing", "controls and peaks"
AHEAD = "waiting for weights and references made ahead"
FUNCTIONS = {
    "Session.perform_collect": COLLECTION,
    "pytest_runtestloop": PYTEST,
    "Subprocess._start": WORKERS,
    "Subprocess._stop": WORKERS,
    "InputCache._entry": WEIGHTS,
    "InputCache._made": BATCHES,
    "InputCache.secrets": BATCHES,
    "moe_batch": BATCHES,
    "bind": LOADING,
    "RowReference.expected": REFERENCES,
    "Future.exception": AHEAD,
    "_Calls._outputs": CALLS,
    "_Calls.judge": COMPARING,
    "Audit._judge": COMPARING,
    "judge_agreement": COMPARING,
    "WorkerSampler._take_rounds": TIMING,
    "WorkerPool.peak": CONTROLS,
}
# These are the methods of the worker's `Host`.
REQUESTS = {
    "library": WORKERS,
    **dict.fromkeys(("load", "load_copy", "unload", "bind"), LOADING),
    **dict.fromkeys(("run", "soak"), CALLS),
    "check_weights": COMPARING,
    **dict.fromkeys(("dependence", "begin_audit", "finish_audit"), AUDIT),
    "sample": TIMING,
    "time_controls": CONTROLS,
}
INTERVAL = 0.01


def phase_of(frame):
    while frame:
        function = frame.f_code.co_qualname
        if function == "Subprocess._ask" and frame.f_locals["method"] in REQUESTS:
            return REQUESTS[frame.f_locals["method"]]
        if function in FUNCTIONS:
            return FUNCTIONS[function]
        frame = frame.f_back
    return START_UP


class Profiler:
    def __init__(self, path):
        self.path, self.seconds, self.last = path, Counter(), time.monotonic()
        signal.signal(signal.SIGALRM, self.sample)
        signal.setitimer(signal.ITIMER_REAL, INTERVAL, INTERVAL)

    def sample(self, _signal, frame):
        before, self.last = self.last, time.monotonic()
        self.seconds[phase_of(frame)] += self.last - before

    def pytest_unconfigure(self):
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.path.write_text(json.dumps(self.seconds))


def pytest_addoption(parser):
    parser.addoption("--only-ids", type=Path, help="a file with the ids of the tests to keep")
    parser.addoption("--phases-json", type=Path, help="where to write the seconds of each phase")


def pytest_configure(config):
    if config.option.phases_json:
        config.pluginmanager.register(Profiler(config.option.phases_json))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.only_ids:
        wanted = set(config.option.only_ids.read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in wanted]
