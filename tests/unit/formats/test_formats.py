"""Each format's own laws, and its decoding against outside implementations."""

import ml_dtypes
import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from hypothesis import given
from hypothesis import strategies as st

from pytest_moeperf.formats import FORMATS, get_format, nibbles
from pytest_moeperf.formats.base import EncodedRows
from pytest_moeperf.formats.gguf import RARER_GGUF
from pytest_moeperf.formats.matrices import Matrices

seeds = st.integers(0, 2**32)
# NVFP4 takes a global scale too, and has tests of its own.
SELF_CONTAINED = [name for name in FORMATS if name != "nvfp4" and FORMATS[name] not in RARER_GGUF]
every_format = pytest.mark.parametrize("name", SELF_CONTAINED)
# The largest error of quantizing, as a share of the largest weight.
WORST_ERROR = {"int4": 0.51 / 7, "gptq": 0.51 / 7, "int8": 0.51 / 127, "mxfp4": 1 / 3, "fp16": 2**-11, "fp32": 0}
WORST_ERROR |= {"int4_fp16": 0.51 / 7, "int8_k": 0.51 / 127, "int8_k_fp16": 0.55 / 127}
WORST_ERROR |= {"bf16": 2**-8, "int8_absmax": 1.01 / 127, "int4_absmax": 0.53 / 7}
WORST_ERROR |= dict.fromkeys(["fp8_block", "fp8_channel", "fp8_tensor", "mxfp8"], 2**-4) | dict.fromkeys(
    ["int4_minmax", "int4_minmax_k"], 1.06 / 15
)
# A signed scale gives one sign a step less than the other.
WORST_ERROR |= {"q4_0": 1.01 / 8, "q8_0": 0.6 / 127, "q6_k": 1.1 / 32, "iq4_xs": 15 / 127, "gguf_mxfp4": 1 / 3}
WORST_ERROR |= {"q4_k": 1.1 / 15, "q5_k": 1.1 / 31}


def drawn(name, seed=0, style="drawn", rows=128, columns=256):
    return get_format(name).draw(rows, columns, 0.02, style, np.random.default_rng(seed))


def as_numpy(tensor, dtype):
    return tensor.view(torch.uint8).numpy().view(dtype).astype(np.float32)


@every_format
@given(seed=seeds, exponent=st.integers(-8, 8), widths=st.tuples(st.integers(1, 2), st.integers(1, 3)))
def test_quantizing_stays_within_half_a_step(name, seed, exponent, widths):
    shape = [get_format(name).probe_step * width for width in widths]
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    block = get_format(name).quantize(values)
    assert [(t.shape, t.dtype) for t in block if t is not None] == get_format(name).layout(*shape)
    assert (get_format(name).decode(block) - values).abs().max() <= WORST_ERROR[name] * values.abs().max()


@every_format
def test_zeros_quantize_to_zeros(name):
    assert not get_format(name).decode(get_format(name).quantize(torch.zeros(128, 256))).any()


@pytest.mark.parametrize(
    ("name", "style"), [(name, style) for name in SELF_CONTAINED for style in FORMATS[name].styles]
)
def test_drawn_weights_are_finite_and_of_the_size_asked_for(name, style):
    block = drawn(name, style=style, rows=512)
    assert [(t.shape, t.dtype) for t in block if t is not None] == get_format(name).layout(512, 256)
    assert 0.01 < get_format(name).decode(block).square().mean().sqrt() < 0.04


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("int4", 16),
        ("gptq", 16),
        ("mxfp4", 16),
        ("int4_minmax", 16),
        ("int4_absmax", 15),
        ("int8", 256),
        ("int8_absmax", 255),
        ("fp8_block", 254),
        ("mxfp8", 254),
    ],
)
def test_drawing_uses_every_code(name, count):
    data = drawn(name).data
    assert len((nibbles.unpack(data) if count <= 16 else data.view(torch.uint8)).unique()) == count


@pytest.mark.parametrize("name", ["int8_absmax", "int4_absmax", "int4_minmax", "int4_minmax_k"])
@given(seed=seeds)
def test_a_load_time_quantizer_finds_the_same_weights_again(name, seed):
    weight_format, block = get_format(name), drawn(name, seed)
    again = weight_format.quantize(weight_format.decode(block).bfloat16())
    assert torch.equal(again.data, block.data)
    torch.testing.assert_close(weight_format.decode(again), weight_format.decode(block), rtol=1e-6, atol=1e-8)


@given(seed=seeds, rows=st.integers(1, 9), groups=st.integers(1, 5))
def test_int4_is_compressed_tensors_pack_quantized(seed, rows, groups):
    block = drawn("int4", seed, "signed_scales", rows, 32 * groups)
    codes = unpack_from_int32(block.data, 4, torch.Size([rows, 32 * groups]))
    assert torch.equal(get_format("int4").encode(codes.float()), pack_to_int32(codes, 4))
    arguments = QuantizationArgs(num_bits=4, symmetric=True, strategy="group", group_size=32)
    assert torch.equal(get_format("int4").decode(block), dequantize(codes, block.scales.float(), args=arguments))


def test_int4_quantizes_to_a_seventh_of_the_largest_weight():
    block = get_format("int4").quantize(torch.tensor([[-7.0, 7, 0, 1, -1, 2.4, 2.6, 3] * 4]) / 4)
    assert block.scales.tolist() == [[0.25]]
    assert block.data.numpy().view(np.uint32).tolist() == [[0xBBA798F1] * 4]


def test_gptq_packs_along_k_and_keeps_k_outermost():
    matrices, block = Matrices.allocate(get_format("gptq"), 1, 128, 256), drawn("gptq")
    matrices.store(0, slice(0, 128), block)
    codes = unpack_from_int32(matrices.data[0], 4, torch.Size([256, 128]), packed_dim=0)
    assert torch.equal(matrices.decode(0).T, codes * matrices.scales[0].repeat_interleave(128, 0))


@pytest.mark.parametrize(
    ("name", "block_shape"),
    [("fp8_block", (128, 128)), ("fp8_channel", (1, 256)), ("fp8_tensor", (256, 256)), ("mxfp8", (1, 32))],
)
def test_fp8_decodes_as_ml_dtypes_does(name, block_shape):
    block = drawn(name, rows=256)
    scales = as_numpy(block.scales, ml_dtypes.float8_e8m0fnu) if name == "mxfp8" else block.scales.numpy()
    expected = as_numpy(block.data, ml_dtypes.float8_e4m3fn) * np.kron(scales, np.ones(block_shape, np.float32))
    np.testing.assert_array_equal(get_format(name).decode(block), expected)


def test_fp4_decodes_and_rounds_as_ml_dtypes_does():
    fp4, block = get_format("mxfp4"), drawn("mxfp4")
    codes = torch.stack([block.data & 15, block.data >> 4], 2).flatten(1)
    expected = as_numpy(codes, ml_dtypes.float4_e2m1fn) * block.scales.float().numpy().repeat(32, 1)
    np.testing.assert_array_equal(fp4.decode(block), expected)
    assert (block.scales.float().log2() % 1 == 0).all()

    values = torch.arange(-128, 128)[None] / 16
    rounded = fp4.decode(EncodedRows(fp4.encode(values), torch.ones(1, 8)))
    np.testing.assert_array_equal(rounded, values.numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float32))


@given(seed=seeds, exponent=st.integers(-20, 20))
def test_nvfp4_uses_every_code_and_decodes_as_ml_dtypes_does(seed, exponent):
    values = torch.randn(8, 256, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    block, global_scale = get_format("nvfp4").quantize_tensor(values)
    codes = torch.stack([block.data & 15, block.data >> 4], 2).flatten(1)
    expected = as_numpy(codes, ml_dtypes.float4_e2m1fn) * as_numpy(block.scales, ml_dtypes.float8_e4m3fn).repeat(16, 1)
    np.testing.assert_array_equal(get_format("nvfp4").decode(block), expected)
    assert (len(codes.unique()), block.scales.float().max()) == (16, 448)
    assert (torch.from_numpy(expected) * global_scale - values).norm() < 0.11 * values.norm()
