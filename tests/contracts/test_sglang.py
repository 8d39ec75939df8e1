import ast
import inspect
import re
import subprocess
import sys
import zipfile
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from pytest_moeperf import Case, Model
from pytest_moeperf.adapters.sglang import marlin as adapters
from pytest_moeperf.adapters.sglang.imports import provide_sgl_kernel
from pytest_moeperf.adapters.shared.marlin import TYPE_IDS

ROUTED = Case(op="routed_gemm", model=Model(3, 2, 384, 256), format="int4_fp16", tokens=5, multiply=True, draws=1)
LAYER = Case(model=ROUTED.model, format="int4", tokens=5, draws=1)


@cache
def wheel(requirement):
    """Releases that cannot be installed beside the current one are only downloaded."""
    folder = Path(sys.prefix, "wheels", requirement)
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, requirement], check=True)
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def old_jit_signature():
    source = wheel("sglang==0.5.10").read(f"{adapters.JIT_MODULES[1].replace('.', '/')}.py")
    (function,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "moe_wna16_marlin_gemm")
    return inspect.Signature([inspect.Parameter(a.arg, inspect.Parameter.POSITIONAL_ONLY) for a in function.args.args])


def test_the_call_binds_to_the_first_jit_release(bound_call, monkeypatch):
    call, signature = {}, old_jit_signature()
    monkeypatch.setattr(
        adapters.JitGemm, "gemm", lambda _: lambda *given: call.update(signature.bind(*given).arguments)
    )
    bound_call(adapters.JitGemm, ROUTED)()
    expected = {"size_m": 5, "size_n": 256, "size_k": 384, "top_k": 2, "moe_block_size": 8, "mul_topk_weights": True}
    expected |= {"is_ep": False, "is_k_full": True, "use_atomic_add": True, "use_fp32_reduce": False}
    assert {name: call[name] for name in expected} == expected
    assert (call["c_or_none"].shape, call["b_scales"].shape) == ((10, 256), (3, 3, 256))
    assert [call[name].dtype for name in ("workspace", "sorted_token_ids", "expert_ids")] == [torch.int32] * 3


def test_the_aot_calls_bind_to_the_schema_in_its_binary(bound_call):
    aot = wheel("sgl-kernel==0.3.21")
    binary = aot.read(next(name for name in aot.namelist() if "sm90/common_ops" in name))
    schema = re.search(rb"moe_wna16_marlin_gemm\(Tensor[^)]*\) *-> *Tensor", binary)[0].decode()
    align_schema = re.search(rb"moe_align_block_size\(Tensor[^)]*\) *-> *\(\)", binary)[0].decode()
    calls, alignments = [], []
    library = torch.library.Library("sgl_kernel", "FRAGMENT")
    library.define(schema)
    library.impl("moe_wna16_marlin_gemm", lambda *given: calls.append(given) or torch.empty(0), "CPU")
    library.define(align_schema)
    library.impl("moe_align_block_size", lambda *given: alignments.append(given), "CPU")
    bound_call(adapters.AotGemm, ROUTED)()
    bound_call(adapters.AotLayer, LAYER)()
    names = [argument.name for argument in torch._C.parse_schema(schema).arguments]
    routed = dict(zip(names, calls[0], strict=True))
    assert [routed[name] for name in ("b_q_type_id", "size_m", "size_n", "size_k")] == [TYPE_IDS[4], 5, 256, 384]
    assert len(calls) == 3
    aligned = dict(zip((each.name for each in torch._C.parse_schema(align_schema).arguments), *alignments, strict=True))
    assert [aligned[name] for name in ("num_experts", "block_size", "pad_sorted_token_ids")] == [4, 8, True]
    assert aligned["sorted_token_ids"] is calls[1][names.index("sorted_token_ids")]


def test_without_sgl_kernel_a_large_batch_is_aligned_by_the_jit_kernel(monkeypatch):
    provide_sgl_kernel(may_be_real=False)
    jit = import_module("sglang.kernels.ops.moe.moe_align")
    call, signature = {}, inspect.signature(jit.moe_align_block_size)
    monkeypatch.setattr(jit, "moe_align_block_size", lambda *given: call.update(signature.bind(*given).arguments))
    import_module("sglang.kernels.ops.moe").moe_align_block_size(
        "ids", 5, 16, "slots", "owners", "length", "sums", True
    )
    assert call == {
        "topk_ids": "ids",
        "num_experts": 5,
        "block_size": 16,
        "sorted_token_ids": "slots",
        "expert_ids": "owners",
        "num_tokens_post_pad": "length",
        "cumsum_buffer": "sums",
        "pad_sorted_token_ids": True,
    }
