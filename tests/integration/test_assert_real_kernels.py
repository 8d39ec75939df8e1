"""The experts of transformers and torch's grouped GEMM, checked on their tensors as they hold them."""

import pytest
import torch
import torch.nn.functional as F

from pytest_moeperf import assert_grouped_gemm_close, assert_moe_close

transformers = pytest.importorskip("transformers")

TOKENS, HIDDEN, EXPERTS = 12, 64, 4
IMPLEMENTATIONS = ["eager", "grouped_mm", "batched_mm"]


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def filled(module, deviation=HIDDEN**-0.5):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=deviation)
    return module.bfloat16()


def routed_tokens():
    topk_weights, topk_ids = torch.randn(TOKENS, EXPERTS).softmax(1).bfloat16().topk(2)
    return torch.randn(TOKENS, HIDDEN).bfloat16(), topk_weights, topk_ids


def gpt_oss_experts(implementation):
    """Gate and up are large enough to be clamped. With equal widths, no shape says that `down_proj` is transposed."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_local_experts": EXPERTS}
    config = transformers.GptOssConfig(**sizes, experts_implementation=implementation)
    experts = filled(transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config), 0.5)
    biases = {"w13_bias": experts.gate_up_proj_bias, "w2_bias": experts.down_proj_bias}
    return experts, {"activation": "swiglu_oai", **biases}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_qwen3(implementation):
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": 32, "num_experts": EXPERTS}
    config = transformers.Qwen3MoeConfig(**sizes, experts_implementation=implementation)
    experts = filled(transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeExperts(config))
    x, topk_weights, topk_ids = routed_tokens()
    layer = (x, experts.gate_up_proj, experts.down_proj, topk_weights, topk_ids)
    assert_moe_close(experts(x, topk_ids, topk_weights), *layer)

    one_too_large = topk_weights.clone()
    one_too_large[7, 0] *= 1.1
    with pytest.raises(AssertionError, match="worst token, token 7"):
        assert_moe_close(experts(x, topk_ids, one_too_large), *layer)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_gpt_oss_with_its_biases_and_its_transposed_interleaved_weights(implementation):
    experts, keywords = gpt_oss_experts(implementation)
    x, topk_weights, topk_ids = routed_tokens()
    layer = (x, experts.gate_up_proj, experts.down_proj, topk_weights, topk_ids)
    assert_moe_close(experts(x, topk_ids, topk_weights), *layer, **keywords)

    experts.limit = 7.5
    with pytest.raises(AssertionError, match="wrong result"):
        assert_moe_close(experts(x, topk_ids, topk_weights), *layer, **keywords)


def test_gpt_oss_in_the_mxfp4_blocks_of_its_checkpoint():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, keywords = gpt_oss_experts("eager")
    w13, w2 = (torch.randint(256, (EXPERTS, rows, HIDDEN // 32, 16)).byte() for rows in (2 * HIDDEN, HIDDEN))
    w13_scale, w2_scale = (torch.randint(121, 126, blocks.shape[:3]).byte() for blocks in (w13, w2))
    experts.gate_up_proj.data = convert_moe_packed_tensors(w13, w13_scale)
    experts.down_proj.data = convert_moe_packed_tensors(w2, w2_scale)
    x, topk_weights, topk_ids = routed_tokens()
    layer, keywords = (x, w13, w2, topk_weights, topk_ids), keywords | {"w13_scale": w13_scale, "w2_scale": w2_scale}
    assert_moe_close(experts(x, topk_ids, topk_weights), *layer, **keywords)

    experts.down_proj.data[2, 32:, 9] *= 2
    with pytest.raises(AssertionError, match="column 9"):
        assert_moe_close(experts(x, topk_ids, topk_weights), *layer, **keywords)


def test_llama4_with_its_routing_weight_on_the_input():
    config = transformers.Llama4TextConfig(hidden_size=HIDDEN, intermediate_size=32, num_local_experts=EXPERTS)
    block = filled(transformers.models.llama4.modeling_llama4.Llama4TextMoe(config))
    torch.nn.init.zeros_(block.shared_expert.down_proj.weight)
    x = torch.randn(2, TOKENS // 2, HIDDEN).bfloat16()
    output, logits = block(x)
    chosen, topk_ids = logits.topk(1)
    layer = (x, block.experts.gate_up_proj, block.experts.down_proj, chosen.sigmoid(), topk_ids)
    assert_moe_close(output, *layer, apply_router_weight_on_input=True)

    block.experts.act_fn = torch.nn.Hardswish()
    with pytest.raises(AssertionError, match="wrong result"):
        assert_moe_close(block(x)[0], *layer, apply_router_weight_on_input=True)


def test_grouped_mm_with_an_idle_expert_and_rows_to_spare():
    x, w = torch.randn(20, HIDDEN).bfloat16(), torch.randn(EXPERTS, 32, HIDDEN).bfloat16()
    offsets, one_early = torch.tensor([[3, 3, 11, 18], [3, 3, 10, 18]], dtype=torch.int32)
    assert_grouped_gemm_close(F.grouped_mm(x, w.mT, offs=offsets), x, w, offsets=offsets)

    with pytest.raises(AssertionError, match="row 10"):
        assert_grouped_gemm_close(F.grouped_mm(x, w.mT, offs=one_early), x, w, offsets=offsets)
