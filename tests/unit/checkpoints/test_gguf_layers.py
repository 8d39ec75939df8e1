"""What llama.cpp computes from a GGUF file, much of which is in its code and not in the file."""

import gguf
import pytest
import torch
from tiny_checkpoints import HIDDEN, MATRICES, SEEDED, WIDTH, E, weights_of, write_gguf

from pytest_moeperf import Model
from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.formats import get_format
from pytest_moeperf.models.files import ModelFiles
from pytest_moeperf.models.presets import parse_model

Q8_0 = gguf.GGMLQuantizationType.Q8_0
CAPS = {"{}.activation.situ_beta": 4.0, "{}.activation.situ_linear_beta": 25.0}
FOLDED = {"prism.hadamard.version": 1}


@pytest.mark.parametrize(
    ("family", "keys", "meant"),
    [
        ("deepseek4", {"{}.swiglu_clamp_exp": [0.0, 10.0]}, {"activation": "clamped_silu", "limit": 10}),
        ("glm5-next", {"{}.swiglu_clamp_exp": 10.0}, {"activation": "clamped_silu", "limit": 10}),
        ("step35", {"{}.swiglu_clamp_exp": [0.0, 7.0]}, {"activation": "silu_then_clamp", "limit": 7}),
        ("step35", {"{}.swiglu_clamp_exp": [7.0, 0.0], "{}.swiglu_clamp_shexp": [7.0, 7.0]}, {}),
        ("gemma4", {}, {"activation": "gelu_tanh"}),
        ("minimax-m3", {}, {"activation": "swiglu_oai", "limit": 7}),
        ("kimi-k3", CAPS, {"activation": "soft_caps", "limit": 4, "up_limit": 25}),
        ("kimi-k3", {"{}.expert_latent_length": 64}, {"hidden": 64}),
        ("qwen35moe", FOLDED | {"prism.hadamard.weight_names": ["output.weight"]}, {}),
    ],
)
def test_the_layer_of_each_architecture(tmp_path, family, keys, meant):
    file, _ = write_gguf(tmp_path, Q8_0, family=family, keys=keys)
    assert parse_model(str(file)) == Model(E, 2, **{"hidden": HIDDEN, "intermediate": WIDTH} | meant)


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("smallthinker", {}, "lacks the activation 'gated_relu'"),
        ("qwen3moe", {"{}.expert_output_gain": 2.0}, "compute: qwen3moe.expert_output_gain"),
        ("qwen35moe", FOLDED | {"prism.hadamard.weight_names": ["blk.1.ffn_up_exps.weight"]}, "compute: prism.had"),
    ],
)
def test_a_layer_that_the_suite_lacks_is_refused_with_its_shape(tmp_path, family, keys, cause):
    file, _ = write_gguf(tmp_path, Q8_0, family=family, keys=keys)
    with pytest.raises(BadInput, match=cause) as refusal:
        RealLayer(ModelFiles(file), None)
    assert parse_model(str(refusal.value).split()[-1]) == Model(E, 2, HIDDEN, WIDTH)


@pytest.mark.parametrize("name", ["ffn_up_exps.offset", "ffn_post_exp_norm.weight"])
def test_an_unknown_tensor_of_the_experts_is_named(tmp_path, name):
    file, _ = write_gguf(tmp_path, Q8_0, tensors={name: torch.ones(E), "ffn_down_exps.input_scale": torch.ones(E)})
    with pytest.raises(BadInput, match=f"blk.1.{name} belongs to the experts"):
        RealLayer(ModelFiles(file), None)


@pytest.mark.parametrize(("factors", "exact"), [([0.5, 1.5, 2, 3], False), ([1.0] * E, True)])
def test_each_experts_scale_is_applied(tmp_path, factors, exact):
    file, decoded = write_gguf(tmp_path, Q8_0, tensors={"ffn_down_exps.scale": (factors := torch.tensor(factors))})
    weights = weights_of(file, "fp32")
    assert torch.equal(weights.down.data, decoded["down"] * factors[:, None, None])
    assert torch.equal(weights.up.data, decoded["up"])
    assert (RealLayer(ModelFiles(file), None).treatment(get_format("q8_0")) == "as stored") == exact


@pytest.mark.parametrize("function", [3, 4])
def test_gating_functions(tmp_path, function):
    correction, x = torch.tensor([0.3, -0.2, 0, 0.1]), torch.randn(64, HIDDEN, generator=SEEDED).double()
    keys = {"{}.expert_gating_func": function, "{}.expert_weights_norm": function == 4}
    file, _ = write_gguf(tmp_path, Q8_0, keys=keys, tensors={"exp_probs_b.bias": correction})
    weights, ids = RealLayer(ModelFiles(file), None).router.choose(x, E, 2)
    logits = x @ MATRICES["up"][:, 0].double().T
    scores = logits if function == 3 else logits.exp().log1p().sqrt()
    assert torch.equal(ids, (scores + correction).topk(2).indices)
    chosen = scores.gather(1, ids).exp() if function == 3 else scores.gather(1, ids)
    torch.testing.assert_close(weights, 2.5 * chosen / chosen.sum(1, keepdim=True))


def test_an_unknown_gating_function_is_said(tmp_path):
    file, _ = write_gguf(tmp_path, Q8_0, keys={"{}.expert_gating_func": 9})
    assert "gating function 9, is not understood" in parse_model(str(file)).facts.notes[0]
