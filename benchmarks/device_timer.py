"""Our GPU timer against Triton's `do_bench` and the kernel durations in torch's profiler. Needs a GPU and sglang.

All three time the same Marlin call with a cold L2 cache, interleaved.
"""

import statistics

import torch
from tabulate import tabulate
from triton.testing import do_bench

from pytest_moeperf import Case, Model
from pytest_moeperf.adapters.sglang.marlin import JitGemm
from pytest_moeperf.ops import operation_of
from pytest_moeperf.worker.devices.cuda import Cuda
from pytest_moeperf.worker.trees import map_tensors

ROUNDS, CALLS = 5, 200
# The first is the gate projection of Qwen3-30B-A3B at one token, and the others are Marlin's own benchmark.
WORKLOADS = [(Model(8, 8, 2048, 768), 1), *((Model(8, 2, 4096, 4096), tokens) for tokens in (1, 16, 128, 512))]


def marlin_call(model, tokens):
    case = Case(op="routed_gemm", model=model, format="int4_fp16", tokens=tokens, draws=1)
    kernel, operation = JitGemm(), operation_of(case)
    kernel.device = "cuda"
    kernel.load(operation.weights(case, lambda _: None))
    call = kernel.bind(map_tensors(operation.batches(case)[0], lambda _, tensor: tensor.cuda()))
    call()
    return call


def ours(timer, call):
    return statistics.median(timer.time(call, cold=True)[0] for _ in range(CALLS)) * 1e6


def profiled(timer, call):
    """Our timer makes the calls here too, so that the kernel meets the same cache."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ours(timer, call)
    return statistics.median(event.device_time for event in profile.events() if "Marlin" in event.name)


def row(model, tokens):
    timer, call = Cuda(), marlin_call(model, tokens)
    rounds = [
        (ours(timer, call), do_bench(call, return_mode="median") * 1e3, profiled(timer, call)) for _ in range(ROUNDS)
    ]
    return [model, tokens, *map(statistics.median, zip(*rounds, strict=True))]


if __name__ == "__main__":
    rows = [row(model, tokens) for model, tokens in WORKLOADS]
    print(tabulate(rows, ["shape", "tokens", "ours, µs", "do_bench, µs", "profiler, µs"], floatfmt=".1f"))
    print(f"An empty call takes {ours(Cuda(), lambda: None):.1f} µs on {torch.cuda.get_device_name()}.")
