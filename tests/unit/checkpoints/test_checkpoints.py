"""Real weights, from small checkpoints that the tests write."""

import json

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from moe_blocks import error_against_block
from safetensors.torch import save_file
from tiny_checkpoints import (
    GATE_UP,
    HIDDEN,
    LAYOUTS,
    MATRICES,
    SEEDED,
    SHAPES,
    WIDTH,
    E,
    per_expert,
    tiny_model,
    weights_of,
    write,
)

from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.models.files import ModelFiles


@pytest.mark.parametrize("shard_size", ["1GB", "600KB"])
@pytest.mark.parametrize(
    ("family", "block", "fields"),
    [
        ("Mixtral", "mlp", {}),
        ("GraniteMoe", "block_sparse_moe", {}),
        ("Qwen3Moe", "mlp", {"moe_intermediate_size": 64, "norm_topk_prob": True}),
    ],
)
def test_the_reference_and_the_router_give_what_transformers_gives(tmp_path, family, block, fields, shard_size):
    model = tiny_model(family, **fields)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    blocks = [getattr(layer, block) for layer in model.model.layers]
    assert error_against_block(ModelFiles(tmp_path), 1, blocks[1]) < 1e-5
    assert error_against_block(ModelFiles(tmp_path), 1, blocks[0]) > 0.5


ROUTED = {"n_routed_experts": 8, "num_local_experts": 8, "moe_intermediate_size": 64, "n_group": 4, "topk_group": 2}
FAMILIES = {
    "Qwen3Moe": ("mlp", {"moe_intermediate_size": 64, "norm_topk_prob": False}),
    "DeepseekV2": ("mlp", {**ROUTED, "topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0}),
    "DeepseekV3": ("mlp", {**ROUTED, "num_experts_per_tok": 3, "first_k_dense_replace": 1}),
    "GptOss": ("mlp", {}),
    "Llama4Text": ("feed_forward", {"num_experts_per_tok": 1, "intermediate_size_mlp": 64}),
    "NemotronH": (
        "mixer",
        {**ROUTED, "layers_block_type": ["moe", "moe"], "moe_shared_expert_intermediate_size": 64},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_activation_and_router_give_what_transformers_gives(tmp_path, family):
    name, fields = FAMILIES[family]
    model = tiny_model(family, **fields)
    block = getattr(model.model.layers[1], name)
    for key, tensor in block.state_dict().items():
        # Shared experts are no part of the layer. The others get biases, and weights that reach gpt-oss's clamp.
        size = 0 if "shared" in key else 0.5 if "experts" in key else 0.1
        tensor.copy_(torch.randn(tensor.shape, generator=SEEDED) * size)
    model.save_pretrained(tmp_path)
    assert error_against_block(ModelFiles(tmp_path), 1, block) < 1e-5


def test_the_router_of_deepseek_v4_under_its_own_names(tmp_path):
    import transformers
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4TopKRouter

    config = transformers.DeepseekV4Config(
        hidden_size=HIDDEN, moe_intermediate_size=WIDTH, n_routed_experts=E, num_experts_per_tok=2
    )
    config.save_pretrained(tmp_path)
    theirs = _with_drawn_weights(DeepseekV4TopKRouter(config))
    tensors = LAYOUTS["per_expert"] | {"gate.weight": theirs.weight, "gate.bias": theirs.e_score_correction_bias}
    tensors = {f"layers.3.ffn.{name}": tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    _assert_routes_alike(tmp_path, theirs)
    save_file(tensors | {"layers.3.ffn.gate.tid2eid": torch.ones(8, 2)}, tmp_path / "model.safetensors")
    assert not RealLayer(ModelFiles(tmp_path), None).source.has_router


def test_the_router_of_gemma_4_has_scales(tmp_path):
    import transformers
    from transformers.models.gemma4.modeling_gemma4 import Gemma4TextRouter

    config = transformers.Gemma4TextConfig(hidden_size=HIDDEN, num_experts=E, top_k_experts=2)
    theirs = _with_drawn_weights(Gemma4TextRouter(config))
    write(tmp_path, LAYOUTS["fused"] | {f"router.{name}": tensor for name, tensor in theirs.state_dict().items()})
    _assert_routes_alike(tmp_path, theirs)


def _with_drawn_weights(module):
    for tensor in module.requires_grad_(False).state_dict().values():
        tensor.copy_(torch.randn(tensor.shape, generator=SEEDED) / 2)
    return module


def _assert_routes_alike(folder, theirs):
    x = torch.nn.functional.rms_norm(torch.randn(64, HIDDEN, generator=SEEDED), [HIDDEN])
    both = RealLayer(ModelFiles(folder), None).router.choose(x.double(), E, 2), theirs(x)[1:]
    ours, wanted = (torch.zeros(64, E).scatter_(1, ids, weights.float()) for weights, ids in both)
    torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=0)


def test_only_the_layers_own_shards_are_opened(tmp_path):
    model = tiny_model("Mixtral")
    model.save_pretrained(tmp_path, max_shard_size="600KB")
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(shards.values()) - {file for name, file in shards.items() if ".layers.1." in name}
    assert others
    for file in others:
        (tmp_path / file).unlink()
    assert error_against_block(ModelFiles(tmp_path), 1, model.model.layers[1].mlp) < 1e-5


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_matrices(tmp_path, layout, tp):
    weights = weights_of(write(tmp_path, LAYOUTS[layout]), "bf16", tp)
    assert torch.equal(weights.gate.data, MATRICES["gate"][:, : WIDTH // tp])
    assert torch.equal(weights.up.data, MATRICES["up"][:, : WIDTH // tp])
    assert torch.equal(weights.down.data, MATRICES["down"][:, :, : WIDTH // tp])


@pytest.mark.parametrize("group", [32, 128])
def test_compressed_tensors_int4_goes_in_unchanged(tmp_path, group):
    codes = {name: torch.randint(-8, 8, shape, dtype=torch.int8, generator=SEEDED) for name, shape in SHAPES.items()}
    packed = {name: torch.stack([pack_to_int32(expert, 4) for expert in experts]) for name, experts in codes.items()}
    scales = {name: matrix[:, :, ::group].abs() for name, matrix in MATRICES.items()}
    write(tmp_path, per_expert(packed, "weight_packed") | per_expert(scales, "weight_scale"))
    as_int4, as_fp32 = weights_of(tmp_path, "int4"), weights_of(tmp_path, "fp32")
    for name in SHAPES:
        values = codes[name] * scales[name].float().repeat_interleave(group, 2)
        assert torch.equal(getattr(as_int4, name).data, packed[name])
        assert torch.equal(getattr(as_int4, name).decode(2), values[2])
        assert torch.equal(getattr(as_fp32, name).data, values)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"down_proj.weight": GATE_UP}, "no tensor is named like an expert's"),
        ({**LAYOUTS["fused"], "experts.down_proj_bias": GATE_UP[:, 0]}, "has no model.*experts.gate_up_proj.bias"),
        (
            {name: t.to(torch.float8_e4m3fn) for name, t in LAYOUTS["fused"].items()},
            "gate_up_proj is F8_E4M3, but has no scales",
        ),
        ({name: t[:3] for name, t in LAYOUTS["fused"].items()}, r"is \[3, 512, 128\], but the config has an expert 3"),
        ({name: t for name, t in LAYOUTS["per_expert"].items() if ".3.up" not in name}, "no model.*experts.3.up_proj"),
        ({name: t / 0 for name, t in LAYOUTS["fused"].items()}, "NaN or infinity"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, tensors, cause):
    with pytest.raises(BadInput, match=cause):
        weights_of(write(tmp_path, tensors), "bf16")


def test_a_cut_file_and_a_missing_layer_are_named(tmp_path):
    file = write(tmp_path, LAYOUTS["fused"]) / "model.safetensors"
    with pytest.raises(BadInput, match="layer 0 has no experts; those that do run from 3 to 3"):
        weights_of(tmp_path, "bf16", layer=0)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(BadInput, match=r"not downloaded whole: it ends before .*experts.gate_up_proj does"):
        weights_of(tmp_path, "bf16")


@pytest.mark.parametrize(
    ("zero_experts", "router", "cause"),
    [
        ([0, 1, 2, 3], 1, "experts of zeros"),
        ([2, 3], 1, "experts of zeros"),
        ([], 0, "all zeros"),
        ([], torch.nan, "NaN"),
    ],
)
def test_a_checkpoint_that_could_prove_nothing_is_refused(tmp_path, zero_experts, router, cause):
    down = MATRICES["down"].index_fill(0, torch.tensor(zero_experts, dtype=torch.long), 0)
    write(tmp_path, per_expert(MATRICES | {"down": down}) | {"gate.weight": MATRICES["up"][:, 0] * router})
    with pytest.raises(BadInput, match=cause):
        weights_of(tmp_path, "bf16")


def test_one_dead_expert_is_no_damage(tmp_path):
    write(tmp_path, per_expert(MATRICES | {"down": MATRICES["down"].index_fill(0, torch.tensor([3]), 0)}))
    assert weights_of(tmp_path, "bf16").down.data.flatten(1).any(1).tolist() == [True, True, True, False]
