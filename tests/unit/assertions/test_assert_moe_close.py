import subprocess
import sys
from enum import Enum
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from user_layers import E4M3, exponents, fp4, fp8, fused_moe, integers, random_layer, silu_and_mul, swizzle

from pytest_moeperf import Arithmetic, assert_moe_close
from pytest_moeperf.ops import diagnosis


def in_fp8(values, group=128):
    return fp8(values, (1, group))[2] if len(values) else values


def in_static_fp8(scale):
    return lambda rows: (rows / scale).clamp(-448, 448).to(E4M3).float() * scale


def failure(*arguments, **keywords):
    with pytest.raises(AssertionError) as raised:
        assert_moe_close(*arguments, **keywords)
    return str(raised.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [1, 33])
def test_the_tolerance_follows_the_dtype(dtype, tokens):
    layer = random_layer(dtype=dtype, tokens=tokens)
    output, epsilon = fused_moe(*layer), max(torch.finfo(dtype).eps, 1e-5)
    assert 0 < assert_moe_close(output, *layer) < epsilon
    assert "systematic gain, upwards" in failure(output * (1 + 4 * epsilon), *layer)


def test_a_failure_has_the_numbers_the_place_and_the_cause():
    x, w13, w2, mix, ids = layer = random_layer(tokens=24)
    message = failure(fused_moe(x, w13, w2, mix * (ids != 3), ids), *layer)
    assert "kernel error" in message
    assert "the tokens of expert 3" in message
    assert message.endswith("Cause: expert 3 is left out")


def test_a_large_layer_gets_the_causes_that_are_quick_to_find(monkeypatch):
    monkeypatch.setattr(diagnosis, "MOST_WEIGHTS", 1000)
    layer = random_layer()
    swapped = fused_moe(*layer, activate=lambda both: silu_and_mul(both.roll(128, 1)))
    assert failure(swapped, *layer).endswith("Cause: gate and up are swapped")


def test_another_recipe_is_named_and_then_passes():
    layer = random_layer()
    output = fused_moe(*layer, first=in_fp8, second=in_fp8)
    message = failure(output, *layer)
    assert "Cause: the kernel has fp8 activations per 128, and is correct for that" in message
    assert assert_moe_close(output, *layer, arithmetic=eval(message.rpartition(" is ")[2])) > 0.02


def test_a_small_bug_is_not_taken_for_a_coarser_recipe():
    x, w13, w2, mix, ids = layer = random_layer()
    noise = 1 + 0.04 * torch.randn(w2.shape, generator=torch.Generator().manual_seed(1))
    output = fused_moe(x, w13, w2 * noise, mix, ids)
    assert_moe_close(output, *layer, arithmetic=Arithmetic(activations="fp8"))
    assert "Cause" not in failure(output, *layer)


def test_block_fp8_has_fp8_activations_by_default():
    x, w13, w2, mix, ids = random_layer()
    (w13, w13_scale, inward), (w2, w2_scale, down) = fp8(w13, (128, 128)), fp8(w2, (128, 128))
    output = fused_moe(x, inward, down, mix, ids, first=in_fp8, second=in_fp8)
    layer, scales = (x, w13, w2, mix, ids), {"w13_scale": w13_scale, "w2_scale": w2_scale}
    assert assert_moe_close(output, *layer, **scales) > 0.02
    message = failure(output * 1.2, *layer, **scales)
    assert "declared arithmetic: fp8 activations per 128" in message
    assert "Weights: fp8_block, with scales per block of 128 x 128" in message


def nvfp4_layer(activate=silu_and_mul):
    x, w13, w2, mix, ids = random_layer(tokens=24)
    (w13, w13_scale, inward), (w2, w2_scale, down) = fp4(w13, 16, 0.001), fp4(w2, 16, 0.001)
    keywords = {"w13_scale": w13_scale, "w2_scale": w2_scale, "w13_global_scale": 0.001, "w2_global_scale": 0.001}
    keywords |= {"a1_scale": 0.002, "a2_scale": torch.full((5,), 0.01)}
    first, second = (lambda rows: fp4(rows, 16, 0.002)[2]), (lambda rows: fp4(rows, 16, 0.01)[2])
    return fused_moe(x, inward, down, mix, ids, activate, first, second), x, (w13, w2, mix, ids), keywords


@pytest.mark.parametrize("swizzled", [False, True])
def test_a_quantized_input_takes_its_noise_out_of_the_tolerance(swizzled):
    output, x, rest, keywords = nvfp4_layer()
    codes, scales, _ = fp4(x, 16, 0.002)
    given = {"x_scale": swizzle(scales[None])[0] if swizzled else scales, "x_swizzled": swizzled}
    assert assert_moe_close(output, codes, *rest, **keywords, **given) < 0.1
    assert assert_moe_close(output, x, *rest, **keywords) > 0.15
    noisy = output + 0.12 * output.roll(1, 1)
    assert_moe_close(noisy, x, *rest, **keywords)
    assert "all tokens" in failure(noisy, codes, *rest, **keywords, **given)


@pytest.mark.parametrize("kind", ["groups", "rows", "static", "mxfp8", "mxfp4", "int8"])
def test_inputs_are_read_as_they_are_quantized(kind):
    x, *rest = random_layer()
    codes, scales, values = {
        "groups": partial(fp8, x, (1, 128)),
        "rows": partial(fp8, x, (1, 256)),
        "static": partial(fp8, x, x.shape),
        "mxfp8": partial(fp8, x, (1, 32), powers=True),
        "mxfp4": partial(fp4, x, 32),
        "int8": partial(integers, x, (1, 256), 127),
    }[kind]()
    given = {"a1_scale" if kind == "static" else "x_scale": exponents(scales) if "mx" in kind else scales}
    assert assert_moe_close(fused_moe(values, *rest).bfloat16(), codes, *rest, **given) < 0.003


def test_a_static_scale_that_leaves_nothing_to_judge_does_not_pass():
    output, x, rest, keywords = nvfp4_layer()
    with pytest.raises(ValueError, match=r"(?s)nothing can be judged.*give 1 / g"):
        assert_moe_close(output, x, *rest, **keywords | {"a1_scale": 500.0})


def test_w4a4_without_its_scales_is_told_to_give_them():
    output, x, rest, keywords = nvfp4_layer()
    assert "give a1_scale and a2_scale" in failure(output, x, *rest, **keywords | {"a1_scale": None, "a2_scale": None})


@pytest.mark.parametrize("tokens", [8, 64])
def test_a_kernel_that_rounds_as_declared_may_add_little_to_that(tokens):
    layer, recipe = random_layer(tokens=tokens), Arithmetic(activations="fp8", group=128)
    in_powers_of_two = lambda rows: fp8(rows, (1, 128), powers=True)[2]  # noqa: E731
    for first, second in ((in_powers_of_two, in_powers_of_two), (in_fp8, in_powers_of_two), (in_fp8, in_fp8)):
        output = fused_moe(*layer, first=first, second=second)
        error = assert_moe_close(output, *layer, arithmetic=recipe)
    assert "all tokens" in failure(output + 1.4 * error * output.roll(1, 1), *layer, arithmetic=recipe)


def test_a_mistake_as_small_as_the_noise_of_fp4_gets_its_cause():
    output, x, rest, keywords = nvfp4_layer(lambda both: F.gelu(both[:, :128]) * both[:, 128:])
    assert "Cause: the activation is gelu" in failure(output, x, *rest, **keywords)


def test_a_scale_per_tensor_is_named():
    layer = random_layer(experts=1, top_k=1)
    whole = lambda rows: fp8(rows, rows.shape)[2]  # noqa: E731
    assert "Cause: the kernel has fp8 activations per tensor" in failure(
        fused_moe(*layer, first=whole, second=whole), *layer
    )


def test_weights_of_nan_or_zero_do_not_pass():
    x, w13, w2, mix, ids = random_layer()
    with pytest.raises(ValueError, match="every token is NaN"):
        assert_moe_close(x * torch.nan, x, w13 * torch.nan, w2, mix, ids)
    with pytest.raises(ValueError, match="so many weights or scales are zero"):
        assert_moe_close(x * 0, x, w13, w2 * 0, mix, ids)


def test_an_input_of_zeros_and_a_rank_without_tokens_must_give_zeros():
    x, *rest = random_layer()
    for given, keywords in ((x * 0, {}), (x, {"expert_map": torch.full((5,), -1)})):
        assert assert_moe_close(x * 0, given, *rest, **keywords) == 0
        assert "should be exactly zero" in failure(x + 1, given, *rest, **keywords)


def test_what_a_static_scale_cuts_off_is_no_noise():
    layer = random_layer(tokens=24)
    keywords = {"arithmetic": Arithmetic(activations="fp8"), "a1_scale": 0.01, "a2_scale": 0.002}
    output = fused_moe(*layer, first=in_static_fp8(0.01), second=in_static_fp8(0.002))
    assert assert_moe_close(output, *layer, **keywords) < 0.06
    assert failure(output * 1.08, *layer, **keywords).endswith("Cause: the output is 1.08 times what it should be")
    assert "all tokens" in failure(fused_moe(*layer, first=in_fp8, second=in_fp8), *layer, **keywords)


@pytest.mark.parametrize("quantizes_first", [False, True])
def test_an_input_may_be_weighted_before_or_after_its_static_scale_cuts_it(quantizes_first):
    x, w13, w2, mix, ids = random_layer(top_k=1)
    mix, quantize = 2 + mix, in_static_fp8(0.01)
    weighted = quantize(x.float()) * mix if quantizes_first else quantize(x * mix)
    output = fused_moe(weighted, w13, w2, torch.ones_like(mix), ids, second=in_static_fp8(0.2)).bfloat16()
    keywords = {"arithmetic": Arithmetic(activations="fp8"), "a1_scale": 0.01, "a2_scale": 0.2}
    assert_moe_close(output, x, w13, w2, mix, ids, apply_router_weight_on_input=True, **keywords)


def swiglu_oai(both):
    gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


@pytest.mark.parametrize(
    ("activate", "keywords"),
    [
        (swiglu_oai, {"activation": Enum("MoEActivation", {"SWIGLUOAI": "swigluoai"}).SWIGLUOAI}),
        (lambda both: F.gelu(both[:, :128]) * both[:, 128:], {"activation": "gelu"}),
        (lambda both: silu_and_mul(both.roll(128, 1)), {"w13_order": "up_gate"}),
        (lambda both: F.silu(both[:, ::2]) * both[:, 1::2], {"w13_order": "interleaved"}),
        (lambda both: both.relu() ** 2, {"activation": "relu2_no_mul"}),
        (
            lambda both: F.silu(both[:, :128].clamp(max=2)) * both[:, 128:].clamp(-2, 2),
            {"activation": "clamped_silu", "limit": 2},
        ),
    ],
)
def test_activations_and_biases(activate, keywords):
    x, w13, w2, mix, ids = random_layer(gated=keywords.get("activation") != "relu2_no_mul")
    layer, biases = (x * 4, w13, w2, mix, ids), (w13[:, :, 0] * 16, w2[:, :, 0] * 16)
    output = fused_moe(*layer, activate=activate, biases=biases)
    assert assert_moe_close(output, *layer, w13_bias=biases[0], w2_bias=biases[1], **keywords) < 0.006


def test_an_expert_map_and_skipped_ids():
    x, w13, w2, mix, ids = random_layer(experts=6, top_k=4)
    places = torch.tensor([-1, 1, -1, -1, 0, -1])
    ids[0], ids[1, 0] = -1, 6
    output = fused_moe(x, w13[:2], w2[:2], mix, torch.cat([places, torch.tensor([-1, -1])])[ids.long()])
    assert_moe_close(output, x, w13[:2], w2[:2], mix, ids, expert_map=places)
    with pytest.raises(ValueError, match="is expert_map missing"):
        assert_moe_close(output, x, w13[:2], w2[:2], mix, ids)
    output[0] = 1
    assert "should be exactly zero" in failure(output, x, w13[:2], w2[:2], mix, ids, expert_map=places)


def test_routing_weights_on_the_input():
    x, w13, w2, mix, ids = layer = random_layer(top_k=1)
    output = fused_moe((x * mix).bfloat16(), w13, w2, torch.ones_like(mix), ids)
    assert_moe_close(output, *layer, apply_router_weight_on_input=True)
    assert failure(output, *layer).endswith("routing weights are applied to the input")
    assert failure((output * mix).bfloat16(), *layer).endswith("routing weights are applied in both GEMMs")


def test_batches_of_sequences_parameters_and_empty_batches():
    x, w13, w2, mix, ids = layer = random_layer()
    output, weights = fused_moe(*layer), (torch.nn.Parameter(w13), torch.nn.Parameter(w2))
    error = assert_moe_close(output, *layer)
    assert assert_moe_close(output.view(3, 4, -1), x.view(3, 4, -1).requires_grad_(), *weights, mix, ids) == error
    assert assert_moe_close(output.float(), *layer) == error
    assert assert_moe_close(output[:0], x[:0], w13, w2, mix[:0], ids[:0]) == 0


def test_the_settings_of_a_users_torch_change_nothing_and_are_kept():
    layer = random_layer()
    output, state = fused_moe(*layer), torch.get_rng_state()
    error = assert_moe_close(output, *layer)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            assert assert_moe_close(output, *layer) == error
            assert "2 times what it should be" in failure(2 * output, *layer)
            assert torch.empty(1).is_meta
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"w2": a["w2"][..., :96]}, r"w13 would be \[5, 256, 256\], and w2 \[5, 256, 128\]"),
        (lambda a: {"w13": a["w13"][0]}, r"must have a matrix for each expert"),
        (lambda a: {"w13": a["w13"].to(torch.float8_e5m2)}, "must be one of bfloat16"),
        (lambda a: {"x": a["x"].float().numpy()}, "x must be a torch tensor, not a ndarray"),
        (lambda a: {"x": a["x"].to(E4M3)}, r"x in float8_e4m3fn \[12, 256\] needs x_scale"),
        (lambda a: {"x": a["x"].to(E4M3), "x_scale": torch.ones(2, 12)}, r"(?s)\[2, 12\].*\[12, 2\].*x_scale.mT"),
        (lambda a: {"x": a["output"]}, "the kernel has overwritten its input"),
        (lambda a: {"topk_ids": a["topk_weights"], "topk_weights": a["topk_ids"]}, "topk_weights, then topk_ids"),
        (lambda a: {"topk_ids": a["topk_ids"][1:]}, r"must be \[12, top_k\]"),
        (lambda a: {"topk_weights": a["topk_weights"].T}, r"must be \[12, 2\]"),
        (lambda a: {"w2_bias": torch.zeros(5, 128)}, r"must be \[5, 256\]"),
        (lambda a: {"activation": "tanh"}, "unknown activation 'tanh'; choose from silu"),
        (lambda a: {"limit": 7}, "silu has no limit; those with one are clamped_silu"),
        (lambda a: {"activation": "clamped_silu"}, "needs its limit"),
        (lambda a: {"activation": "clamped_silu", "limit": torch.arange(5)}, "the same for all the experts"),
        (lambda a: {"format": torch.bfloat16}, "unknown format 'torch.bfloat16'"),
        (lambda a: {"w13": a["w13"][:, :128].mT, "w2": a["w2"][..., :64]}, "give w13.mT"),
        (lambda a: {"x": a["x"].half() * 1000, "output": a["output"].half()}, "these inputs overflow float16"),
        (lambda a: {"arithmetic": "fp8"}, "must be an Arithmetic"),
    ],
)
def test_bad_arguments_are_no_verdict(change, message):
    layer = random_layer()
    names = ("output", "x", "w13", "w2", "topk_weights", "topk_ids")
    arguments = dict(zip(names, (fused_moe(*layer), *layer), strict=True))
    with pytest.raises(ValueError, match=message):
        assert_moe_close(**arguments | change(arguments))


def test_the_users_weights_are_not_kept():
    layer = random_layer()
    storage = StorageWeakRef(layer[1].untyped_storage())
    assert_moe_close(fused_moe(*layer), *layer)
    del layer
    assert storage.expired()


def test_an_output_of_the_wrong_shape_fails():
    layer = random_layer()
    assert failure(fused_moe(*layer)[1:], *layer) == "the output is [11, 256], and should be [12, 256]"


def test_it_works_outside_pytest_and_points_at_the_users_line():
    script = (
        "import sys; sys.modules['pytest'] = None; from pytest_moeperf import assert_moe_close; import torch\n"
        "x, w = torch.ones(1, 4), torch.ones(1, 4, 4)\n"
        "assert_moe_close(x + 1, x, w, w[..., :2], x[:, :1], torch.tensor([[0]]))"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "KernelFailure: wrong result" in errors
    assert errors.count('  File "') == 2
