"""What a declaration of arithmetic refuses, and how it is shown."""

import pytest
import torch

from pytest_moeperf import Arithmetic
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.ops.recipes import RECIPES


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"activations": "nvfp4", "activation_scales": "e8m0"}, "nvfp4 has e4m3 scales"),
        ({"activations": "nvfp4", "group": 128}, "groups of 16, or of 32"),
        ({"activations": "mxfp4", "group": 16}, "mxfp4 has groups of 32"),
        ({"activations": "mxfp8", "activation_scales": "bf16"}, "are e8m0 or e8m0_floor"),
        ({"activations": "mxfp8", "static_scales": True}, "leaves none for each group"),
        ({"activations": "fp8", "group": 128, "per_tensor": True}, "leaves none for each group"),
        ({"activations": "fp8", "static_scales": True, "activation_scales": "e8m0"}, "used as they are given"),
        ({"activations": "int8", "activation_scales": "e8m0_floor"}, "for floating-point codes"),
        ({"activations": "bf16", "per_tensor": True}, "needs quantized activations"),
        ({"activations": "fp8", "static_scales": torch.ones(4)}, "takes True or False"),
    ],
)
def test_a_senseless_declaration_is_refused(fields, reason):
    with pytest.raises(BadInput, match=reason):
        Arithmetic(**fields)


def test_its_repr_can_be_pasted():
    assert repr(Arithmetic()) == "Arithmetic()"
    assert repr(Arithmetic(activations="fp8", group=128)) == "Arithmetic(activations='fp8', group=128)"
    assert tuple(eval(repr(recipe)) for recipe in RECIPES) == RECIPES


def test_different_arithmetics_read_differently():
    others = [{"group": 32}, {"quantized_input": True}, {"static_scales": True, "per_tensor": True}]
    declared = [*RECIPES, *(Arithmetic(activations=kind, **fields) for kind in ("nvfp4", "fp8") for fields in others)]
    assert len(set(map(str, declared))) == len({arithmetic.brief for arithmetic in declared}) == len(set(declared))


@pytest.mark.parametrize(
    ("coarse", "fine"),
    [
        ({"activations": "mxfp4"}, {"activations": "nvfp4"}),
        ({"activations": "nvfp4", "group": 32}, {"activations": "nvfp4"}),
        ({"activations": "nvfp4"}, {"activations": "nvfp4", "quantized_input": True}),
        ({"activations": "mxfp8", "activation_scales": "e8m0_floor"}, {"activations": "mxfp8"}),
        ({"activations": "fp8", "per_tensor": True}, {"activations": "fp8"}),
        ({"activations": "fp8", "static_scales": True}, {"activations": "fp8"}),
        ({"activations": "tf32"}, {}),
    ],
)
def test_coarser_recipes(coarse, fine):
    coarse, fine = Arithmetic(**coarse), Arithmetic(**fine)
    assert (coarse.is_coarser_than(fine, "fp32"), fine.is_coarser_than(coarse, "fp32")) == (True, False)


def test_saying_what_the_type_implies_is_no_coarser():
    spelt_out = Arithmetic(activations="mxfp8", group=32, activation_scales="e8m0")
    assert not spelt_out.is_coarser_than(Arithmetic(activations="mxfp8"), "bf16")
    assert not Arithmetic(activations="mxfp8").is_coarser_than(spelt_out, "bf16")
