"""Whether real kernels have the padding on the emulator that their routing implies, and what counting costs.

Marlin pads each expert's slots to its block size, and FlashInfer each group's rows to its tile of 128. The padded rows
are worked out here from the batch alone. The cost is the median time of a counted call over that of a plain one,
interleaved.
"""

import statistics
import sys
import time

import torch
from tabulate import tabulate

from pytest_moeperf import Case, Model, ptx
from pytest_moeperf.emulation.ptx.counting import CallCounter
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.ops import operation_of
from pytest_moeperf.worker.trees import map_tensors

FLASHINFER_TILE, ROUNDS = 128, 7
# These are the shapes of the two libraries' own benchmarks.
MARLIN = {"op": "routed_gemm", "model": Model(8, 2, 4096, 4096), "format": "int4_fp16"}
GROUPED = {"op": "grouped_gemm", "model": Model(4, 1, 7168, 4096), "format": "nvfp4"}
PADDED = [
    *(
        ("sglang.marlin_jit", Case(**MARLIN, tokens=tokens, block=block))
        for tokens in (1, 16, 128)
        for block in (8, 64)
    ),
    *(("flashinfer.nvfp4", Case(**GROUPED, tokens=rows)) for rows in (8, 64, 128, 256)),
]
SMALL = Model(8, 2, 1024, 512)
TIMED = [
    ("sglang.marlin_jit", Case(**MARLIN, tokens=16, block=8)),
    ("flashinfer.nvfp4", Case(**GROUPED, tokens=64)),
    # Its int4 kernel loads single bytes from far apart, which is the most work to count.
    *(("vllm.triton", Case(model=SMALL, format=name, tokens=32)) for name in ("bf16", "fp8_block", "int4")),
]


def bound(name, case):
    """Returns a call that has run once, and its batch."""
    case, operation = case.planned(draws=1), operation_of(case)
    (adapter,) = (spec.adapter for spec in select([name]) if spec.adapter.operation == case.op)
    ptx.pretend(adapter.emulated_card)
    kernel = adapter()
    kernel.device, kernel.on_emulator = "cuda", True
    kernel.use_emulator(adapter.emulated_card)
    kernel.load(operation.weights(case, lambda _: None))
    (batch,) = operation.batches(case)
    on_gpu = map_tensors(batch, lambda name, tensor: tensor.to("cuda", kernel.input_dtypes.get(name.strip("."))))
    call = kernel.bind(on_gpu)
    call()
    return call, batch


def padding(name, case):
    call, batch = bound(name, case)
    counter = CallCounter()
    counter.call(call)
    executed = sum(counts.tensor_flops for counts in counter.counts().kernels.values())
    rows, tile = (batch.ids.flatten().bincount(), case.block) if case.block else (batch.masked_m, FLASHINFER_TILE)
    padded, per_row = int((rows + -rows % tile).sum()), 2 * case.hidden * case.intermediate
    useful = f"{int(rows.sum()) * per_row / executed:.1%}"
    return [name, case.tokens, tile, int(rows.sum()), padded, executed / per_row, useful]


def cost(name, case):
    call, _ = bound(name, case)
    ratios = [seconds(lambda: CallCounter().call(call)) / seconds(call) for _ in range(ROUNDS)]
    return [name, case.format, statistics.median(ratios), min(ratios), max(ratios)]


def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    lines = [padding(*pair) for pair in PADDED]
    print(tabulate(lines, ["kernel", "tokens", "tile", "rows", "padded rows", "counted rows", "useful FLOPs"]))
    costs = [cost(*pair) for pair in TIMED]
    print(tabulate(costs, ["kernel", "format", "counted over plain", "least", "most"], floatfmt=".2f"))
    sys.exit(any(implied != counted for *_, implied, counted, _ in lines))
