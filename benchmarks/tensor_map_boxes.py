"""Whether the boxes that Triton moves with TMA equal numpy's on a real or emulated GPU, over random shapes and places.

Triton chooses the swizzle and lays out the tile by its own rules, so this checks the emulator against code that we did
not write. It exits with 1 unless every box is exact.
"""

import argparse
import math
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from pytest_moeperf import KernelFailure, ptx
from pytest_moeperf.emulation.ptx.cards import CARDS

sys.path.insert(0, str(Path(__file__).absolute().parents[1] / "tests" / "ptx"))
from boxes import Box

HALVES, WHOLE = [torch.float16, torch.bfloat16], [torch.int32, torch.int64]
EVERY_TYPE = [torch.uint8, torch.int16, *HALVES, *WHOLE, torch.float32, torch.float64]
TYPES = {"add": [*HALVES, torch.int32, torch.float32], "min": HALVES + WHOLE, "max": HALVES + WHOLE}
TYPES |= dict.fromkeys(("and", "or", "xor"), WHOLE[:1]) | dict.fromkeys(("gather", "scatter"), EVERY_TYPE[:5])


def random_box(rng, gpu):
    actions = ["load"] * 6 + ["store"] * 4 + ["add", "add", "min", "max", "and", "or", "xor"]
    action = rng.choice(actions + ["gather", "scatter"] * 3 if gpu == "b200" else actions)
    dtype, has_rows = rng.choice(TYPES.get(action, EVERY_TYPE)), action in ("gather", "scatter")
    width = rng.choice([32, 64, 128, 256] if has_rows else [16, 32, 64, 128, 256]) // dtype.itemsize
    box = (1, width) if has_rows else (*rng.choices([1, 2, 8, 16], k=rng.randrange(5)), width)
    if math.prod(box) > 8192:
        return random_box(rng, gpu)
    shape = tuple(rng.randint(1, 2 * size + 4) + 20 * has_rows for size in box)
    corner = [rng.randint(-(size // 2) if action in ("load", "gather") else 0, size // 2 + 1) for size in box]
    corner[-1] -= corner[-1] % (16 // dtype.itemsize)
    fill = rng.choice(["zero", "nan"]) if dtype.is_floating_point else "zero"
    return Box(action, dtype, shape, box, tuple(corner), rng.choice(["host", "device"]), fill)


def verdict_of(box):
    try:
        result, expected, kernel = box.run()
    except (KernelFailure, ptx.NotEmulated) as error:
        return f"{type(error).__name__}: {error}"
    if "async.bulk.tensor" not in kernel.asm["ptx"]:
        return "no TMA"
    return "exact" if np.array_equal(result, expected, equal_nan=True) else "wrong"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=["h100", "b200"])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        ptx.pretend(CARDS[options.gpu])
    rng, verdicts = random.Random(options.seed), Counter()
    for _ in range(options.count):
        verdict = verdict_of(box := random_box(rng, options.gpu))
        verdicts[box.action, verdict.partition(":")[0]] += 1
        if verdict != "exact":
            print(box, verdict, flush=True)
    for (action, verdict), count in sorted(verdicts.items()):
        print(f"{action:8} {count:4} {verdict}")
    sys.exit(any(verdict != "exact" for _, verdict in verdicts))
