"""The benchmarks run on every library that is installed. They are too brief for their times to mean anything."""

import subprocess
import sys
from pathlib import Path

BRIEF = ["--moe-sweep=quick", "--moe-layers=2", "--benchmark-max-time=0.02", "--benchmark-quiet", "-q"]


def test_every_benchmark_runs():
    command = [sys.executable, "-m", "pytest", "tests/perf", *BRIEF]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "moeperf: speed" in done.stdout
