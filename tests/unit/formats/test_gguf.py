"""The GGUF formats. test_formats.py holds them to the laws of every format, with the gguf package as the decoder."""

import gguf
import numpy as np
import pytest
import torch

from pytest_moeperf import Case, Model
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.formats import get_format
from pytest_moeperf.formats.ggml_build import quantizer
from pytest_moeperf.formats.gguf import GGUF, RARER_GGUF
from pytest_moeperf.measure.plan import Planner
from pytest_moeperf.ops import operation_of

every_format = pytest.mark.parametrize("each", [*GGUF, *RARER_GGUF], ids=lambda each: each.name)


def drawn_blocks(each, style="drawn"):
    return each.draw(512, 2048, 0.02, style, np.random.default_rng(0)).data.view(-1, each.block_bytes)


@every_format
def test_numbers_and_sizes_are_those_of_the_gguf_package(each):
    kind = gguf.GGMLQuantizationType[each.name.removeprefix("gguf_").upper()]
    assert (each.type_id, each.block, each.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("each", [*GGUF, *RARER_GGUF[:-1]], ids=lambda each: each.name)
def test_drawing_puts_every_byte_in_every_place_but_the_scale(each):
    blocks, scale_bytes = drawn_blocks(each), each.scale_bytes(torch.ones(1, 1)).shape[1]
    places = [place for place in range(each.block_bytes) if not 0 <= place - each.scale_at < scale_bytes]
    assert {len(blocks[:, place].unique()) for place in places} == {256}


@every_format
def test_drawn_weights_have_no_mean_to_speak_of(each):
    weights = each.decode(each.draw(128, 1024, 1, "drawn", np.random.default_rng(0)))
    assert abs(weights.mean()) < 0.12


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_quantizing_agrees_with_the_gguf_package_where_it_can_quantize(name):
    each, values = get_format(name), torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    theirs = gguf.quantize(values.numpy(), gguf.GGMLQuantizationType(each.type_id))
    # It divides by the scale before that is rounded, so a few codes differ.
    assert (each.quantize(values).data.numpy() == theirs).mean() > 0.97


@pytest.mark.skipif(not quantizer(), reason="needs a build of ggml")
def test_ggml_quantizes_real_weights_and_more_bits_give_less_error():
    values = torch.randn(16, 256, generator=torch.Generator().manual_seed(0))

    def error(name, method="quantize_real"):
        each = get_format(name)
        return float((each.decode(getattr(each, method)(values)) - values).norm() / values.norm())

    errors = [*map(error, ["q8_0", "q6_k", "q5_k", "q4_k", "q3_k", "iq3_xxs", "q2_k", "iq1_m"])]
    assert errors == sorted(errors)
    assert errors[-1] < 0.7
    assert error("q4_k") < 0.95 * error("q4_k", "quantize")


@every_format
def test_drawn_weights_have_the_size_asked_for(each):
    assert 0.7 < each.decode(each.draw(128, 1024, 1, "drawn", np.random.default_rng(0))).square().mean().sqrt() < 1.7


def test_a_mix_gives_each_matrix_its_format():
    case = Case(format="q4_0+q8_0+q6_k", model=Model(2, 1, 32, 256))
    weights = operation_of(case).weights(case, lambda _: None)
    assert [each.format.name for each in (weights.gate, weights.up, weights.down)] == ["q4_0", "q8_0", "q6_k"]
    assert operation_of(case).expert_bytes(case) == 256 * (18 + 34) + 32 * 210
    with pytest.raises(BadInput, match="gate, up and down"):
        get_format("q4_0+q8_0")


def planned_shape(weight_format, model):
    (job,) = Planner([], [], 1 << 32).jobs([Case(format=weight_format, model=model)], with_kernel=False, timed=False)
    return job.case.hidden, job.case.intermediate


def test_round_made_up_shapes_are_widened_to_whole_blocks():
    assert planned_shape("q4_k", Model(4, 2, 384, 128)) == (768, 256)
    assert planned_shape("int4", Model(4, 2, 384, 128)) == (384, 128)


def test_ragged_and_named_shapes_stay_as_they_are():
    assert planned_shape("q4_0", Model(4, 2, 416, 128)) == (416, 128)
    assert planned_shape("q4_0", Model(4, 2, 384, 128, name="real")) == (384, 128)
