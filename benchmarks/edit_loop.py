"""What the everyday commands cost, in this checkout and in an earlier release, which take turns.

Both run in this environment, which needs kt-kernel and ONNX Runtime, and each run begins with an empty cache.
`--help` is timed on its second call. For `ab`, ggml is built twice, the second time with a spin that
adds a tenth to each repacked product.
"""

import argparse
import configparser
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests/libraries"))
from build_ggml import llama_cpp_source  # noqa: E402

TOX = configparser.ConfigParser(interpolation=None)
TOX.read(ROOT / "tox.ini")
GGML_CASE = "--moe-kernel=ggml.repack --moe-format=q4_k --moe-tokens=1 -k layer"
COMMANDS = {
    "amx": "pytest -m amx --benchmark-only",
    "readme": f"pytest tests/perf --benchmark-only {TOX['testenv:bench']['chosen']}",
    "correctness": "pytest tests/correctness --moe-kernel=kt.*,torch.*",
    "ab": f"pytest_moeperf ab {{ggml}}/base {{ggml}}/build/bin --storage={{ggml}}/runs -- {GGML_CASE}",
    "help": "pytest_moeperf --help",
}
LOOP = "for (int ir1 = 0; ir1 < nr1; ir1++) {"
SPIN = """struct Spin {
    int64_t start = ggml_time_us();
    ~Spin() { const int64_t end = start + (ggml_time_us() - start) * 11 / 10; while (ggml_time_us() < end) {} }
} spin;"""


def two_builds(scratch):
    source = llama_cpp_source(scratch)
    build = f"cmake -B build && cmake --build build -j {os.cpu_count()} --target ggml-cpu"
    subprocess.run(f"{build} && cp -r build/bin base", shell=True, cwd=source, check=True, capture_output=True)
    file = source / "ggml/src/ggml-cpu/repack.cpp"
    file.write_text(file.read_text().replace(LOOP, LOOP + SPIN))
    subprocess.run(build, shell=True, cwd=source, check=True, capture_output=True)
    return source


def timed(name, checkout, ggml):
    """The seconds, the exit status and the number of lines printed."""
    command = [sys.executable, "-m", *(word.format(ggml=ggml) for word in COMMANDS[name].split())]
    with tempfile.TemporaryDirectory() as cache:
        variables = os.environ | {"PYTHONPATH": str(checkout / "src"), "XDG_CACHE_HOME": cache}
        for _ in range(2 if name == "help" else 1):
            start = time.monotonic()
            done = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
        return time.monotonic() - start, done.returncode, len(done.stdout.splitlines())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*COMMANDS], help=f"any of {', '.join(COMMANDS)}")
    parser.add_argument("--against", default="661b0e6", help="a git ref")
    parser.add_argument("--turns", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT / ".git", (earlier := Path(scratch, "earlier")) / ".git")
        subprocess.run(["git", "checkout", "-qf", options.against], cwd=earlier, check=True)
        ggml = two_builds(Path(scratch)) if "ab" in options.names else None
        for name in options.names:
            turns = [[timed(name, checkout, ggml) for checkout in (earlier, ROOT)] for _ in range(options.turns)]
            for label, runs in zip((options.against, "now"), zip(*turns, strict=True), strict=True):
                seconds, statuses, lines = zip(*runs, strict=True)
                figures = f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
                print(f"{name}, {label}: {figures}, exit {sorted({*statuses})}, {max(lines)} lines", flush=True)
