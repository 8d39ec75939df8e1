"""The emulator's outputs and counts beside those of a real H100, from Nsight Compute. Needs sglang and `ncu`.

    python benchmarks/emulator_against_gpu.py gpu FOLDER         # on the GPU
    python benchmarks/emulator_against_gpu.py emulator FOLDER    # without one, on the same Triton and nvcc

The second command prints the table. It takes each workload's GEMM kernel, and leaves out any that quantizes.
"""

import argparse
import csv
import re
import subprocess
import sys
from pathlib import Path

import torch
from tabulate import tabulate

from pytest_moeperf import Case, Model, ptx
from pytest_moeperf.adapters.sglang import marlin, triton
from pytest_moeperf.emulation.ptx.counting import CallCounter
from pytest_moeperf.ops import operation_of
from pytest_moeperf.worker.trees import map_tensors

MODEL = Model(8, 2, 1024, 1024)
WORKLOADS = [(marlin.JitGemm, "int4_fp16", tokens) for tokens in (1, 128)]
WORKLOADS += [(triton.Gemm, name, tokens) for name in ("bf16", "int4", "fp8_block") for tokens in (1, 512)]
GEMMS = "Marlin|fused_moe_kernel"
SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_{}.sum"
# Each count is the sum of these metrics.
METRICS = {
    "tensor_flops": [f"sm__ops_path_tensor_src_{kind}.sum" for kind in ("fp16", "bf16_dst_fp32", "fp8")],
    "sectors_read": [SECTORS.format(kind) for kind in ("ld", "atom", "red")],
    "sectors_written": [SECTORS.format(kind) for kind in ("st", "atom", "red")],
    "warp_instructions": ["smsp__inst_executed.sum"],
    "registers": ["launch__registers_per_thread"],
}


def calls(is_emulated):
    """Each workload's call, which has been made once, and its output."""
    for adapter, name, tokens in WORKLOADS:
        case = Case(op="routed_gemm", model=MODEL, format=name, tokens=tokens, draws=1)
        kernel, operation = adapter(), operation_of(case)
        kernel.device, kernel.on_emulator = "cuda", is_emulated
        if is_emulated:
            kernel.use_emulator(ptx.H100)
        kernel.load(operation.weights(case, lambda _: None))
        batch = map_tensors(operation.batches(case)[0], lambda _, tensor: tensor.cuda())
        call = kernel.bind(batch)
        call()
        yield call, batch.out


def profiled_calls(folder):
    outputs = []
    for call, out in calls(is_emulated=False):
        with torch.cuda.profiler.profile():
            call()
        outputs.append(out.cpu())
    torch.save(outputs, folder / "outputs.pt")


def on_the_gpu(folder):
    folder.mkdir(parents=True, exist_ok=True)
    metrics = ",".join(metric for parts in METRICS.values() for metric in parts)
    options = ["--profile-from-start=off", "--clock-control=none", "--csv", "--page=raw", "--print-units=base"]
    options += [f"--kernel-name=regex:{GEMMS}", f"--metrics={metrics}", f"--log-file={folder / 'ncu.csv'}"]
    subprocess.run(["ncu", *options, sys.executable, __file__, "profiled", folder], check=True)


def add_proxy_fences():
    """Triton 3.6 leaves one out between `cp.async` and `wgmma`, which the emulator rejects."""
    load = ptx.PtxKernel.__init__

    def with_fences(kernel, text, *rest):
        if "wgmma" in text and "fence.proxy.async" not in text:
            text = re.sub(r"cp\.async\.wait_group[^;]*;", r"\g<0> fence.proxy.async;", text)
        load(kernel, text, *rest)

    ptx.PtxKernel.__init__ = with_fences


def on_the_emulator(folder):
    ptx.pretend(ptx.H100)
    add_proxy_fences()
    lines = [line for line in (folder / "ncu.csv").read_text().splitlines() if line.startswith('"')]
    # The first row has the units.
    launches, outputs, rows = list(csv.DictReader(lines))[1:], torch.load(folder / "outputs.pt"), []
    workloads = zip(WORKLOADS, calls(is_emulated=True), launches, outputs, strict=True)
    for (adapter, name, tokens), (call, out), launch, real in workloads:
        counter = CallCounter()
        counter.call(call)
        counts = max(counter.counts().kernels.values(), key=lambda counts: counts.tensor_flops)
        pairs = [
            f"{getattr(counts, count):,} / {sum(int(launch[metric].replace(',', '')) for metric in parts):,}"
            for count, parts in METRICS.items()
        ]
        difference = (out.cpu().double() - real.double()).norm() / real.double().norm()
        same_bits = (out.cpu() == real).double().mean()
        rows.append([adapter.name, name, tokens, f"{same_bits:.2%}", f"{difference:.1e}", *pairs])
    print("Counts are the emulator's / the GPU's.")
    print(tabulate(rows, ["kernel", "format", "tokens", "equal outputs", "difference, L2", *METRICS]))


if __name__ == "__main__":
    steps = {"gpu": on_the_gpu, "emulator": on_the_emulator, "profiled": profiled_calls}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    steps[options.step](options.folder)
