"""The recipes of GPU kernels: our quantizing against other people's, and whole layers, correct and faulty."""

from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from recipe_kernels import SOUND, Nvfp4, Recipe, StaticFp8, by_compressed_tensors, faulty_versions, spread
from torch.nn.functional import silu

from pytest_moeperf import Arithmetic, Case, Model
from pytest_moeperf.formats import get_format
from pytest_moeperf.ops import operation_of
from pytest_moeperf.ops.case import PROBE
from pytest_moeperf.ops.layer import ROUNDINGS
from pytest_moeperf.ops.quantizing import as_tf32, quantized
from pytest_moeperf.ops.recipes import RECIPES, usual_arithmetic
from pytest_moeperf.ops.rounding import Emulation

SMALL = Model(4, 2, 256, 128)
X = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 1, 64)[:, None]
MX_CODES = {"mxfp4": ml_dtypes.float4_e2m1fn, "mxfp8": ml_dtypes.float8_e4m3fn}


@cache
def reference_of(weight_format, model=SMALL, tokens=24, draws=1, **fields):
    case = Case(model=model, format=weight_format, tokens=tokens, draws=draws, **fields)
    operation = operation_of(case)
    return operation.reference(case, operation.weights(case, lambda _: None), operation.batches(case), lambda _: None)


def verdict_on(adapter, arithmetic=None, **fields):
    reference, kernel = reference_of(adapter.formats[0], **fields), adapter()
    kernel.load(reference.weights)
    return reference.judge(map(kernel.compute, reference.batches), arithmetic or adapter.arithmetic)


def by_the_specification(kind, x):
    """Section 6.3 of OCP's Microscaling Formats: the codes' values, and each group's scale."""
    groups, top = x.unflatten(1, (-1, 32)).double().numpy(), float(ml_dtypes.finfo(MX_CODES[kind]).max)
    scales = 2 ** (np.floor(np.log2(np.abs(groups).max(2, keepdims=True))) - np.floor(np.log2(top)))
    codes = (groups / scales).clip(-top, top).astype(MX_CODES[kind]).astype(np.float32)
    return torch.from_numpy(codes).flatten(1), torch.from_numpy(scales[..., 0]).float()


@pytest.mark.parametrize("kind", MX_CODES)
def test_the_floor_rule_is_that_of_the_specification(kind):
    ours = quantized(X, Arithmetic(activations=kind, activation_scales="e8m0_floor"))
    assert torch.equal(ours, spread(*by_the_specification(kind, X)))


def test_mxfp8_is_that_of_compressed_tensors():
    assert torch.equal(quantized(X, Arithmetic(activations="mxfp8")), spread(*by_compressed_tensors("MXFP8", X)))


def test_the_even_rule_for_mxfp4_never_errs_more_than_rounding_up():
    ours, theirs = quantized(X, Arithmetic(activations="mxfp4")), spread(*by_compressed_tensors("MXFP4", X))
    assert not torch.equal(ours, theirs)
    assert ((theirs - X).abs() <= (ours - X).abs()).all()


def test_static_nvfp4_is_that_of_compressed_tensors():
    # The largest values saturate. A power of two keeps the order of the multiplications from mattering.
    scales = torch.full((len(X), 1), 2.0**-8)
    theirs = spread(*by_compressed_tensors("NVFP4", X, 1 / scales[0])) * scales
    assert torch.equal(quantized(X, Nvfp4.arithmetic, scales), theirs)


def test_static_fp8_is_that_of_compressed_tensors():
    scales = torch.full((len(X), 1), 2.0**-5)
    theirs = StaticFp8().quantize(X, scales[0])[0] * scales
    assert torch.equal(quantized(X, StaticFp8.arithmetic, scales), theirs)


def test_tf32_keeps_ten_bits_of_mantissa():
    assert as_tf32(torch.tensor([1 + 2**-10, -1 - 2**-10 + 2**-23])).tolist() == [1 + 2**-10, -1]


@pytest.mark.parametrize("recipe", RECIPES, ids=repr)
def test_zeros_stay_zeros_in_a_ragged_width(recipe):
    assert torch.equal(Emulation(recipe, torch.bfloat16).operand(torch.zeros(3, 200)), torch.zeros(3, 200))


@pytest.mark.parametrize("kind", ["tf32", "mxfp8", "mxfp4", "nvfp4"])
def test_the_typical_error_is_that_of_the_emulation(kind):
    recipe = Arithmetic(activations=kind)
    expected = reference_of("fp32").expected(recipe)
    error = float((expected.emulated - expected.exact).norm() / expected.exact.norm())
    assert Emulation(recipe, torch.float32).typical_error(ROUNDINGS, 3, 640) == pytest.approx(error, rel=0.3)


@pytest.mark.parametrize("activations", ["normal", "sparse", "outliers", "nan"])
@pytest.mark.parametrize("adapter", SOUND)
def test_a_correct_layer_passes(adapter, activations):
    verdict = verdict_on(adapter, activations=activations)
    assert (verdict.problems, verdict.telling) == ([], True)


@pytest.mark.parametrize(
    "adapter", [faulty for sound in SOUND for faulty in faulty_versions(sound)], ids=lambda a: a.name
)
def test_a_faulty_layer_fails(adapter):
    assert verdict_on(adapter).problems


@pytest.mark.parametrize("activations", ["large", "magnitudes"])
@pytest.mark.parametrize("adapter", [Nvfp4, StaticFp8])
def test_activations_that_saturate_a_static_scale_are_judged_too(adapter, activations):
    verdict = verdict_on(adapter, activations=activations)
    assert (verdict.problems, verdict.telling) == ([], True)


class Floor(Recipe):
    formats = ("mxfp4",)
    arithmetic = Arithmetic(activations="mxfp8", activation_scales="e8m0_floor")

    def quantize(self, x, static_scale):
        return by_the_specification("mxfp8", x)


def test_the_floor_rule_must_be_declared_since_it_clips_outliers():
    assert not verdict_on(Floor, model=PROBE, activations="outliers").problems
    assert verdict_on(Floor, Arithmetic(activations="mxfp8"), model=PROBE, activations="outliers").problems


class PerTensor(Recipe):
    """Like vLLM's layer, it quantizes the inputs of all the slots at once."""

    formats = ("fp8_tensor",)
    arithmetic = usual_arithmetic(get_format("fp8_tensor"), torch.bfloat16)

    def compute(self, batch):
        def project(x, matrices):
            scale = x.abs().max() / 448
            x = (x / scale).to(torch.float8_e4m3fn).float() * scale
            return torch.stack([matrices.decode(int(e)) @ row for e, row in zip(batch.ids.flatten(), x, strict=True)])

        weights, x = self.weights, batch.x.float().repeat_interleave(batch.ids.shape[1], 0)
        down = project(silu(project(x, weights.gate)) * project(x, weights.up), weights.down)
        return (down.unflatten(0, batch.ids.shape) * batch.routing_weights[..., None]).sum(1).bfloat16()


def test_a_scale_per_tensor_must_be_declared_since_it_flushes_small_tokens():
    assert not verdict_on(PerTensor, activations="magnitudes").problems
    assert verdict_on(PerTensor, Arithmetic(activations="fp8"), activations="magnitudes").problems


def test_a_scale_per_tensor_is_not_shared_between_calls():
    reference = reference_of("fp8_tensor", tokens=1, draws=8, activations="magnitudes")
    assert reference.noise(PerTensor.arithmetic).max() < 0.1


@pytest.mark.parametrize("style", ["drawn", "subnormal_codes", "random"])
def test_fp8_tensor_has_one_scale_however_many_rows(style):
    weights = reference_of("fp8_tensor", Model(3, 2, 4096, 384), tokens=1, weights=style).weights
    assert weights.up.scales.shape == (3, 1, 1)
    assert len(weights.up.scales.unique()) == 3
    assert torch.equal(weights.gate.scales, weights.up.scales)
    assert torch.equal(weights.up.decode(1), weights.up.data[1].float() * weights.up.scales[1])
    assert 0.005 < weights.up.decode(1).std() < 0.03


@pytest.mark.parametrize("model", [SMALL, replace(SMALL, activation="relu2", biases=True)])
@pytest.mark.parametrize(("weight_format", "largest"), [("fp8_tensor", 448), ("nvfp4", 448 * 6)])
def test_static_scales_leave_normal_activations_some_room(weight_format, largest, model):
    reference = reference_of(weight_format, model)
    weights, x = reference.weights, reference.batches[0].x.float()
    assert torch.equal(weights.gate.input_scales, weights.up.input_scales)
    for expert in range(model.experts):
        activated = weights.layer.activate(x @ weights.gate.decode(expert).T, x @ weights.up.decode(expert).T)
        for matrices, values in ((weights.up, x), (weights.down, activated)):
            assert 0.05 < values.abs().max() / (matrices.input_scales[expert] * largest) < 1


def test_the_usual_arithmetic_covers_an_eager_loop():
    reference = reference_of("bf16", Model(8, 8, 256, 128))
    output = reference.expected(Arithmetic(rounded_total=True, routing_weights="bf16")).emulated
    assert not reference.judge([output], usual_arithmetic(get_format("bf16"), torch.bfloat16)).problems


# Marlin has parts of 64 columns at the least, and vLLM of 128. The emulation cuts the short K of down as often.
@pytest.mark.parametrize(("depth", "parts"), [(256, 4), (1024, 16), (7168, 56)])
def test_the_usual_arithmetic_covers_atomic_adds_and_little_more(depth, parts):
    reference = reference_of("int4", Model(2, 2, depth, 128), tokens=8)
    output = reference.expected(Arithmetic(weights="bf16", partial_sums=parts, routing_weights="bf16")).emulated
    usual = usual_arithmetic(get_format("int4"), torch.bfloat16, depth=depth)
    assert 0.6 < reference.judge([output], usual).share_of_limit < 1
