"""Whether Triton's matrix products equal numpy's on a real or emulated GPU, over random types, shapes and layouts.

Triton chooses the instructions, descriptors and swizzles, so this checks the emulator against code that we did not
write. The values are small whole numbers, so it exits with 1 unless every kernel that Triton compiles is exact.
"""

import argparse
import random
import re
import sys
from collections import Counter
from pathlib import Path

import torch
from triton.errors import TritonError

from pytest_moeperf import KernelFailure, ptx
from pytest_moeperf.emulation.ptx.cards import CARDS

sys.path.insert(0, str(Path(__file__).absolute().parents[1] / "tests" / "ptx"))
from dots import TYPES, Dot, ScaledDot


def random_dot(rng, gpu):
    name, tma = rng.choice(list(TYPES)), gpu != "l40s" and rng.random() < 0.3
    return Dot(
        name,
        m=rng.choice([16, 32, 64] if gpu == "l40s" else [16, 64, 64, 64, 128, 128, 256]),
        n=rng.choice([16, 32, 64, 128] if gpu == "l40s" else [16, 32, 64, 128, 256]),
        k=rng.choice([32, 64, 128, 256]) // TYPES[name].itemsize * (2 if name == "tf32" else 1),
        majors=rng.choice("KM") + rng.choice("KN"),
        use=rng.choice(["plain", "plain", "computed", "rescaled", "gated"]),
        warps=rng.choice([4, 4, 8]),
        stages=rng.choice([1, 2, 3, 4]),
        adds_in_fp16=name == "fp16" and rng.random() < 0.4,
        tma=tma,
        flatten=rng.random() < 0.3,
        specialize=tma and rng.random() < 0.4,
    )


def random_scaled_dot(rng):
    block = rng.choice([32, 32, 32, 16])
    a, b = (rng.choice(["e4m3", "e5m2", "e2m1"]) if block == 32 else "e2m1" for _ in range(2))
    m, n, k = rng.choice([64, 128, 128, 128]), rng.choice([32, 64, 128, 128, 256]), rng.choice([64, 128, 256])
    shuffled = min(m, n, k) >= 128 and rng.random() < 0.7
    return ScaledDot(a, b, m, n, k, block, rng.choice([4, 8]), rng.choice([1, 2, 3]), shuffled)


def verdict_of(dot, instructions):
    try:
        result, expected, kernel = dot.run()
    except KernelFailure as failure:
        return "failed", failure
    except ptx.NotEmulated as gap:
        return "not emulated", gap
    except (TritonError, RuntimeError) as error:
        return "refused by Triton", repr(error)[:200]
    opcodes = re.findall(r"\b(?:wgmma\.mma|mma\.sync|tcgen05\.(?:mma|ld|st|cp))\S*", kernel.asm["ptx"])
    instructions.update({re.sub(r"(?<=m64n)\d+|(?<=\.x)\d+", "*", opcode) for opcode in opcodes})
    return ("exact", "") if (result == expected).all() else ("wrong", f"{(result != expected).mean():.0%} of it")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("gpu", choices=CARDS)
    parser.add_argument("--count", type=int, default=100, help="how many kernels (default: 100)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        ptx.pretend(CARDS[options.gpu])
    rng, verdicts, instructions = random.Random(options.seed), Counter(), Counter()
    for _ in range(options.count):
        is_scaled = rng.random() < (0.3 if options.gpu == "b200" else 0.05)
        dot = random_scaled_dot(rng) if is_scaled else random_dot(rng, options.gpu)
        verdict, detail = verdict_of(dot, instructions)
        verdicts[verdict] += 1
        if verdict != "exact":
            print(f"{verdict}: {dot}\n  {detail}", flush=True)
    for opcode, count in sorted(instructions.items()):
        print(f"{count:5} {opcode}")
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return bool(verdicts.keys() - {"exact", "refused by Triton"})


if __name__ == "__main__":
    sys.exit(main())
