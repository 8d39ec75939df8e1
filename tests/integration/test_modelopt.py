"""Checkpoints as NVIDIA's ModelOpt exports them. Importing it takes many seconds."""

import pytest
import torch
from safetensors.torch import load_file
from tiny_checkpoints import tiny_model, weights_of

from pytest_moeperf import Arithmetic
from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.formats import get_format
from pytest_moeperf.models.files import ModelFiles
from pytest_moeperf.ops.quantizing import quantized

pytestmark = pytest.mark.filterwarnings("ignore")


def exported(folder, recipe):
    """Returns the matrices as they were before it quantized them."""
    from modelopt.torch import export, quantization

    model = tiny_model("Qwen3Moe", num_hidden_layers=1, architectures=["Qwen3MoeForCausalLM"]).bfloat16()
    experts = model.model.layers[0].mlp.experts
    matrices = [matrix.detach().float() for matrix in (*experts.gate_up_proj.chunk(2, 1), experts.down_proj)]
    quantization.quantize(model, getattr(quantization, f"{recipe}_CFG"), lambda module: module(torch.arange(64)[None]))
    export.export_hf_checkpoint(model, export_dir=folder)
    return dict(zip(("gate", "up", "down"), matrices, strict=True))


# Each limit lies just above what rounding to that format costs normal weights.
@pytest.mark.parametrize(
    ("recipe", "holder", "limit"),
    [
        ("NVFP4_DEFAULT", "nvfp4", 0.1),
        ("W4A16_NVFP4", "nvfp4", 0.1),
        ("NVFP4_MLP_WEIGHT_ONLY", "nvfp4", 0.11),
        ("W4A8_NVFP4_FP8", "nvfp4", 0.11),
        ("MXFP4_DEFAULT", "mxfp4", 0.12),
        ("MXFP8_DEFAULT", "mxfp8", 0.03),
        ("FP8_DEFAULT", "fp8_tensor", 0.03),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8_channel", 0.03),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", "fp8_block", 0.03),
        ("INT4_BLOCKWISE_WEIGHT_ONLY", "gptq", 0.125),
        ("W4A8_AWQ_BETA", "gptq", 0.125),
        ("INT8_WEIGHT_ONLY", "int8", 0.01),
        ("INT8_SMOOTHQUANT", "int8", 0.01),
    ],
)
def test_a_recipe_gives_the_models_weights_and_its_own_format_loses_nothing(tmp_path, recipe, holder, limit):
    originals = exported(tmp_path, recipe)
    floats, held = weights_of(tmp_path, "fp32"), weights_of(tmp_path, holder)
    assert holder in RealLayer(ModelFiles(tmp_path), None).model.facts.exact_formats
    for name, original in originals.items():
        read = getattr(floats, name).data
        assert (read - original).norm() / original.norm() < limit
        torch.testing.assert_close(getattr(held, name).decode(1), read[1], rtol=1e-6, atol=0)


def test_nvfp4_is_decoded_as_modelopt_decodes_it(tmp_path):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    originals, stored = exported(tmp_path, "NVFP4_DEFAULT"), load_file(tmp_path / "model.safetensors")
    weights = weights_of(tmp_path, "nvfp4")
    assert RealLayer(ModelFiles(tmp_path), None).treatment(get_format("nvfp4")) == "as stored"
    for name, original in originals.items():
        stem = f"model.layers.0.mlp.experts.2.{name}_proj.weight"
        theirs = NVFP4QTensor(original.shape[1:], torch.float32, stored[stem]).dequantize(
            scale=stored[f"{stem}_scale"], double_scale=stored[f"{stem}_scale_2"], block_sizes={-1: 16}
        )
        torch.testing.assert_close(getattr(weights, name).decode(2), theirs, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "fields", "arguments"),
    [
        ("NVFP4", {"activations": "nvfp4", "per_tensor": True}, {"block_size": 16}),
        ("NVFP4", {"activations": "nvfp4", "per_tensor": True, "group": 32}, {"block_size": 32}),
        ("MXFP4", {"activations": "mxfp4"}, {"block_size": 32}),
        ("MXFP8", {"activations": "mxfp8"}, {}),
        ("FP8", {"activations": "fp8", "per_tensor": True}, {}),
    ],
)
def test_activations_are_quantized_as_modelopt_does(kind, fields, arguments):
    from modelopt.torch.quantization import qtensor

    x = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 1, 64)[:, None]
    codes, *scales = getattr(qtensor, f"{kind}QTensor").quantize(x.clone(), **arguments)
    named_scales = dict(zip(("scale", "double_scale"), scales, strict=False))
    theirs = codes.dequantize(**named_scales, **({"block_sizes": {-1: arguments["block_size"]}} if arguments else {}))
    # A neighbouring code would differ by a sixteenth at least.
    torch.testing.assert_close(quantized(x, Arithmetic(**fields)), theirs, rtol=1e-6, atol=0)
