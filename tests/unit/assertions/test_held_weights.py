"""Weights as libraries hold them. Each is judged under plain arithmetic, whose tolerance shows any misreading."""

from typing import ClassVar

import pytest
import torch
from gguf import GGMLQuantizationType, dequantize, quantize
from user_layers import E4M3, exponents, fp4, fp8, fused_moe, integers, nibbles, random_layer, swizzle

from pytest_moeperf import Arithmetic, assert_moe_close

HELD = {}


def held(function):
    """It takes one stack of weights, and gives its codes, its keywords, and the weights that they stand for."""
    HELD[function.__name__] = function
    return function


def with_scales(quantized, data=None, scales=None, **keywords):
    codes, own_scales, values = quantized
    return data(codes) if data else codes, {"scale": scales(own_scales) if scales else own_scales, **keywords}, values


def unsigned_int4(codes):
    return nibbles(codes + 8)


def words(codes):
    return unsigned_int4(codes).contiguous().view(torch.int32)


def random_zero_points(w, group):
    return torch.randint(-2, 3, (*w.shape[:2], w.shape[2] // group), generator=torch.Generator().manual_seed(1))


@held
def floats_transposed(w):
    return w.mT.contiguous(), {}, w


@held
def fp8_blocks(w):
    return with_scales(fp8(w, (128, 128)))


@held
def fp8_small_blocks(w):
    return with_scales(fp8(w, (64, 64)))


@held
def fp8_blocks_with_e8m0_scales(w):
    return with_scales(fp8(w, (128, 128), powers=True), scales=lambda scales: scales.to(torch.float8_e8m0fnu))


@held
def fp8_blocks_of_gate_and_of_up(w):
    halves = [fp8(half, (128, 128)) for half in (w.chunk(2, 1) if w.shape[1] > w.shape[2] else [w])]
    return with_scales([torch.cat(parts, 1) for parts in zip(*halves, strict=True)])


@held
def fp8_rows(w):
    return with_scales(fp8(w, (1, w.shape[2])))


@held
def fp8_rows_in_two_dimensions(w):
    return with_scales(fp8(w, (1, w.shape[2])), scales=lambda scales: scales[..., 0])


@held
def fp8_experts(w):
    return with_scales(fp8(w, w.shape[1:]), scales=torch.flatten)


@held
def fp8_gate_and_up(w):
    rows = w.shape[1] // (2 if w.shape[1] > w.shape[2] else 1)
    return with_scales(fp8(w, (rows, w.shape[2])), scales=lambda scales: scales[..., 0])


@held
def mxfp8(w):
    return with_scales(fp8(w, (1, 32), powers=True), scales=exponents)


@held
def int8_rows(w):
    return with_scales(integers(w, (1, w.shape[2]), 127))


@held
def int8_blocks(w):
    return with_scales(integers(w, (64, 64), 127))


@held
def uint8_groups(w):
    return with_scales(integers(w, (1, 64), 127, torch.bfloat16), data=lambda codes: (codes.int() + 128).byte())


@held
def uint8_with_zero_points(w):
    zeros = random_zero_points(w, 64) * 9
    quantized = integers(w, (1, 64), 127, zero_points=zeros)
    return with_scales(quantized, data=lambda codes: (codes.int() + 128).byte(), zp=(zeros + 128).byte())


@held
def int4_in_bytes(w):
    return with_scales(integers(w, (1, 32), 7, torch.bfloat16), data=unsigned_int4)


@held
def int4_in_words_with_fp16_scales(w):
    return with_scales(integers(w, (1, 64), 7, torch.float16), data=words)


@held
def int4_with_zero_points_in_bytes(w):
    zeros = random_zero_points(w, 64)
    return with_scales(integers(w, (1, 64), 7, zero_points=zeros), data=unsigned_int4, zp=unsigned_int4(zeros.mT).mT)


@held
def int4_with_signed_zero_points(w):
    zeros = random_zero_points(w, 64)
    return with_scales(integers(w, (1, 64), 7, zero_points=zeros), data=words, zp=zeros.to(torch.int8))


@held
def signed_int4(w):
    return with_scales(integers(w, (1, 32), 7, torch.bfloat16), data=lambda codes: nibbles(codes & 15).view(torch.int8))


@held
def gptq(w):
    zeros = random_zero_points(w, 32)
    quantized = integers(w, (1, 32), 7, zero_points=zeros)
    return with_scales(quantized, lambda codes: words(codes).mT, lambda scales: scales.mT, zp=words(zeros.mT))


@held
def mxfp4_in_blocks(w):
    return with_scales(fp4(w, 32), lambda codes: codes.unflatten(2, (-1, 16)), exponents)


@held
def mxfp4_with_flat_scales(w):
    return with_scales(fp4(w, 32), scales=lambda scales: exponents(scales).view(-1, 1))


@held
def nvfp4_in_long_words(w):
    quantized = fp4(w, 16, 0.001)
    return with_scales(quantized, lambda c: c.view(torch.int64), lambda s: s.view(torch.int32), global_scale=0.001)


@held
def nvfp4(w):
    factors = torch.linspace(1, 3, len(w)) / 2688
    return with_scales(fp4(w, 16, factors[:, None, None]), global_scale=factors)


@held
def nvfp4_in_its_own_dtype_with_bytes_for_scales(w):
    quantized = fp4(w, 16, 0.001)
    return with_scales(
        quantized, lambda c: c.view(torch.float4_e2m1fn_x2), lambda s: s.view(torch.uint8), global_scale=0.001
    )


@held
def nvfp4_with_a_global_scale_each_for_gate_and_up(w):
    parts = 2 if w.shape[1] > w.shape[2] else 1
    factors = torch.linspace(1, 3, len(w) * parts).view(-1, parts) / 2688
    return with_scales(fp4(w, 16, factors.repeat_interleave(w.shape[1] // parts, 1)[..., None]), global_scale=factors)


def check(hold, hidden=256, width=256, move=lambda tensor: tensor, **more):
    x, w13, w2, mix, ids = random_layer(experts=3, hidden=hidden, width=width)
    (w13, of_w13, inward), (w2, of_w2, down) = hold(w13), hold(w2)
    keywords = {f"{name}_{key}": value for name, own in (("w13", of_w13), ("w2", of_w2)) for key, value in own.items()}
    keywords = {name: move(value) if torch.is_tensor(value) else value for name, value in keywords.items()}
    tensors = map(move, (fused_moe(x, inward, down, mix, ids), x, w13, w2, mix, ids))
    return assert_moe_close(*tensors, **{"arithmetic": Arithmetic(), **keywords, **more})


@pytest.mark.parametrize("hold", HELD.values(), ids=HELD)
@pytest.mark.parametrize(("hidden", "width"), [(256, 256), (192, 192)])
def test_weights_are_read_as_they_are_held(hold, hidden, width):
    assert 0.001 < check(hold, hidden, width) < 0.005


@pytest.mark.parametrize(("hidden", "width"), [(256, 128), (192, 192)])
def test_swizzled_scales(hidden, width):
    def hold(w):
        return with_scales(fp4(w, 16, 0.001), scales=swizzle, global_scale=0.001)

    assert check(hold, hidden, width, swizzled=True) < 0.005


def test_swizzled_scales_that_are_not_declared_are_named():
    def hold(w):
        return with_scales(fp4(w, 16, 0.001), scales=swizzle, global_scale=0.001)

    with pytest.raises(AssertionError, match=r"Cause: .* swizzled in tiles"):
        check(hold, 128, 128)
    with pytest.raises(ValueError, match="need swizzled=True"):
        check(hold, 192, 192)


def test_gguf_is_taken_by_name():
    def hold(w):
        data = quantize(w.float().numpy(), GGMLQuantizationType.Q4_0)
        return torch.from_numpy(data), {}, torch.from_numpy(dequantize(data, GGMLQuantizationType.Q4_0))

    assert check(hold, format="q4_0") < 0.005
    with pytest.raises(AssertionError, match="int8 activations per 32"):
        check(hold, 32, 32, format="q4_0", arithmetic=None, activation="gelu")


@pytest.mark.parametrize(
    ("store", "names"),
    [(torch.Tensor.bfloat16, "'int4' or 'mxfp4'"), (lambda s: exponents(s).view(E4M3), "'mxfp4' or 'nvfp4'")],
)
def test_a_format_is_not_guessed_where_two_fit(store, names):
    def hold(w):
        return with_scales(fp4(w, 32), scales=store)

    with pytest.raises(ValueError, match=f"may be {names}; say which"):
        check(hold)
    assert check(hold, format="mxfp4") < 0.005


@pytest.mark.parametrize(
    ("hold", "keywords", "message"),
    [
        (
            fp8_blocks,
            {"w13_scale": torch.ones(3, 2, 4)},
            r"(?s)w13_scale is \[3, 2, 4\].*\[3, 4, 2\]: fp8_block, per block",
        ),
        (fp8_blocks, {"w2_scale": torch.ones(4, 2, 2)}, r"(?s)w2_scale is \[4, 2, 2\].*\[3\]: fp8_tensor"),
        (fp8_blocks, {"w2_scale": None}, r"w2 in float8_e4m3fn \[3, 256, 256\] needs w2_scale"),
        (fp8_blocks, {"w2_scale": torch.ones(3)}, "w13 is fp8_block and w2 is fp8_tensor"),
        (fp8_blocks, {"format": "int4"}, "is not int4; by the dtypes it can be fp8_block"),
        (fp8_blocks, {"format": "fp9"}, "unknown format 'fp9'"),
        (fp8_blocks, {"w2_zp": torch.zeros(3, 2, 2).int()}, "w2_zp is for integer weights"),
        (int4_in_bytes, {"w2_zp": torch.zeros(3, 9, 8).byte()}, r"must be \[3, 256, 8\], or \[3, 128, 8\] packed"),
        (floats_transposed, {"w2_scale": torch.ones(3)}, "bfloat16, which has no scales"),
        (floats_transposed, {"swizzled": True}, "bfloat16, which has no scales"),
        (fp8_blocks, {"a1_scale": 1.0, "arithmetic": None}, "no use for static scales with fp8 activations per 128"),
        (fp8_rows, {"arithmetic": Arithmetic(activations="fp8", static_scales=True)}, "needs its static scales"),
        (nvfp4, {"w13_global_scale": torch.ones(6)}, r"one number, or \[3\] by expert, or \[3, 2\] for gate and up"),
        (nvfp4, {"a1_scale": 0.0}, "a1_scale must be positive"),
    ],
)
def test_what_does_not_fit_is_told_what_would(hold, keywords, message):
    with pytest.raises(ValueError, match=message):
        check(hold, **keywords)


def test_a_misreading_of_held_weights_gets_its_cause():
    def hold(w):
        codes, scales, _ = integers(w, (1, 32), 7, torch.bfloat16)
        return unsigned_int4(codes), {"scale": scales}, (codes + 1) * scales.repeat_interleave(32, 2)

    with pytest.raises(AssertionError, match="Cause: gate, up and down: the codes are 1 too high"):
        check(hold, 128, 128)


class Elsewhere(torch.Tensor):
    """As on a GPU, its values cannot be mixed with the CPU's. It notes the size of each copy."""

    ALLOWED = (
        "__get__ __getitem__ __len__ contiguous data_ptr detach dim expand flatten is_floating_point numel reshape view"
    )
    ALLOWED += " unflatten"
    copies: ClassVar = []

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.cpu:
            cls.copies.append(arguments[0].numel())
            return arguments[0].as_subclass(torch.Tensor).clone()
        assert function.__name__ in cls.ALLOWED.split()
        return super().__torch_function__(function, types, arguments, keywords)


@pytest.mark.parametrize("hold", HELD.values(), ids=HELD)
def test_weights_leave_their_device_one_expert_at_a_time(hold):
    Elsewhere.copies.clear()
    assert check(hold, move=lambda tensor: tensor.as_subclass(Elsewhere)) == check(hold)
    assert 0 < max(Elsewhere.copies) <= 256 * 256


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this torch has no GPU")
@pytest.mark.parametrize("hold", HELD.values(), ids=HELD)
def test_tensors_on_a_gpu(hold):
    assert check(hold, move=torch.Tensor.cuda) == check(hold)
