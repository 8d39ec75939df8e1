"""How often `moeperf tune` finds a planted best setting among 16, beside two that are faster and wrong.

The settings are shuffled for each trial, and the second best takes a tenth longer than the best. The kernel is
torch.int4, at one token on 8 experts of 1024 x 512. No load is added. The argument is the number of trials.
"""

import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

from common import SMALL, run

# Each setting spins for its share of the call's time. The next best takes a tenth longer than the best.
ADAPTER = """
from time import perf_counter
from pytest_moeperf.adapters.torch.layer import Int4

class Planted(Int4):
    name = "planted.kernel"
    tunables = {{"rows": (0, 1, 2, 3), "columns": (0, 1, 2, 3)}}
    rows = columns = 0

    def bind(self, batch):
        call, factor = super().bind(batch), {factors}[4 * self.rows + self.columns]

        def planted():
            if factor == "idle":
                return batch.out.zero_()
            start = perf_counter()
            call()
            if factor == "wrong on signs":
                return batch.out.neg_() if batch.routing_weights.numpy().min() < 0 else None
            end = start + (perf_counter() - start) * factor
            while perf_counter() < end:
                pass

        return planted
"""
FACTORS = ["idle", "wrong on signs", *(1.2 * (1 + step / 10) for step in range(14))]


def trial(seed):
    factors = random.Random(seed).sample(FACTORS, len(FACTORS))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "planted.py").write_text(ADAPTER.format(factors=factors))
        options = [f"--model={SMALL}", "--tokens=1", "--threads=1", "--time=45", "--json=tune.json"]
        seconds = run(folder, "pytest_moeperf", "tune", "planted:Planted", *options)[1]
        best = json.loads(Path(folder, "tune.json").read_text())["best"][0]["setting"]
    return factors[4 * best["rows"] + best["columns"]], seconds


if __name__ == "__main__":
    results = []
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 20):
        results.append(trial(seed))
        print(seed, *results[-1], flush=True)
    right, wrong = (sum(map(test, results)) for test in (lambda r: r[0] == FACTORS[2], lambda r: r[0] in FACTORS[:2]))
    print(f"{right} of {len(results)} best, {wrong} wrong; median {statistics.median(r[1] for r in results):.0f} s")
