"""Keys that mean different things in different families, and experts that are stored unlike the rest."""

import json

import pytest

from pytest_moeperf import Model, Router
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.models.presets import parse_model

NO_WIDTH = {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 128, "num_hidden_layers": 6}
PLAIN = NO_WIDTH | {"moe_intermediate_size": 192}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4 = ("mxfp4", "gguf_mxfp4")


@pytest.fixture
def read(tmp_path):
    def read_fields(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return parse_model(str(tmp_path))

    return read_fields


@pytest.mark.parametrize(
    ("fields", "layers"),
    [
        ({"ffn_hidden_size": 384}, 3),
        ({"ffn_hidden_size": 384, "intermediate_size": 384}, 3),
        ({"moe_intermediate_size": 192, "layer_types": ["hybrid"] * 6}, 6),
    ],
)
def test_zaya_in_its_older_and_newer_spellings(read, fields, layers):
    model = read(NO_WIDTH | {"model_type": "zaya", "activation_func": "swiglu"} | fields)
    assert (model, model.facts.moe_layers) == (Model(8, 2, 128, 192), layers)
    assert model.facts.notes == ("top-k also picks among 1 expert without weights, so the real load is lighter",)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ffn_hidden_size": 384}, "either 384 or 192 wide"),
        ({"ffn_hidden_size": 384, "model_type": "newcomer", "intermediate_size": 384}, "either 384 or 192 wide"),
        ({"hidden_dim": 128}, "hidden_dim may be the width of a token or of an expert"),
    ],
)
def test_a_width_with_two_meanings_is_refused_until_the_config_settles_it(read, fields, cause):
    with pytest.raises(BadInput, match=f"{cause}.* moe_intermediate_size"):
        read(NO_WIDTH | fields)
    assert read(PLAIN | fields) == Model(8, 2, 128, 192)


def test_megatrons_switches_for_the_gate_and_biases(read):
    config = NO_WIDTH | {"ffn_hidden_size": 384, "gated_linear_unit": False, "add_bias_linear": True}
    assert read(config | {"activation_func": "gelu"}) == Model(8, 2, 128, 384, activation="ungated_gelu", biases=True)
    with pytest.raises(BadInput, match="lacks the activation 'ungated_silu'"):
        read(config)


def test_the_spellings_of_deepseeks_reference_code(read):
    shape = {"dim": 128, "inter_dim": 1024, "moe_inter_dim": 192, "n_routed_experts": 16, "n_activated_experts": 3}
    model = read(shape | {"n_layers": 7, "n_dense_layers": 2, "n_expert_groups": 4, "n_limited_groups": 2})
    assert (model, model.facts.moe_layers) == (Model(16, 3, 128, 192), 5)
    assert (model.facts.router.num_expert_group, model.facts.router.topk_group) == (4, 2)


@pytest.mark.parametrize(
    ("outer", "quantization", "said", "exact"),
    [
        ({}, FP8 | {"expert_dtype": "fp4"}, "fp4 experts", MXFP4),
        ({"expert_dtype": "fp4"}, FP8, "fp4 experts", MXFP4),
        ({"expert_dtype": "fp4", "dtype": "fp8"}, None, "fp4 experts", MXFP4),
        ({"dtype": "fp8"}, None, "fp8", ()),
        ({"dtype": "bfloat16"}, None, None, ()),
        ({}, FP8 | {"store_dtype": "mxfp4"}, "mxfp4 experts", MXFP4),
        ({}, FP8 | {"routed_experts_quant_method": "mxfp4"}, "mxfp4 experts", MXFP4),
        ({}, FP8 | {"expert_dtype": "fp4", "moe_quant_algo": "NVFP4"}, "nvfp4 experts", ("nvfp4",)),
        (
            {},
            FP8 | {"quantized_layers": {"layers.0.mlp.experts": {"quant_algo": "NVFP4"}}},
            "nvfp4 experts",
            ("nvfp4",),
        ),
        ({}, FP8 | {"expert_dtype": "int3"}, "int3 experts", ()),
        ({}, FP8 | {"expert_dtype": "fp8"}, "fp8, blocks of [128, 128]", ("fp8_block",)),
        ({}, FP8 | {"ignored_layers": ["re:.*mlp.experts.*"]}, "unquantized experts", ()),
    ],
)
def test_the_quantization_is_that_of_the_experts(read, outer, quantization, said, exact):
    facts = read(outer | {"quantization_config": quantization, "text_config": PLAIN}).facts
    assert (facts.quantization, facts.exact_formats) == (said, exact)


@pytest.mark.parametrize(
    ("fields", "router"),
    [
        ({}, Router()),
        ({"model_type": "qwen2_moe"}, Router(renormalize=False)),
        ({"model_type": "minimax_m2"}, Router(scoring="sigmoid", bias=True)),
        ({"n_group": 1, "routed_scaling_factor": 2.5}, Router(scoring="sigmoid", bias=True, scale=2.5)),
        ({"n_group": 1, "model_type": "mistral4"}, Router()),
        (
            {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"},
            Router(num_expert_group=4, topk_group=2),
        ),
        ({"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc"}, Router(scoring="sqrtsoftplus", bias=True)),
    ],
)
def test_a_config_brings_its_router(read, fields, router):
    assert read(PLAIN | fields).facts.router == router
