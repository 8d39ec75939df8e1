"""The time and memory of `assert_moe_close` on a production layer, beside a plain torch loop in fp32.

The loop is the reference that a test would otherwise have: it dequantizes one expert at a time, and multiplies. The two
run interleaved, and their medians are compared. The memory is what the call adds to the peak resident size.
The weights are random codes. In bf16 they would take 21 GiB, so there each expert overlaps the next in memory.
"""

import argparse
import statistics
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from tabulate import tabulate

from pytest_moeperf import assert_moe_close

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
OVERLAP = 8


def random_bytes(*shape):
    return torch.empty(*shape[:-1], shape[-1] // 8, dtype=torch.int64).random_(-(2**63), None).view(torch.uint8)


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def scaled(values, scales, group):
    return (values.unflatten(1, (-1, group)) * scales.float()[..., None]).flatten(1)


def bf16(experts, n, k):
    """Each of these gives the weights, their keywords, and the function that dequantizes an expert."""
    step = n * k // OVERLAP
    w = torch.empty((experts + OVERLAP) * step, dtype=torch.bfloat16).normal_(0, k**-0.5)
    w = w.as_strided((experts, n, k), (step, k, 1))
    return w, {}, lambda expert: w[expert].float()


def fp8_block(experts, n, k):
    # Without one bit of the exponent, no code is a NaN.
    w = random_bytes(experts, n, k).bitwise_and_(0xF7).view(E4M3)
    scales = (0.5 + torch.rand(experts, n // 128, k // 128)) / 70 / k**0.5
    return w, {"scale": scales}, lambda expert: scaled(w[expert].float(), scales[expert].repeat_interleave(128, 0), 128)


def int4(experts, n, k):
    w, scales = random_bytes(experts, n, k // 2), torch.empty(experts, n, k // 32, dtype=torch.bfloat16)
    scales.uniform_(0.1 / k**0.5, 0.3 / k**0.5)
    return w, {"scale": scales}, lambda expert: scaled(nibbles(w[expert]).float() - 8, scales[expert], 32)


def nvfp4(experts, n, k):
    w, factor = random_bytes(experts, n, k // 2), 0.2 / k**0.5
    scales = random_bytes(experts, n, k // 16).bitwise_and_(7).bitwise_or_(0x38).view(E4M3)

    def dequantize(expert):
        return scaled(E2M1[nibbles(w[expert]).int()], scales[expert].float() * factor, 16)

    return w, {"scale": scales, "global_scale": factor}, dequantize


FORMATS = {make.__name__: make for make in (bf16, fp8_block, int4, nvfp4)}


def plain_loop(x, w13_of, w2_of, mix, ids):
    total = torch.zeros(x.shape)
    for expert in ids.unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[tokens].float(), w13_of(expert)).chunk(2, 1)
        total.index_add_(0, tokens, F.linear(F.silu(gate) * up, w2_of(expert)) * mix[tokens, slots, None])
    return total.to(x.dtype)


def status_mib(key):
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) / 1024


def measured(call):
    """Its result, its seconds and its MiB."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status_mib("VmRSS"), time.perf_counter()
    result = call()
    return result, time.perf_counter() - start, status_mib("VmHWM") - before


def failing(check, output):
    with suppress(AssertionError):
        check(output * 1.5)
        raise SystemExit("a wrong output passed")


def row(name, options):
    experts, hidden, width = options.experts, options.hidden, options.intermediate
    w13, of_w13, w13_of = FORMATS[name](experts, 2 * width, hidden)
    w2, of_w2, w2_of = FORMATS[name](experts, hidden, width)
    keywords = {f"{stem}_{key}": value for stem, own in (("w13", of_w13), ("w2", of_w2)) for key, value in own.items()}
    if name == "nvfp4":
        keywords |= {"a1_scale": 0.002, "a2_scale": 0.01}
    x = torch.randn(options.tokens, hidden).bfloat16()
    mix, ids = torch.randn(options.tokens, experts).softmax(1).topk(8)

    def check(output):
        return assert_moe_close(output, x, w13, w2, mix, ids, **keywords)

    loops, checks = [], []
    for _ in range(options.rounds):
        loops.append(measured(partial(plain_loop, x, w13_of, w2_of, mix, ids)))
        checks.append(measured(partial(check, loops[-1][0])))
    loop, ours = (statistics.median(seconds for _, seconds, _ in runs) for runs in (loops, checks))
    _, failure_seconds, failure_mib = measured(partial(failing, check, loops[-1][0]))
    return [name, loop, ours, ours / loop, max(mib for *_, mib in checks), failure_seconds, failure_mib]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"experts": 256, "hidden": 7168, "intermediate": 2048, "tokens": 64, "rounds": 2}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options = parser.parse_args()
    torch.manual_seed(0)
    headings = ["format", "loop, s", "assertion, s", "ratio", "MiB", "a failure, s", "its MiB"]
    print(tabulate([row(name, options) for name in options.formats], headings, floatfmt=".2f"))
