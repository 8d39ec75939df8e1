"""What the everyday commands cost in this checkout and in an earlier commit, run in alternation.

Both run in this environment, which needs kt-kernel and ONNX Runtime. A pytest command keeps to the test ids that the
earlier commit has, and this checkout's time is split into phases (phases.py). `avx2` has the tables of `amx` with
kernels that every x86 CPU runs. `--help` is timed on its second call. For `ab`, ggml is built twice, the second time
with a spin that adds a tenth to each repacked matmul.
"""

import argparse
import configparser
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from phases import START_UP
from tabulate import tabulate

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests/libraries"))
from build_ggml import llama_cpp_source  # noqa: E402

TOX = configparser.ConfigParser(interpolation=None)
TOX.read(ROOT / "tox.ini")
GGML_CASE = "--moe-kernel=ggml.repack --moe-format=q4_k --moe-tokens=1 -k layer"
COMMANDS = {
    "amx": "pytest -m amx --benchmark-only",
    "avx2": "pytest tests/perf --benchmark-only -k 'layer and qwen3' --moe-kernel=kt.AVX2*,torch.expert",
    "readme": f"pytest tests/perf --benchmark-only {TOX['testenv:bench']['chosen']}",
    "correctness": "pytest tests/correctness",
    "ab": f"pytest_moeperf ab {{ggml}}/base {{ggml}}/build/bin --storage={{ggml}}/runs -- {GGML_CASE}",
    "help": "pytest_moeperf --help",
}
USUAL = ["amx", "avx2", "correctness", "readme"]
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


@dataclass
class Run:
    seconds: float
    status: int
    output: str
    phases: Counter

    @property
    def margins(self):
        """Half the width of each speed-up's interval, in per cent, as the tables show it."""
        ranges = re.findall(r"([\d.]+)x \([\d.]+x to ([\d.]+)x\)", self.output)
        wide = [round(100 * (float(high) / float(speedup) - 1)) for speedup, high in ranges if float(speedup)]
        return [int(margin) for margin in re.findall(r"x ±(\d+)%", self.output)] + wide


def exported(ref, scratch):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    archive = subprocess.check_output(["git", "archive", ref], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def run(words, checkout, scratch):
    phases_json = scratch / "phases.json"
    phases_json.write_text("{}")
    if words[0] == "pytest" and checkout == ROOT:
        words = [*words, f"--phases-json={phases_json}"]
    variables = os.environ | {"PYTHONPATH": f"{checkout / 'src'}{os.pathsep}{ROOT / 'benchmarks'}"}
    start = time.monotonic()
    done = subprocess.run([sys.executable, "-m", *words], cwd=checkout, env=variables, capture_output=True, text=True)
    seconds, phases = time.monotonic() - start, Counter(json.loads(phases_json.read_text()))
    phases[START_UP] += seconds - phases.total()
    return Run(seconds, done.returncode, done.stdout + done.stderr, phases)


def prepared(words, earlier, scratch):
    """The command as it is timed. Both checkouts run something first, so that neither has to compile its modules."""
    if words[0] != "pytest":
        for checkout in (earlier, ROOT):
            run([words[0], "--help"], checkout, scratch)
        return words
    words = [*words, "-p", "phases", "-p", "no:cacheprovider"]
    listings = [run([*words, "--collect-only", "-q"], checkout, scratch).output for checkout in (earlier, ROOT)]
    old_ids, new_ids = ({line for line in listing.splitlines() if "::" in line} for listing in listings)
    print(
        f"{len(old_ids & new_ids)} shared ids, {len(old_ids - new_ids)} only before, {len(new_ids - old_ids)} only now"
    )
    (scratch / "ids.txt").write_text("\n".join(old_ids))
    return [*words, f"--only-ids={scratch / 'ids.txt'}"]


def median_seconds(runs):
    return statistics.median(run.seconds for run in runs)


def describe(label, runs):
    seconds = [run.seconds for run in runs]
    line = f"{label}: {median_seconds(runs):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
    if margins := [margin for run in runs for margin in run.margins]:
        line += f", median interval ±{statistics.median(margins):g}% of {len(margins)}"
    last_line = runs[-1].output.strip().rpartition("\n")[2].strip("= ")
    return f"{line}, exit {sorted({run.status for run in runs})}; {last_line}"


def phase_table(runs_by_name):
    totals = {name: sum((run.phases for run in runs), Counter()) for name, runs in runs_by_name.items()}
    rows = []
    for phase, _ in sum(totals.values(), Counter()).most_common():
        means = {name: total[phase] / len(runs_by_name[name]) for name, total in totals.items()}
        rows.append(
            [phase, *(f"{means[name]:.1f} s, {total[phase] / total.total():.0%}" for name, total in totals.items())]
        )
    return tabulate(rows, ["Phase", *totals], "pipe", colalign=["left", *["right"] * len(totals)])


def main(options, scratch):
    ggml = two_builds(scratch) if "ab" in options.names else None
    profiled = {}
    for name in options.names:
        ref = options.readme_against if name == "readme" else options.against
        earlier = exported(ref, scratch)
        print(f"\n{name}: {COMMANDS[name]}", flush=True)
        words = prepared(shlex.split(COMMANDS[name].format(ggml=ggml)), earlier, scratch)
        runs = {earlier: [], ROOT: []}
        for repeat in range(options.repeats):
            for checkout in (ROOT, earlier) if repeat % 2 else (earlier, ROOT):
                runs[checkout].append(run(words, checkout, scratch))
                if options.verbose:
                    print(runs[checkout][-1].output)
        print(describe(ref, runs[earlier]), describe("now", runs[ROOT]), sep="\n")
        print(f"ratio {median_seconds(runs[ROOT]) / median_seconds(runs[earlier]):.2f}", flush=True)
        if words[0] == "pytest":
            profiled[name] = runs[ROOT]
    if profiled:
        print(f"\n{phase_table(profiled)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=USUAL, help=f"any of {', '.join(COMMANDS)}")
    parser.add_argument("--against", default="661b0e6", help="a git ref")
    parser.add_argument("--readme-against", default="4cc2cb9", help="the git ref for `readme`")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("-v", "--verbose", action="store_true", help="show what each run prints")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
