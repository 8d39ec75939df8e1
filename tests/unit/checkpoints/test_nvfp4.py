"""NVFP4 with a global scale for each matrix, from three kinds of checkpoint and into two operations."""

from dataclasses import replace

import gguf
import pytest
import torch
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from tiny_checkpoints import HIDDEN, LAYOUTS, MATRICES, SHAPES, WIDTH, E, per_expert, weights_of, write, write_gguf

from pytest_moeperf import Arithmetic, Case, Model
from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.formats import get_format
from pytest_moeperf.models.files import ModelFiles
from pytest_moeperf.ops import operation_of

SCHEME = preset_name_to_scheme("NVFP4A16", ["Linear"])


def compressed(matrix):
    groups, outer = matrix.unflatten(1, (-1, 16)), generate_gparam(matrix.min(), matrix.max())
    scales, _ = calculate_qparams(groups.amin(2), groups.amax(2), SCHEME.weights, outer)
    plain = {"weight": matrix, "weight_scale": scales, "weight_global_scale": outer}
    return NVFP4PackedCompressor.compress(plain, SCHEME)


def stacked(parts, suffix):
    return {name: torch.stack([expert[suffix] for expert in experts]) for name, experts in parts.items()}


PARTS = {name: [compressed(matrix.float()) for matrix in matrices] for name, matrices in MATRICES.items()}
CODES, SCALES, OUTER = (stacked(PARTS, suffix) for suffix in ("weight_packed", "weight_scale", "weight_global_scale"))
INVERSE = {name: 1 / outer[:, 0] for name, outer in OUTER.items()}
MODELOPT = per_expert(CODES) | per_expert(SCALES, "weight_scale") | per_expert(INVERSE, "weight_scale_2")
SPELLINGS = {
    "compressed-tensors": per_expert(CODES, "weight_packed")
    | per_expert(SCALES, "weight_scale")
    | per_expert(OUTER, "weight_global_scale")
    | per_expert(OUTER, "input_global_scale"),
    "ModelOpt": MODELOPT | per_expert(INVERSE, "input_scale"),
    "ModelOpt, fused": {
        f"experts.{fused}_proj{suffix}": torch.cat([part[name].view(E, -1, *shape) for name in fused.split("_")], 1)
        for fused, width in (("gate_up", HIDDEN), ("down", WIDTH))
        for suffix, part, shape in (
            ("", CODES, [width // 2]),
            ("_weight_scale", SCALES, [width // 16]),
            ("_weight_scale_2", INVERSE, []),
        )
    },
}


def as_modelopt_decodes(name, expert):
    """`NVFP4QTensor.dequantize` multiplies each code by its group's scale times `weight_scale_2`."""
    levels = unpack_fp4_from_uint8(CODES[name][expert], *SHAPES[name][1:]).float()
    return levels * (SCALES[name][expert].float() * INVERSE[name][expert]).repeat_interleave(16, 1)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_safetensors_go_in_as_stored(tmp_path, spelling):
    write(tmp_path, SPELLINGS[spelling])
    halves, floats = weights_of(tmp_path, "nvfp4", tp=2), weights_of(tmp_path, "fp32")
    assert RealLayer(ModelFiles(tmp_path), None).treatment(get_format("nvfp4")) == "as stored"
    assert not torch.equal(halves.gate.global_scales, halves.up.global_scales)
    for name in SHAPES:
        half, whole = getattr(halves, name), getattr(floats, name).data[2]
        assert torch.equal(half.data, CODES[name][:, : half.rows, : half.columns // 2])
        assert torch.equal(half.decode(2), whole[: half.rows, : half.columns])
        torch.testing.assert_close(whole, as_modelopt_decodes(name, 2), rtol=1e-6, atol=0)
        # compressed-tensors decodes in bf16.
        theirs = NVFP4PackedCompressor.decompress(PARTS[name][2], SCHEME)["weight"]
        torch.testing.assert_close(whole, theirs.float(), rtol=2**-7, atol=0)


def test_a_gguf_file_goes_in_as_stored(tmp_path):
    factors = {name: inverse / 3 for name, inverse in INVERSE.items()}
    tensors = {f"ffn_{name}_exps.scale": factor for name, factor in factors.items()}
    file, decoded = write_gguf(tmp_path, gguf.GGMLQuantizationType.NVFP4, tensors=tensors)
    weights = weights_of(file, "nvfp4")
    assert RealLayer(ModelFiles(file), None).treatment(get_format("nvfp4")) == "as stored"
    for name in SHAPES:
        assert torch.equal(getattr(weights, name).decode(1), decoded[name][1] * factors[name][1])


def test_floats_are_quantized_as_compressed_tensors_does(tmp_path):
    up = weights_of(write(tmp_path, LAYOUTS["fused"]), "nvfp4").up
    torch.testing.assert_close(up.global_scales, INVERSE["up"], rtol=1e-6, atol=0)
    # The order of the divisions decides a few ties.
    assert (up.data == CODES["up"]).float().mean() > 0.98


@pytest.mark.parametrize(
    ("outer", "cause"), [(None, "has neither weight_scale_2"), (torch.zeros(()), "must be a positive number")]
)
def test_a_bad_global_scale_is_named(tmp_path, outer, cause):
    tensors = MODELOPT | {"experts.3.up_proj.weight_scale_2": outer}
    with pytest.raises(BadInput, match=rf"experts\.3\.up_proj.* {cause}"):
        weights_of(write(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None}), "nvfp4")


def test_the_grouped_product_gets_up_as_stored_and_its_global_scale_in_alpha(tmp_path):
    real = RealLayer(ModelFiles(write(tmp_path, MODELOPT)), None)
    case = Case(op="grouped_gemm", model=real.model, format="nvfp4", tokens=8, capacity=16, source=real.source, draws=1)
    operation, plain = operation_of(case), replace(case, format="bf16")
    weights = operation.weights(case, lambda _: None)
    assert torch.equal(weights.matrices.data, CODES["up"])
    (batch,), (unquantized,) = operation.batches(case), operation.batches(plain)
    exact = operation.reference(case, weights, [batch], lambda _: None).first_exact()
    rows = enumerate(batch.masked_m.tolist())
    wanted = torch.cat(
        [unquantized.x[group, :count].float() @ as_modelopt_decodes("up", group).T for group, count in rows]
    )
    # What is left is the rounding of the activations to four bits.
    assert (exact - wanted).norm() / wanted.norm() < 0.12


@pytest.mark.parametrize("style", ["drawn", "random"])
def test_a_layer_whose_up_has_the_global_scales_of_gate_is_wrong(style):
    case = Case(model=Model(E, 2, HIDDEN, WIDTH), format="nvfp4", weights=style, tokens=16, draws=1)
    operation = operation_of(case)
    right, batches = operation.weights(case, lambda _: None), operation.batches(case)
    wrong = replace(right, up=replace(right.up, global_scales=right.gate.global_scales))
    references = [operation.reference(case, layer, batches, lambda _: None) for layer in (right, wrong)]
    verdicts = [references[0].judge([reference.first_exact().bfloat16()], Arithmetic()) for reference in references]
    assert [bool(verdict.problems) for verdict in verdicts] == [False, True]
    assert right.up.decode(0).std() == pytest.approx(HIDDEN**-0.5 if style == "drawn" else 0.01, rel=0.15)
