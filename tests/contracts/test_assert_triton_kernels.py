"""vLLM's Triton kernels, run on the emulator with weights from vLLM's own quantizers, through `assert_moe_close`.

Each kernel also runs with a small mistake in what it is given, which must fail.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import pytest
import torch
from user_layers import E2M1, E4M3, nibbles, random_layer, silu_and_mul

from pytest_moeperf import assert_moe_close, ptx
from pytest_moeperf.adapters.shared.marlin_layout import align_blocks
from pytest_moeperf.adapters.vllm.emulated import emulate_vllm
from pytest_moeperf.adapters.vllm.triton import PACKAGE

QUANTIZERS = "vllm.model_executor.layers.quantization.utils"


def start_emulator():
    ptx.pretend(ptx.H100)
    emulate_vllm()


@pytest.fixture(scope="module")
def emulated():
    """Pretending to have a GPU cannot be undone, so the kernels have a process of their own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_emulator) as process:
        yield lambda *call: process.submit(*call).result()


def layer_on_gpu(**sizes):
    return [tensor.cuda() for tensor in random_layer(**sizes)]


def by_expert(quantize, weights):
    return [torch.stack(parts) for parts in zip(*map(quantize, weights), strict=True)]


def scaled(values, index, factor):
    values = values.clone()
    values[index] *= factor
    return values


def fused_experts(*tensors, config=None, **settings):
    quant_config = config and getattr(import_module(f"{PACKAGE}.config"), config)(**settings)
    return import_module(f"{PACKAGE}.fused_moe").fused_experts(*tensors, quant_config=quant_config)


def bf16():
    """The mistake is one routing weight that is 10% too large."""
    x, w13, w2, mix, ids = layer = layer_on_gpu()
    return fused_experts(*layer), fused_experts(x, w13, w2, scaled(mix, (7, 0), 1.1), ids), layer, {}


def block_fp8():
    """The mistake is one block's scale, doubled."""
    x, w13, w2, mix, ids = layer_on_gpu()
    quantize = import_module("vllm.utils.deep_gemm").per_block_cast_to_fp8
    (w13, w13_scale), (w2, w2_scale) = by_expert(quantize, w13), by_expert(quantize, w2)
    layer, settings = (x, w13, w2, mix, ids), {"config": "fp8_w8a8_moe_quant_config", "block_shape": [128, 128]}
    correct, wrong = (
        fused_experts(*layer, w1_scale=scales, w2_scale=w2_scale, **settings)
        for scales in (w13_scale, scaled(w13_scale, (3, 1, 1), 2))
    )
    return correct, wrong, layer, {"w13_scale": w13_scale, "w2_scale": w2_scale}


def int4_with_zero_points():
    """The mistake is one zero point that is off by one."""
    uint4 = import_module("vllm.scalar_type").scalar_types.uint4

    def quantize(matrix):
        _, codes, scales, zeros = import_module(f"{QUANTIZERS}.quant_utils").quantize_weights(matrix.T, uint4, 64, True)
        return nibbles(codes.T), scales.T, nibbles(zeros).T

    x, w13, w2, mix, ids = layer_on_gpu()
    (w13, w13_scale, w13_zp), (w2, w2_scale, w2_zp) = by_expert(quantize, w13), by_expert(quantize, w2)
    layer, wrong_zp = (x, w13, w2, mix, ids), w2_zp.clone()
    wrong_zp[3, 20, 1] ^= 1
    settings = {"config": "int4_w4a16_moe_quant_config", "block_shape": [0, 64], "w1_scale": w13_scale, "w1_zp": w13_zp}
    correct, wrong = (fused_experts(*layer, w2_scale=w2_scale, w2_zp=zeros, **settings) for zeros in (w2_zp, wrong_zp))
    return correct, wrong, layer, {"w13_scale": w13_scale, "w2_scale": w2_scale, "w13_zp": w13_zp, "w2_zp": w2_zp}


def nvfp4_emulation():
    """This W4A4 kernel has no adapter. The mistake is one expert's global scale, doubled."""
    nvfp4 = import_module(f"{QUANTIZERS}.nvfp4_emulation_utils")
    gemm = import_module(f"{PACKAGE}.experts.nvfp4_emulation_moe").invoke_fused_moe_nvfp4_emulation_kernel
    config = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    compute_type = import_module("triton.language").bfloat16

    def quantize(matrix):
        global_scale = matrix.float().abs().max() / (448 * 6)
        values, scales = nvfp4.ref_nvfp4_quant(matrix, 1 / global_scale, 16)
        return nibbles((values[..., None] == E2M1.cuda()).byte().argmax(-1)), scales.to(E4M3), global_scale

    def project(rows, input_scale, codes, scales, global_scales, mix):
        out = rows.new_empty(*ids.shape, codes.shape[1])
        rows = nvfp4.ref_nvfp4_quant_dequant(rows, 1 / input_scale, 16)
        blocks = align_blocks(ids, len(codes), config["BLOCK_SIZE_M"])
        routing = (mix, *blocks, mix is not None, ids.numel() // len(rows))
        gemm(rows, codes, out, scales, 1 / input_scale, global_scales, *routing, config, compute_type)
        return out

    x, w13, w2, mix, ids = layer_on_gpu(width=192)
    (w13, w13_scale, w13_global), (w2, w2_scale, w2_global) = by_expert(quantize, w13), by_expert(quantize, w2)
    a1_scale = x.float().abs().max() / (448 * 6)
    activation = silu_and_mul(project(x, a1_scale, w13, w13_scale, w13_global, None)).flatten(0, 1)
    a2_scale = activation.float().abs().max() / (448 * 6)
    correct, wrong = (
        project(activation, a2_scale, w2, w2_scale, global_scales, mix).sum(1)
        for global_scales in (w2_global, scaled(w2_global, 3, 2))
    )
    # The scales are given as Blackwell's kernels take them.
    swizzle = import_module(f"{QUANTIZERS}.nvfp4_utils").swizzle_blockscale
    keywords = {"w13_scale": swizzle(w13_scale), "w2_scale": swizzle(w2_scale), "swizzled": True}
    keywords |= {"w13_global_scale": w13_global, "w2_global_scale": w2_global}
    keywords |= {"a1_scale": a1_scale, "a2_scale": a2_scale}
    return correct, wrong, (x, w13, w2, mix, ids), keywords


def judge(kernel):
    correct, wrong, layer, keywords = kernel()
    assert correct.is_cuda
    assert_moe_close(correct, *layer, **keywords)
    try:
        assert_moe_close(wrong, *layer, **keywords)
    except AssertionError as failure:
        return str(failure)
    return "the mistake passed"


@pytest.mark.parametrize("kernel", [bf16, block_fp8, int4_with_zero_points, nvfp4_emulation])
def test_it_passes_and_a_small_mistake_fails(emulated, kernel):
    assert "wrong result" in emulated(judge, kernel)
