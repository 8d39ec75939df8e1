"""From what people write for a model to its shape."""

import json
import sys
from dataclasses import replace
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import huggingface_hub
import pytest
import transformers

from pytest_moeperf import Model
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.models.files import ModelFiles
from pytest_moeperf.models.model import rank_share
from pytest_moeperf.models.presets import PRESETS, parse_model

SHAPE = Model(24, 3, 1536, 352)
E, K, HIDDEN, WIDTH, DENSE = 24, 3, 1536, 352, 5120
PLAIN = {"num_local_experts": E, "num_experts_per_tok": K, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
WITH_DENSE = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "intermediate_size": DENSE}
QWEN = {"num_experts": E, "num_experts_per_tok": K, **WITH_DENSE}
DEEPSEEK = {"n_routed_experts": E, "num_experts_per_tok": K, **WITH_DENSE}
FAMILIES = {
    "Mixtral": PLAIN,
    "GraniteMoe": PLAIN,
    "GptOss": PLAIN,
    "Phimoe": PLAIN,
    "MiniMax": PLAIN,
    "MiniMaxM2": PLAIN,
    "Qwen2Moe": QWEN,
    "Qwen3Moe": QWEN,
    "Qwen3Next": QWEN,
    "Lfm2Moe": QWEN,
    "DeepseekV2": DEEPSEEK,
    "DeepseekV3": DEEPSEEK,
    "Glm4Moe": DEEPSEEK,
    "Dots1": DEEPSEEK,
    "NemotronH": DEEPSEEK,
    "Olmoe": {"num_experts": E, "num_experts_per_tok": K, "hidden_size": HIDDEN, "intermediate_size": WIDTH},
    "Jamba": {"num_experts": E, "num_experts_per_tok": K, "hidden_size": HIDDEN, "intermediate_size": WIDTH},
    "HunYuanMoEV1": {"num_experts": E, "moe_topk": [K] * 32, "hidden_size": HIDDEN, "intermediate_size": WIDTH},
    "Ernie4_5_Moe": {"moe_num_experts": E, "moe_k": K, **WITH_DENSE},
    "LongcatFlash": {"n_routed_experts": E, "moe_topk": K, "hidden_size": HIDDEN, "expert_ffn_hidden_size": WIDTH},
    "Dbrx": {"d_model": HIDDEN, "ffn_config": {"moe_num_experts": E, "moe_top_k": K, "ffn_hidden_size": WIDTH}},
    "Llama4": {"text_config": {**PLAIN, "intermediate_size_mlp": DENSE}},
    "Qwen3VLMoe": {"text_config": QWEN},
    "Glm4vMoe": {"text_config": DEEPSEEK},
    "Qwen3OmniMoe": {"thinker_config": {"text_config": QWEN}},
    "Gemma4": {"text_config": {"enable_moe_block": True, "num_experts": E, "top_k_experts": K, **WITH_DENSE}},
}


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "config.json").write_bytes((text if isinstance(text, str) else json.dumps(text)).encode(encoding))
        return parse_model("config.json", tmp_path)

    return read_text


@pytest.mark.parametrize("family", FAMILIES)
def test_configs_as_transformers_writes_them(tmp_path, family):
    getattr(transformers, f"{family}Config")(**FAMILIES[family]).save_pretrained(tmp_path)
    model = parse_model(str(tmp_path))
    assert model == parse_model(str(tmp_path / "config.json"))
    assert str(model) == str(SHAPE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("indent", "newline"), [(None, "\n"), (4, "\r\n"), ("\t", "\n")])
def test_configs_as_people_save_them(read, encoding, indent, newline):
    text = json.dumps({**QWEN, "note": "模型"}, indent=indent, ensure_ascii=False) + "\n\n"
    assert read(text.replace("\n", newline), encoding) == SHAPE


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (transformers.LlamaConfig().to_json_string(), "dense model"),
        (transformers.Gemma4Config().to_json_string(), "dense model"),
        ({**PLAIN, "is_moe": False}, "dense model: it has fields for experts, but is_moe is false"),
        ({**PLAIN, "swiglu_limit": "high"}, "swiglu_limit must be a number"),
        ({**PLAIN, "num_experts": 8}, "ambiguous: num_local_experts is 24 but num_experts is 8"),
        ({"encoder": PLAIN, "decoder": {**PLAIN, "hidden_size": 64}}, "ambiguous: encoder is .* but decoder is"),
        ({**PLAIN, "num_experts_per_tok": [2, 4]}, "num_experts_per_tok lists different values"),
        ({**PLAIN, "num_experts_per_tok": None}, "experts but no top_k"),
        ({**PLAIN, "num_experts_per_tok": 25}, "cannot exceed experts"),
        ({**PLAIN, "hidden_size": "wide"}, "hidden_size must be"),
        ({**PLAIN, "hidden_size": 1 << 40}, "hidden_size must be"),
        ('{"num_experts": 8,', "as JSON: .* line 1"),
        ("", "as JSON"),
        ("[]", "must hold a JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_config_names_its_cause(read, config, cause):
    with pytest.raises(BadInput, match=cause):
        read(config)


@pytest.mark.parametrize(
    ("fields", "meant"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, {"activation": "gelu_tanh"}),
        ({"swiglu_limit": 10.0}, {"activation": "clamped_silu", "limit": 10}),
        ({"swiglu_limit": 7, "swiglu_alpha": 1.5}, {"activation": "swiglu_oai", "limit": 7, "alpha": 1.5}),
        ({"swiglu_limit": 7, "model_type": "gpt_oss"}, {"activation": "swiglu_oai", "limit": 7, "biases": True}),
        ({"mlp_gate_softcap": 4, "mlp_up_softcap": 25}, {"activation": "soft_caps", "limit": 4, "up_limit": 25}),
        ({"hidden_act": "situ", "activation_situ_beta": 4}, {"activation": "soft_caps", "limit": 4}),
        ({"swiglu_limits": [3, 0]}, {"activation": "silu_then_clamp", "limit": 3}),
        ({"swiglu_limits": [3, 0], "first_k_dense_replace": 1, "num_hidden_layers": 2}, {}),
    ],
)
def test_what_a_config_says_of_its_activation(read, fields, meant):
    assert read(QWEN | fields) == Model(E, K, HIDDEN, WIDTH, **meant)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"hidden_act": None}, "SiLU is assumed"),
        ({"expert_swiglu_limit_list": [0, 0, 4]}, "layer 2 is clamped at 4; this is layer 0"),
        ({"zero_expert_num": 8}, "also picks among 8 experts without weights"),
        ({"router_bias": True, "mlp_alpha_factor": 3.5, "latent_moe_use_norm": True}, None),
        ({}, None),
    ],
)
def test_what_is_assumed_or_left_out_is_said(moeperf, read, fields, said):
    read(QWEN | {"hidden_act": "silu"} | fields)
    note = json.loads(moeperf("model", "config.json", "--json", "--kernel=torch.int4")[1])["note"]
    assert said in note if said else note is None


@pytest.mark.parametrize("fields", [{"hidden_act": "mish"}, {"hidden_act": "gelu", "swiglu_limit": 3}])
def test_an_activation_that_the_suite_lacks_is_refused_with_the_shape_to_give_instead(read, fields):
    with pytest.raises(BadInput, match=f"lacks the activation '.*{fields['hidden_act']}'") as refusal:
        read(QWEN | fields)
    assert parse_model(str(refusal.value).split()[-1]) == Model(E, K, HIDDEN, WIDTH)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"moe_gate_clamp": 3}, "may change what the experts compute: moe_gate_clamp"),
        ({"mlp_gate_softcap": 4, "swiglu_limit": 3}, "lacks the activation 'clamped soft_caps'"),
    ],
)
def test_a_key_that_would_be_left_out_is_refused_with_the_shape_to_give_instead(read, fields, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        read(QWEN | fields)
    assert parse_model(str(refusal.value).split()[-1]) == Model(E, K, HIDDEN, WIDTH)


def test_a_layer_may_have_its_own_clamp(read, tmp_path):
    read(QWEN | {"expert_swiglu_limit_list": [0, 0, 4]})
    assert parse_model("config.json", tmp_path, layer=2).limit == 4


def test_mistrals_params(tmp_path):
    experts = {"num_experts": E, "num_experts_per_tok": K}
    for outer, inner in ((DENSE, {"expert_hidden_dim": WIDTH}), (WIDTH, {})):
        params = {"dim": HIDDEN, "hidden_dim": outer, "n_layers": 5, "moe": experts | inner}
        (tmp_path / "params.json").write_text(json.dumps(params))
        assert (model := parse_model(str(tmp_path)), model.facts.moe_layers) == (SHAPE, 5)


def test_the_stored_quantization_is_reported(read):
    stored = {
        "quant_method": "compressed-tensors",
        "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}},
    }
    assert read(QWEN | {"quantization_config": stored}).facts.quantization == "compressed-tensors, 4 bits, groups of 32"


# These are the fields in which the published config differs from the defaults.
NEMOTRON_3_NANO = {
    "hidden_size": 2688,
    "moe_intermediate_size": 1856,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
}
NEMOTRON_3_NANO["hybrid_override_pattern"] = "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*EMEMEMEME"


@pytest.mark.parametrize(
    ("preset", "family", "fields"),
    [
        ("deepseek-v3", "DeepseekV3", {}),
        ("glm-4.5-air", "Glm4Moe", {}),
        ("mixtral-8x7b", "Mixtral", {}),
        ("gpt-oss-120b", "GptOss", {}),
        ("llama-4-scout", "Llama4", {}),
        ("qwen3-next-80b-a3b", "Qwen3Next", {}),
        ("nemotron-3-nano", "NemotronH", NEMOTRON_3_NANO),
    ],
)
def test_presets_equal_the_configs_of_transformers(read, preset, family, fields):
    theirs, ours = read(getattr(transformers, f"{family}Config")(**fields).to_json_string()), PRESETS[preset]
    assert replace(theirs, name=preset) == ours
    assert theirs.facts.notes == ()
    assert (theirs.facts.moe_layers, theirs.facts.shared_experts) == (ours.facts.moe_layers, ours.facts.shared_experts)


def test_a_ranks_share():
    assert rank_share(PRESETS["kimi-k2"], 4, 8) == Model(48, 8, 7168, 512, "kimi-k2_tp4_ep8", ep=8)
    assert rank_share(PRESETS["mixtral-8x7b"], 1, 8) == Model(1, 2, 4096, 14336, "mixtral-8x7b_ep8", ep=8)
    with pytest.raises(BadInput, match="5 expert-parallel ranks cannot share"):
        rank_share(PRESETS["kimi-k2"], 1, 5)


def test_the_command_shows_the_shape_and_the_plan(moeperf):
    code, out, _ = moeperf("model", "Kimi-K2", "--json", "--tp=2", "--memory=3GiB", "--kernel=torch.int4")
    facts = json.loads(out)
    assert (code, *(facts[name] for name in ("experts", "top_k", "hidden", "intermediate"))) == (0, 384, 8, 7168, 1024)
    (plan,) = facts["plan"]
    assert 8 <= plan["experts"] < 384
    assert 0 < plan["bytes"] <= 3 << 30


def test_a_hub_id_without_the_extra_says_what_to_install(moeperf, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    code, _, err = moeperf("model", "someone/something")
    assert code == 2
    assert "install the `hub` extra" in err


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A hub on this machine that serves a folder, and like most mirrors gives a bare 404 for the rest."""

    class Files(SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", sha256(self.path.encode()).hexdigest())
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **here))
        cached = partial(huggingface_hub.try_to_load_from_cache, cache_dir=here["cache_dir"])
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
        yield tmp_path
        server.shutdown()


def test_a_cached_checkpoint_without_an_index_opens_offline(mirror, monkeypatch):
    for name in ("single", "absent"):
        transformers.MixtralConfig(**PLAIN).save_pretrained(mirror / f"acme/{name}/resolve/main")
    (mirror / "acme/single/resolve/main/model.safetensors").write_bytes(b"weights")
    huggingface_hub.hf_hub_download("acme/single", "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert ModelFiles("acme/single").find("model.safetensors.index.json") is None
    assert ModelFiles("acme/single").need("model.safetensors").read_bytes() == b"weights"
    with pytest.raises(BadInput, match="the hub did not give"):
        ModelFiles("acme/absent").find("model.safetensors.index.json")


def test_a_hub_id(mirror, monkeypatch):
    transformers.MixtralConfig(**PLAIN).save_pretrained(mirror / "acme/moe/resolve/main")
    assert parse_model("acme/moe") == SHAPE
    assert ModelFiles("acme/moe").find("model.safetensors.index.json") is None
    with pytest.raises(BadInput, match=r"no folder acme/other, and the hub did not give its config\.json"):
        parse_model("acme/other")
    # The hub is asked once for each file.
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert parse_model("acme/moe") == SHAPE


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("activation=gleu", "activation"),
        ("limit=7", "silu has no limit"),
        ("activation=clamped_silu", "needs a limit"),
        ("activation=soft_caps,alpha=2", "soft_caps has no alpha"),
    ],
)
def test_a_shape_with_a_setting_that_would_be_ignored_is_refused(more, cause):
    with pytest.raises(BadInput, match=cause):
        parse_model(f"experts=8,top_k=2,hidden=64,intermediate=64,{more}")


@pytest.mark.parametrize(("frequency", "layers"), [(1, 5), (2, 2), ([0, 0, 1, 1, 0, 1], 3)])
def test_layers_may_have_experts_at_a_frequency(read, frequency, layers):
    shape = {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 64}
    config = shape | {"num_hidden_layers": 6, "first_k_dense_replace": 1, "moe_layer_freq": frequency}
    assert read(config).facts.moe_layers == layers


@pytest.mark.parametrize("family", ["ergo", "muse_spark_text"])
def test_a_family_with_a_norm_after_each_expert_is_refused(tmp_path, family):
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(shape | {"model_type": family}))
    with pytest.raises(BadInput, match=r"post_expert_norm\. To run the shape alone"):
        parse_model(str(tmp_path))
