"""Our GPU timer against triton's `do_bench`, on the same Marlin call with a cold cache. Needs a GPU and sglang."""

import statistics

from triton.testing import do_bench

from pytest_moeperf import Case, Model
from pytest_moeperf.adapters.sglang.marlin import JitGemm
from pytest_moeperf.core.units import show_time
from pytest_moeperf.ops import operation_of
from pytest_moeperf.worker.devices.cuda import Cuda
from pytest_moeperf.worker.trees import map_tensors

TURNS = 5


def ratio(tokens):
    case = Case(op="routed_gemm", model=Model(8, 2, 4096, 4096), format="int4_fp16", tokens=tokens, block=64, draws=1)
    kernel, operation = JitGemm(), operation_of(case)
    kernel.device = "cuda"
    kernel.load(operation.weights(case, lambda _: None))
    call = kernel.bind(map_tensors(operation.batches(case)[0], lambda _, tensor: tensor.cuda()))
    call()
    timer = Cuda()
    turns = [
        (
            statistics.median(timer.time(call, cold=True)[0] for _ in range(500)),
            do_bench(call, return_mode="median") / 1e3,
        )
        for _ in range(TURNS)
    ]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return f"{tokens} tokens: ours {show_time(ours)}, do_bench {show_time(theirs)}, ratio {ours / theirs:.3f}"


if __name__ == "__main__":
    print(*map(ratio, [16, 128, 512]), sep="\n")
