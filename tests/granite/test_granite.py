"""A published model, from the hub. It is a 2.7 GB download."""

import torch
from moe_blocks import error_against_block
from transformers import AutoModelForCausalLM

from pytest_moeperf.models.files import ModelFiles

GRANITE, LAYER = "ibm-granite/granite-3.1-1b-a400m-instruct", 12


def test_the_reference_gives_what_transformers_gives():
    block = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).model.layers[LAYER].block_sparse_moe
    error = error_against_block(ModelFiles(GRANITE), LAYER, block.float())
    print(f"relative error: {error:.2g}")
    assert error < 1e-5
