"""What `moeperf pick` says of four real GGUF files of granite, against llama-bench and llama-perplexity.

It takes a llama.cpp whose build/bin has those two and llama-quantize, and a folder for the files, which it keeps.
pick and llama-bench are interleaved on one thread, with and without repacking. Each figure is the rounds' median.
The KL divergence is from the bf16 file, over two stretches of 512 tokens of the manual.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from itertools import combinations
from pathlib import Path

from common import run
from huggingface_hub import snapshot_download
from tabulate import tabulate

GRANITE, TYPES = "ibm-granite/granite-3.1-1b-a400m-instruct", ("Q3_K_M", "Q4_0", "Q4_K_M", "Q8_0")
PROMPT, GENERATED = 256, 32
TEXT = Path(__file__).parents[1] / "docs/comparing.md"
# llama-bench separates a pair clearly if one is this much faster in every round.
CLEAR = 1.1


def tool(name, *arguments):
    command = [llama_cpp / "build/bin" / name, *arguments]
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, errors="replace")
    return done.stdout, done.stderr


def prepare():
    """Returns each type's KL divergence."""
    base, logits, kept = folder / "bf16.gguf", folder / "logits", folder / "divergences.json"
    if not kept.exists():
        convert = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", snapshot_download(GRANITE)]
        subprocess.run([*convert, "--outtype=bf16", f"--outfile={base}"], check=True, capture_output=True)
        text, divergences = ["-f", TEXT, "--chunks", 2, "-t", 1, "--kl-divergence-base", logits], {}
        tool("llama-perplexity", "-m", base, *text)
        for name in TYPES:
            tool("llama-quantize", base, folder / f"{name}.gguf", name, 1)
            said = "".join(tool("llama-perplexity", "-m", folder / f"{name}.gguf", *text, "--kl-divergence"))
            divergences[name] = float(re.search(r"Mean\s+KLD:\s+(\S+)", said)[1])
        kept.write_text(json.dumps(divergences))
    return json.loads(kept.read_text())


def theirs():
    files = ",".join(str(folder / f"{name}.gguf") for name in TYPES)
    options = ["-p", PROMPT, "-n", GENERATED, "-t", 1, "-r", 1, "--repack", "1,0", "-o", "json"]
    return {
        (Path(row["model_filename"]).stem, bool(row["repack"]), "prefill" if row["n_prompt"] else "decode"): row[
            "avg_ts"
        ]
        for row in json.loads(tool("llama-bench", "-m", files, *options)[0])
    }


def ours():
    """Where nothing can be repacked, llama.cpp runs the plain kernel either way."""
    options = ["--kernel=ggml.*", "--threads=1", f"--prompt={PROMPT}", f"--generate={GENERATED}", "--json=pick.json"]
    run(folder, "pytest_moeperf", "pick", *(f"{name}.gguf" for name in TYPES), *options)
    candidates = json.loads((folder / "pick.json").read_text())["candidates"]
    correct = {(Path(row["format"]).stem, row["kernel"]): row for row in candidates if row["verdict"] == "right"}
    rates = {}
    for name in TYPES:
        plain = correct[name, "ggml.mul_mat_id"]
        for repack, row in ((False, plain), (True, correct.get((name, "ggml.repack"), plain))):
            rates |= {(name, repack, phase): row[f"whole_{phase}_tokens_per_s"] for phase in ("decode", "prefill")}
    return rates, {name: correct[name, "ggml.mul_mat_id"]["format_error"] for name in TYPES}


def median(turns, key):
    return statistics.median(turn[key] for turn in turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    llama_cpp, folder = arguments.llama_cpp.absolute(), arguments.folder.absolute()
    folder.mkdir(exist_ok=True)
    os.environ["MOEPERF_GGML"] = str(llama_cpp / "build")
    divergences, predicted, real = prepare(), [], []
    for _ in range(arguments.turns):
        rates, errors = ours()
        predicted.append(rates)
        real.append(theirs())
    if real:
        lines = [(*key, median(predicted, key), median(real, key)) for key in real[0]]
        headings = ["type", "repack", "phase", "pick", "llama-bench", "ratio"]
        print(tabulate([(*line, line[-2] / line[-1]) for line in lines], headings, floatfmt=".3g"))
        pairs = [pair[::step] for pair in combinations(real[0], 2) if pair[0][2] == pair[1][2] for step in (1, -1)]
        clear = [(fast, slow) for fast, slow in pairs if all(turn[fast] > CLEAR * turn[slow] for turn in real)]
        wrong = [(fast, slow) for fast, slow in clear if median(predicted, fast) < median(predicted, slow)]
        print(f"Of {len(clear)} pairs that llama-bench separates, {len(wrong)} are in the wrong order: {wrong}")
        print(tabulate([(name, errors[name], divergences[name]) for name in TYPES], ["type", "format error", "KL"]))
