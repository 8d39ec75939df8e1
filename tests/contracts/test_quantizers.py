"""Our quantizing of activations against the references that vLLM, DeepGEMM and FlashInfer ship."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from pytest_moeperf import Arithmetic
from pytest_moeperf.formats import get_format
from pytest_moeperf.ops.quantizing import quantized

X = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 1, 64)[:, None]
# The largest values saturate. A power of two keeps the order of the multiplications from mattering.
STATIC_SCALE = torch.tensor(2.0**-8)


def scaled(values, scales):
    return values.float() * scales.float().repeat_interleave(X.shape[1] // scales.shape[1], 1)


@pytest.fixture(scope="module")
def our_nvfp4():
    return quantized(X, Arithmetic(activations="nvfp4", static_scales=True), STATIC_SCALE.expand(len(X), 1))


def test_deep_gemms_powers_of_two():
    # To import its package would need a GPU.
    utilities = runpy.run_path(str(Path(find_spec("vllm").origin).parent / "third_party/deep_gemm/utils/math.py"))
    ours = quantized(X, Arithmetic(activations="fp8", group=128, activation_scales="e8m0"))
    assert torch.equal(ours, scaled(*utilities["per_token_cast_to_fp8"](X, use_ue8m0=True)))


def test_vllms_nvfp4(our_nvfp4):
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant

    assert torch.equal(our_nvfp4, scaled(*ref_nvfp4_quant(X, 1 / STATIC_SCALE, 16)) * STATIC_SCALE)


def test_flashinfers_nvfp4(our_nvfp4):
    from flashinfer.trace.templates.quantize import _quantize_fp4_block_scale

    packed, scales = _quantize_fp4_block_scale(X, 16, use_ue8m0=False, global_scale=1 / STATIC_SCALE)
    # Its reference does not clamp a scale, and some torch releases cast an overflow to NaN.
    in_range = X.abs().amax(1) < 448 * 6 * STATIC_SCALE
    theirs = scaled(get_format("nvfp4").values(packed), scales) * STATIC_SCALE
    assert torch.equal(our_nvfp4[in_range], theirs[in_range])


def test_the_mxfp8_of_vllm_and_of_flashinfer():
    from flashinfer.trace.templates.quantize import _quantize_mxfp8_round_up_scale
    from vllm.model_executor.layers.quantization.utils.mxfp8_utils import _mxfp8_e4m3_quantize_torch

    ours = quantized(X, Arithmetic(activations="mxfp8"))
    for codes, exponents in (_mxfp8_e4m3_quantize_torch(X), _quantize_mxfp8_round_up_scale(X)):
        assert torch.equal(ours, scaled(codes, exponents.view(torch.float8_e8m0fnu)))
