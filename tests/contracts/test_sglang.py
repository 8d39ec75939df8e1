import ast
import inspect
import os
import re
import runpy
import sys
import zipfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest
import torch

from pytest_moeperf import Case, Model
from pytest_moeperf.formats import nibbles
from pytest_moeperf.kernels import sglang as adapters
from pytest_moeperf.kernels.marlin_base import TYPE_IDS
from pytest_moeperf.kernels.marlin_layout import code_bits, repack
from pytest_moeperf.ops import operation_of

ROUTED = Case(op="routed_gemm", model=Model(3, 2, 384, 256), format="int4_fp16", tokens=5, multiply=True, draws=1)
LAYER = Case(model=ROUTED.model, format="int4", tokens=5, draws=1)


def wheel(pattern):
    """Releases that cannot be installed beside the current one are only downloaded."""
    return zipfile.ZipFile(next(Path(os.environ["MOEPERF_WHEELS"]).glob(pattern)))


def bare_package(name, folder):
    package = ModuleType(name)
    package.__path__ = [str(folder)]
    return package


@pytest.fixture(scope="module")
def packer(tmp_path_factory):
    """SGLang's own packer. The packages above it would import CUDA libraries, so they are left empty."""
    root, unpacked = Path(find_spec("sglang").origin).parent, tmp_path_factory.mktemp("aot")
    wheel("sgl_kernel-*").extract("sgl_kernel/scalar_type.py", unpacked)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "sgl_kernel.scalar_type", raising=False)
        patch.setitem(sys.modules, "sgl_kernel", bare_package("sgl_kernel", unpacked / "sgl_kernel"))
        quantization = "sglang.srt.layers.quantization"
        patch.setitem(sys.modules, quantization, bare_package(quantization, root / "srt/layers/quantization"))
        return import_module("sglang.test.test_marlin_utils")


@pytest.mark.parametrize("group", [32, 64, 128, -1])
@pytest.mark.parametrize("name", ["int4", "int4_fp16", "int8_k", "int8_k_fp16"])
def test_weights_and_scales_equal_sglangs(packer, name, group):
    case = Case(op="routed_gemm", model=ROUTED.model, format=name, group=group)
    matrices = operation_of(case).weights(case, lambda _: None).matrices
    bits, data = code_bits(matrices), matrices.data[1]
    codes = nibbles.unpack(data).int() if bits == 4 else data.int() + 128
    packed, scales = repack(matrices, 1)
    assert torch.equal(packed, packer.marlin_weights(codes.T, 384, 256, bits, packer.get_weight_perm(bits)))
    assert torch.equal(scales, packer.marlin_permute_scales(matrices.scales[1].T, 384, 256, group))


def test_type_ids_are_sglangs(tmp_path):
    types = runpy.run_path(wheel("sgl_kernel-*").extract("sgl_kernel/scalar_type.py", tmp_path))["scalar_types"]
    assert {4: types.uint4b8.id, 8: types.uint8b128.id} == TYPE_IDS


def recorded_arguments(bound_call, adapter, case, monkeypatch, signature):
    calls = []
    monkeypatch.setattr(adapter, "gemm", lambda _: lambda *given: calls.append(signature.bind(*given).arguments))
    monkeypatch.setattr(adapters, "jit_align", lambda: None)
    bound_call(adapter, case)()
    return calls


def old_jit_signature():
    source = wheel("sglang-*").read(f"{adapters.JIT_MODULES[1].replace('.', '/')}.py")
    (function,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "moe_wna16_marlin_gemm")
    return inspect.Signature([inspect.Parameter(a.arg, inspect.Parameter.POSITIONAL_ONLY) for a in function.args.args])


@pytest.mark.parametrize(
    "signature", [lambda: inspect.signature(adapters.jit_gemm()), old_jit_signature], ids=["current", "0.5.10"]
)
def test_the_jit_calls_bind(bound_call, monkeypatch, signature):
    (call,) = recorded_arguments(bound_call, adapters.JitGemm, ROUTED, monkeypatch, signature())
    expected = {"size_m": 5, "size_n": 256, "size_k": 384, "top_k": 2, "moe_block_size": 8, "mul_topk_weights": True}
    expected |= {"is_ep": False, "is_k_full": True, "use_atomic_add": True, "use_fp32_reduce": False}
    assert {name: call[name] for name in expected} == expected
    assert (call["c_or_none"].shape, call["b_scales"].shape) == ((10, 256), (3, 3, 256))
    assert [call[name].dtype for name in ("workspace", "sorted_token_ids", "expert_ids")] == [torch.int32] * 3

    first, second = recorded_arguments(bound_call, adapters.JitLayer, LAYER, monkeypatch, signature())
    sizes = [
        [call[name] for name in ("size_m", "size_n", "size_k", "top_k", "mul_topk_weights")] for call in (first, second)
    ]
    assert sizes == [[5, 512, 384, 2, False], [10, 384, 256, 1, True]]


def test_the_aot_calls_bind_to_the_schema_in_its_binary(bound_call):
    aot = wheel("sgl_kernel-*")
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


def test_the_jit_alignment_binds(bound_call, monkeypatch):
    calls, signature = [], inspect.signature(adapters.jit_align())
    monkeypatch.setattr(adapters, "jit_align", lambda: lambda *given: calls.append(signature.bind(*given).arguments))
    monkeypatch.setattr(adapters.JitLayer, "gemm", lambda _: lambda *_: None)
    bound_call(adapters.JitLayer, LAYER)()
    (call,) = calls
    assert [call[name] for name in ("num_experts", "block_size", "pad_sorted_token_ids")] == [4, 8, True]
    sizes = [len(call[name]) for name in ("sorted_token_ids", "expert_ids", "num_tokens_post_pad", "cumsum_buffer")]
    assert sizes == [40, 5, 1, 5]


def test_the_real_kernel_compiles_for_sm_90a_and_takes_our_arguments_up_to_its_device_check(bound_call, monkeypatch):
    arch = import_module("sglang.kernels.jit.utils.arch")
    monkeypatch.setattr(arch, "get_compile_arch", lambda *_: arch.CompileArch(9, 0, "a"))
    monkeypatch.setattr(adapters, "jit_align", lambda: None)
    # One dtype and weight type, since each takes minutes to compile.
    for adapter, case in [
        (adapters.JitLayer, LAYER),
        *(
            (
                adapters.JitGemm,
                Case(op="routed_gemm", model=ROUTED.model, format="int4", tokens=5, draws=1, block=block, group=group),
            )
            for block, group in [(8, 0), (16, 64), (32, 128), (48, -1), (64, 0)]
        ),
    ]:
        with pytest.raises(RuntimeError, match=r"(?i)device.*cpu"):
            bound_call(adapter, case)()

    # The checks before that one are live: the same call with N and K exchanged stops earlier.
    call = bound_call(adapter, case)
    with pytest.raises(RuntimeError, match="Shape mismatch"):
        call.func(*call.args[:20], call.args[21], call.args[20], *call.args[22:])
