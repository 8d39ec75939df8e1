"""What the experiments share: a load that comes and goes, and a project whose commits slow a real kernel."""

import multiprocessing
import random
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

SMALL = "experts=8,top_k=2,hidden=1024,intermediate=512"
# Every commit runs this code, and they differ only in how long they spin after the call.
ADAPTER = """
from time import perf_counter
from pytest_moeperf.kernels.registry import select

class Slowed(select([{kernel!r}])[0].adapter):
    def bind(self, batch):
        call = super().bind(batch)

        def slowed():
            start = perf_counter()
            call()
            end = start + (perf_counter() - start) * {factor}
            while perf_counter() < end:
                pass

        return slowed
"""


def _come_and_go(seed):
    rng, memory, square = random.Random(seed), np.ones(32 << 20), np.ones((48, 48))
    while True:
        time.sleep(rng.uniform(1, 15))
        end, work = time.monotonic() + rng.uniform(1, 15), rng.choice([memory.copy, lambda: square @ square])
        while time.monotonic() < end:
            work()


@contextmanager
def noisy_neighbour(wanted=True, seed=0):
    """Half the time, in spells of 1 to 15 s, another process fills a core with copying or with arithmetic."""
    process = multiprocessing.Process(target=_come_and_go, args=(seed,), daemon=True)
    if wanted:
        process.start()
    try:
        yield
    finally:
        if wanted:
            process.kill()


def write_kernel(folder, kernel, percent):
    Path(folder, "slowed.py").write_text(ADAPTER.format(kernel=kernel, factor=1 + percent / 100))


def commit(folder, message):
    identity = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "slowed.py"], [*identity, "commit", "--allow-empty", "-m", message]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def run(folder, module, *arguments):
    """Returns the command's standard output, its seconds and its status."""
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-B", "-m", module, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode > 2 or (done.returncode and not done.stdout):
        sys.exit(done.stdout + done.stderr)
    return done.stdout, time.monotonic() - start, done.returncode
