"""A published model, from the hub. It is a 2.7 GB download."""

import gguf
import torch
from moe_blocks import error_against_block, our_layer
from transformers import AutoModelForCausalLM

from pytest_moeperf.models.files import ModelFiles

GRANITE, LAYER = "ibm-granite/granite-3.1-1b-a400m-instruct", 12


def test_the_reference_gives_what_transformers_gives():
    block = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).model.layers[LAYER].block_sparse_moe
    error = error_against_block(ModelFiles(GRANITE), LAYER, block.float())
    print(f"relative error: {error:.2g}")
    assert error < 1e-5


def test_the_layer_as_a_gguf_file_gives_the_same_reference(tmp_path):
    """transformers supplies the tensors and the gguf package writes them, so neither side is ours."""
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    block, config = model.model.layers[LAYER].block_sparse_moe.float().requires_grad_(False), model.config
    writer = gguf.GGUFWriter(tmp_path / "granite.gguf", "granitemoe")
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_tensor(f"blk.{LAYER}.ffn_gate_inp.weight", block.router.weight.numpy())
    matrices = (*block.experts.gate_up_proj.chunk(2, 1), block.experts.down_proj)
    for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
        stored = gguf.quantize(matrix.contiguous().numpy(), gguf.GGMLQuantizationType.BF16)
        writer.add_tensor(f"blk.{LAYER}.ffn_{name}_exps.weight", stored, raw_dtype=gguf.GGMLQuantizationType.BF16)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    from_gguf, from_safetensors = (
        our_layer(ModelFiles(each), LAYER)[1] for each in (tmp_path / "granite.gguf", GRANITE)
    )
    assert torch.equal(from_gguf, from_safetensors)
