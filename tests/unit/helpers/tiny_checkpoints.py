"""Small checkpoints for tests to write and read. transformers takes seconds to import, so only its users do."""

import json

import gguf
import torch
from safetensors.torch import save_file

from pytest_moeperf import Case
from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.models.files import ModelFiles
from pytest_moeperf.models.model import rank_share
from pytest_moeperf.ops import operation_of

TEXT = "the quick brown fox\njumps over the lazy dog\n" * 4
E, HIDDEN, WIDTH = 4, 128, 256
CONFIG = {"num_local_experts": E, "num_experts_per_tok": 2, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
BLOCK = "model.layers.3.mlp."
SHAPES = {"gate": (E, WIDTH, HIDDEN), "up": (E, WIDTH, HIDDEN), "down": (E, HIDDEN, WIDTH)}
SEEDED = torch.Generator().manual_seed(0)
MATRICES = {name: (torch.randn(shape, generator=SEEDED) / 12).bfloat16() for name, shape in SHAPES.items()}
GATE_UP = torch.cat([MATRICES["gate"], MATRICES["up"]], 1)


def per_expert(matrices, suffix="weight"):
    return {f"experts.{e}.{name}_proj.{suffix}": matrices[name][e] for name in matrices for e in range(E)}


LAYOUTS = {
    "per_expert": per_expert(MATRICES),
    "fused": {"experts.gate_up_proj": GATE_UP, "experts.down_proj": MATRICES["down"]},
    "transposed": {"experts.gate_up_proj": GATE_UP.mT, "experts.down_proj": MATRICES["down"].mT},
}


def write(folder, tensors, config=CONFIG):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({BLOCK + name: t.contiguous().clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def weights_of(folder, weight_format, tp=1, layer=None):
    real = RealLayer(ModelFiles(folder), layer)
    case = Case(model=rank_share(real.model, tp, 1), format=weight_format, source=real.source)
    return operation_of(case).weights(case, lambda _: None)


def tiny_model(family, **fields):
    import transformers

    torch.manual_seed(0)
    small = {"num_hidden_layers": 2, "vocab_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = getattr(transformers, f"{family}Config")(**{**CONFIG, **small, **fields}, initializer_range=0.1)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def save_tiny(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    model, words = tiny_model("Mixtral"), {word: n for n, word in enumerate(["?", *sorted(set(TEXT.split()))])}
    tokenizer = Tokenizer(models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)


def _blocks(matrices, kind):
    if kind != gguf.GGMLQuantizationType.NVFP4:
        return gguf.quantize(matrices.float().numpy(), kind)
    # The package cannot quantize to this type. Each block begins with four scales, which have no sign.
    blocks = torch.randint(256, (*matrices.shape[:2], matrices.shape[2] // 64, 36), generator=SEEDED).byte()
    blocks[..., :4] &= 0x7F
    return blocks.flatten(2).numpy()


def write_gguf(folder, kind, layers=(1,), family="qwen3moe", keys=(), tensors=(), **options):
    """Returns the first file, and what the gguf package decodes each matrix to. `{}` in a key is the family."""
    writer, decoded = gguf.GGUFWriter(folder / "Tiny.gguf", family, **options), {}
    for key, value in dict(keys).items():
        writer.add_key_value(key.format(family), value, gguf.GGUFValueType.get_type(value))
    for name, tensor in dict(tensors).items():
        writer.add_tensor(f"blk.{layers[0]}.{name}", tensor.numpy())
    writer.add_expert_count(E)
    writer.add_expert_used_count(2)
    writer.add_embedding_length(HIDDEN)
    writer.add_expert_feed_forward_length(WIDTH)
    writer.add_token_list([f"word {number}" for number in range(5000)])
    writer.add_token_types([1] * 5000)
    writer.add_expert_weights_scale(2.5)
    for layer in layers:
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", MATRICES["up"][:, 0].float().numpy())
        for name, matrices in MATRICES.items():
            stored = _blocks(matrices, kind)
            writer.add_tensor(f"blk.{layer}.ffn_{name}_exps.weight", stored, raw_dtype=kind)
            decoded[name] = torch.from_numpy(gguf.dequantize(stored, kind).copy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return min(folder.glob("*.gguf")), decoded
