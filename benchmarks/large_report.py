"""How long `moeperf report` takes on 200 runs of 100 cases, each with 1000 samples."""

import copy
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TEMPLATE = Path(__file__).parents[1] / "tests/unit/released/schema_1.json"
RUNS, KERNELS, TOKENS, SAMPLES = 200, 20, (1, 4, 16, 64, 256), 1000


def write_runs(folder):
    rng, run = np.random.default_rng(0), json.loads(TEMPLATE.read_text())
    template, run["benchmarks"] = next(row for row in run["benchmarks"] if row["extra_info"]["op"] == "layer"), []
    for kernel in range(KERNELS):
        for tokens in TOKENS:
            run["benchmarks"].append(row := copy.deepcopy(template))
            row["name"] = f"test_speed[layer-made.k{kernel}-t{tokens}]"
            row["extra_info"].update(kernel=f"made.k{kernel}", tokens=tokens)
    for number in range(1, RUNS + 1):
        for place, row in enumerate(run["benchmarks"]):
            # Each case gets slower at one commit.
            data = rng.lognormal(0, 0.05, SAMPLES) * 1e-3 * (1 + place / 20) * (1.5 if number > 2 * place else 1)
            row["stats"].update(data=data.tolist(), median=np.median(data))
        run["datetime"] = f"{2000 + number}-01-01T00:00:00+00:00"
        run["commit_info"].update(id=f"{number:07}".ljust(40, "0"), dirty=False, time=run["datetime"])
        (folder / f"{number:04}_made.json").write_text(json.dumps(run, indent=4))


if __name__ == "__main__":
    output = Path(sys.argv[1] if sys.argv[1:] else "report.html")
    with tempfile.TemporaryDirectory() as storage:
        write_runs(Path(storage))
        start = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "pytest_moeperf", "report", "--storage", storage, "-o", output], check=True
        )
        print(f"{time.monotonic() - start:.1f} s, {output.stat().st_size / 1e6:.1f} MB")
