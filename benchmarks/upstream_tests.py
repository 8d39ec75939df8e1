"""Eight MoE tests of vLLM, SGLang and FlashInfer: their shapes, inputs, references and tolerances.

These are facts about those tests, as read at the commits named below. None of their code is here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from stepwise_layer import Arithmetic, Layer, Quantizer, Weights, scaled
from user_layers import E2M1, E4M3, fp8, nibbles, swizzle

NVFP4_RANGE = 448 * 6
FP8, NVFP4 = Quantizer(128), Quantizer(16, global_scale=1)

# The kernels. Triton's multiplies by the routing weight before it rounds.
TRITON = Arithmetic(("gate_up", "silu", "activation", "slot"))
TRITON_INT4 = Arithmetic(("weights", *TRITON.in_bf16))
SGLANG_TRITON = Arithmetic(("gate_up", "activation", "slot"))
VLLM_CUTLASS = Arithmetic(("gate_up", "activation", "down", "mix", "slot"), NVFP4, NVFP4)
FLASHINFER_CUTLASS = Arithmetic(("gate_up", "activation", "down"), NVFP4, NVFP4)
TRTLLM_GEN = Arithmetic(("down", "mix"))

# The references, most of which are torch's own operations in bf16.
BF16_MATMULS = Arithmetic(("weights", "operands", "gate_up", "silu", "activation", "down"))
ALL_IN_BF16 = Arithmetic((*BF16_MATMULS.in_bf16, "mix", "slot"))
BLOCK_FP8_MATMULS = Arithmetic(("gate_up", "silu", "activation", "down", "mix", "slot"), FP8, FP8)


class Shape(NamedTuple):
    tokens: int
    intermediate: int
    hidden: int
    experts: int
    top_k: int
    has_quantized_x: bool = False


@dataclass(frozen=True)
class Trial:
    """One run of a test."""

    layer: Layer
    kernel: Arithmetic
    reference: torch.Tensor
    arguments: dict
    """What the test has at hand for `assert_moe_close`, besides the weights."""


@dataclass(frozen=True)
class UpstreamTest:
    name: str
    source: str
    format: str
    shapes: list[Shape]
    weights: Callable
    """From [E, N, K] and a name to the `Weights`, and to the same as arguments of `assert_moe_close`."""
    trial: Callable
    accepts: Callable
    """The test's own check of an output against its reference."""


def normal(size, deviation=1):
    return torch.randn(size).bfloat16() * deviation


def bf16_weights(size, name, deviation):
    values = normal(size, deviation)
    return Weights(values), {name: values}


def int4_weights(size, name, group=64):
    """Each group spans its own range, with a zero point."""
    groups = normal(size, 0.1).unflatten(2, (-1, group))
    low, high = groups.aminmax(dim=3)
    scales = (high - low) / 15
    zeros = (low / scales).abs().round().clamp(0, 15)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15).flatten(2)
    given = {name: nibbles(codes.int()), f"{name}_scale": scales, f"{name}_zp": nibbles(zeros.int().mT).mT}
    return Weights(codes - 8, scales.float(), zero_points=zeros.float() - 8), given


def block_fp8_weights(name, codes, scales):
    return Weights(codes, scales.repeat_interleave(128, 1)), {name: codes, f"{name}_scale": scales}


def quantized_fp8_weights(size, name):
    codes, scales, _ = fp8(normal(size, 1 / 15), (128, 128))
    return block_fp8_weights(name, codes, scales)


def uniform_fp8_weights(size, name):
    experts, rows, columns = size
    codes = torch.empty(size).uniform_(-448, 448).to(E4M3)
    return block_fp8_weights(name, codes, torch.rand(experts, rows // 128, columns // 128) / 100)


def packed_e2m1(values):
    return nibbles(torch.bucketize(values.abs(), E2M1[:8], out_int32=True) + 8 * (values < 0))


def nvfp4_weights(size, name, deviation=None, up_first=False):
    """The default deviation keeps the size of the input."""
    codes, scales, global_scales = [], [], []
    for _ in range(size[0]):
        matrix = normal(size[1:], deviation or size[2] ** -0.5).float()
        global_scales.append(float(matrix.abs().max()) / NVFP4_RANGE)
        own_codes, own_scales = Quantizer(16, global_scales[-1]).encode(matrix)
        codes.append(own_codes.bfloat16())
        scales.append(own_scales)
    weights = Weights(torch.stack(codes), torch.stack(scales), torch.tensor(global_scales))
    shift = size[1] // 2 if up_first and name == "w13" else 0
    return weights, {
        name: torch.stack([packed_e2m1(own.float()) for own in codes]).roll(shift, 1),
        f"{name}_scale": swizzle(weights.scales.roll(shift, 1).to(E4M3)),
        f"{name}_global_scale": weights.global_scales,
        "swizzled": True,
        "w13_order": "up_gate" if up_first else "gate_up",
    }


def softmax_layer(shape, w13, w2, deviation=0.1, logit_deviation=1):
    mix, ids = normal((shape.tokens, shape.experts), logit_deviation).float().softmax(1).topk(shape.top_k)
    return Layer(normal((shape.tokens, shape.hidden), deviation), w13, w2, mix, ids)


def plain_trial(shape, w13, w2, kernel, reference, **deviations):
    layer = softmax_layer(shape, w13, w2, **deviations)
    return Trial(layer, kernel, layer.run(reference).bfloat16(), {"x": layer.x})


def vllm_nvfp4_trial(shape, w13, w2):
    """The reference quantizes only the input, and with another global scale than the kernel's."""
    layer = softmax_layer(shape, w13, w2)
    reference = layer.run(replace(BF16_MATMULS, first=Quantizer(16, float(layer.x.max()) / NVFP4_RANGE)))
    ones = torch.ones(shape.experts)
    return Trial(layer, VLLM_CUTLASS, reference.bfloat16(), {"x": layer.x, "a1_scale": ones, "a2_scale": ones})


def with_nvfp4_input(layer, global_scale):
    codes, scales = Quantizer(16, global_scale).encode(layer.x.float())
    given = {"x": packed_e2m1(codes), "x_scale": swizzle(scales.to(E4M3)[None])[0], "x_swizzled": True}
    return replace(layer, x=scaled(codes, scales * global_scale)), given


def flashinfer_cutlass_trial(shape, w13, w2):
    layer = softmax_layer(shape, w13, w2, deviation=1)
    layer = replace(layer, mix=layer.mix / layer.mix.sum(1, keepdim=True))
    reference = layer.run(replace(ALL_IN_BF16, first=NVFP4, second=NVFP4)).bfloat16()
    kernel, given = FLASHINFER_CUTLASS, {"x": layer.x}
    if shape.has_quantized_x:
        kernel, (layer, given) = replace(kernel, first=None), with_nvfp4_input(layer, 1)
    return Trial(layer, kernel, reference, given | {"a1_scale": 1, "a2_scale": 1})


def trtllm_gen_trial(shape, w13, w2):
    """The largest logits are the routing weights. Both global scales are calibrated on the batch itself."""
    mix, ids = normal((shape.tokens, shape.experts)).float().topk(shape.top_k)
    x = normal((shape.tokens, shape.hidden), 2)
    a1_scale = float(x.abs().max()) / NVFP4_RANGE
    layer, given = with_nvfp4_input(Layer(x, w13, w2, mix, ids), a1_scale)
    a2_scale = max(float(values.abs().max().bfloat16()) for *_, values in layer.activations()) / NVFP4_RANGE
    second = Quantizer(16, a2_scale)
    reference = layer.run(Arithmetic(("activation",), second=second))
    return Trial(
        layer, replace(TRTLLM_GEN, second=second), reference, given | {"a1_scale": a1_scale, "a2_scale": a2_scale}
    )


def all_close(output, reference, atol, rtol):
    return bool(output.isclose(reference, atol=atol, rtol=rtol).all())


def reference_close(output, reference, tolerance, share=1):
    """These tests give the reference first, so the relative tolerance is of the output."""
    is_close = reference.isclose(output.to(reference.dtype), **tolerance)
    return bool(output.isfinite().all() and is_close.double().mean() >= share)


def mean_close(output, reference, limit):
    return bool((output.float() - reference.float()).abs().mean() / reference.float().abs().mean() < limit)


TESTS = [
    UpstreamTest(
        "vllm-bf16",
        "vLLM 004302a, tests/kernels/moe/test_moe.py, test_fused_moe",
        "bf16",
        [Shape(1, 128, 128, 8, 2), Shape(1, 128, 128, 192, 6), Shape(33, 2048, 128, 8, 2)],
        partial(bf16_weights, deviation=0.1),
        partial(plain_trial, kernel=TRITON, reference=BF16_MATMULS),
        partial(all_close, atol=0.02, rtol=0),
    ),
    UpstreamTest(
        "vllm-int4",
        "vLLM 004302a, tests/kernels/moe/test_moe.py, test_fused_moe_wn16",
        "int4",
        [Shape(1, 128, 128, 8, 2), Shape(32, 2048, 128, 8, 6)],
        int4_weights,
        partial(plain_trial, kernel=TRITON_INT4, reference=BF16_MATMULS),
        partial(all_close, atol=0.02, rtol=0),
    ),
    UpstreamTest(
        "vllm-fp8",
        "vLLM 019d078, tests/kernels/moe/test_block_fp8.py, test_w8a8_block_fp8_fused_moe",
        "fp8_block",
        [Shape(1, 128, 128, 8, 2), Shape(83, 512, 512, 8, 2), Shape(2048, 128, 128, 2, 1)],
        quantized_fp8_weights,
        partial(plain_trial, kernel=replace(TRITON, first=FP8, second=FP8), reference=BLOCK_FP8_MATMULS),
        partial(all_close, atol=0.035, rtol=0.035),
    ),
    UpstreamTest(
        "vllm-nvfp4",
        "vLLM 04f87a2, tests/kernels/moe/test_nvfp4_moe.py, test_cutlass_fp4_moe_no_graph",
        "nvfp4",
        [Shape(2, 1024, 1024, 40, 1), Shape(2, 1024, 1024, 40, 6), Shape(64, 1024, 1024, 40, 6)],
        partial(nvfp4_weights, deviation=1 / 15),
        vllm_nvfp4_trial,
        partial(reference_close, tolerance={"atol": 0.1, "rtol": 0.1}),
    ),
    UpstreamTest(
        "sglang-bf16",
        "SGLang 0248852, test/registered/moe/test_fused_moe.py, test_various_configurations",
        "bf16",
        [Shape(1, 128, 128, 8, 2), Shape(33, 128, 511, 8, 2), Shape(222, 128, 128, 64, 6)],
        partial(bf16_weights, deviation=0.01),
        partial(plain_trial, kernel=SGLANG_TRITON, reference=ALL_IN_BF16, deviation=0.01, logit_deviation=0.01),
        partial(all_close, atol=0.01, rtol=0.1),
    ),
    UpstreamTest(
        "sglang-fp8",
        "SGLang 078e5e2, test/manual/quant/test_block_fp8.py, test_w8a8_block_fp8_fused_moe",
        "fp8_block",
        [Shape(1, 128, 256, 8, 2), Shape(33, 1024, 256, 8, 2), Shape(222, 128, 256, 24, 6)],
        uniform_fp8_weights,
        partial(plain_trial, kernel=replace(SGLANG_TRITON, first=FP8, second=FP8), reference=BLOCK_FP8_MATMULS),
        partial(mean_close, limit=0.02),
    ),
    UpstreamTest(
        "flashinfer-cutlass",
        "FlashInfer fb28d72, tests/moe/test_trtllm_cutlass_fused_moe.py, test_moe_nvfp4",
        "nvfp4",
        [Shape(1, 128, 128, 2, 2), Shape(1, 128, 128, 2, 2, has_quantized_x=True)],
        partial(nvfp4_weights, deviation=0.1, up_first=True),
        flashinfer_cutlass_trial,
        partial(reference_close, tolerance={"atol": 0.2, "rtol": 0.2}),
    ),
    UpstreamTest(
        "flashinfer-trtllm",
        "FlashInfer fb28d72, tests/moe/test_trtllm_gen_fused_moe.py, test_topk_routing",
        "nvfp4",
        [Shape(8, 512, 1024, 16, 2, has_quantized_x=True), Shape(128, 512, 1024, 16, 2, has_quantized_x=True)],
        partial(nvfp4_weights, up_first=True),
        trtllm_gen_trial,
        partial(reference_close, tolerance={"atol": 0.1, "rtol": 0.85}, share=0.92),
    ),
]
