"""The files of the small projects in which tests run pytest and the commands."""

import json

from pytest_moeperf.runs.saved import read_run

BENCH = """
import pytest

@pytest.mark.moe_cases(model="experts=4,top_k=2,hidden=256,intermediate=128", tokens=2, layers=1, draws=2)
def test_it(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""
THREE_CASES = BENCH.replace("tokens=2", "tokens=[1, 2, 3]")
# The call sleeps so long that no machine's noise can hide it.
KERNEL = """
import time
from faulty_kernels import SoundBf16

class Mine(SoundBf16):
    name = "mine.kernel"
    {more}

    def finish(self, batch, output):
        time.sleep({delay})
        batch.out.copy_(output * {gain})
"""
CHOICE = "--moe-kernel=mine:Mine"


def kernel(delay=0, gain=1, more=""):
    return KERNEL.format(delay=delay, gain=gain, more=more)


def saved(pytester):
    return [read_run(path) for path in sorted(pytester.path.glob(".benchmarks/*/*.json"))]


def json_of(pytester, name):
    return json.loads((pytester.path / name).read_text())
