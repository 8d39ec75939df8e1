"""Quantized checkpoints. What each must decode to comes from the format's own library."""

from contextlib import nullcontext

import gguf
import pytest
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from tiny_checkpoints import CONFIG, HIDDEN, LAYOUTS, MATRICES, SEEDED, SHAPES, WIDTH, E, weights_of, write, write_gguf
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.formats import get_format
from pytest_moeperf.models.files import ModelFiles
from pytest_moeperf.models.presets import parse_model

TYPES = gguf.GGMLQuantizationType


def words(*shape):
    return torch.randint(-(1 << 31), 1 << 31, shape, generator=SEEDED).int()


def scales(*shape):
    return (torch.rand(shape, generator=SEEDED) / 50 + 0.01).half()


def written(folder, make, config=CONFIG):
    """`make` takes a matrix, and gives its tensors by suffix and what they stand for."""
    made = {(name, e): make(MATRICES[name][e].float()) for name in SHAPES for e in range(E)}
    tensors = {f"experts.{e}.{n}_proj.{part}": t for (n, e), (own, _) in made.items() for part, t in own.items()}
    write(folder, tensors, config)
    return made


def assert_decodes(folder, made, weight_format, treatment, tp=1):
    weights = weights_of(folder, weight_format, tp)
    assert RealLayer(ModelFiles(folder), None).treatment(get_format(weight_format)) == treatment
    for (name, expert), (_, values) in made.items():
        ours = getattr(weights, name).decode(expert)
        assert torch.equal(ours, values[: len(ours), : ours.shape[1]])


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("weight_format", ["fp8_block", "fp8_channel"])
def test_fp8(tmp_path, weight_format, tp):
    def make(matrix):
        block = weight_format == "fp8_block"
        stored = scales(*((len(matrix) // 128, matrix.shape[1] // 128) if block else (len(matrix), 1))).float()
        codes = (matrix * 500).to(torch.float8_e4m3fn)
        values = Fp8Dequantize(None)._dequantize_one(codes, stored, torch.float32)
        return {"weight": codes, "weight_scale_inv" if block else "weight_scale": stored}, values

    made = written(tmp_path, make)
    assert_decodes(tmp_path, made, weight_format, "as stored", tp)
    assert_decodes(tmp_path, made, "fp32", "decoded", tp)
    assert RealLayer(ModelFiles(tmp_path), None).treatment(get_format("int4")) == "requantized"


@pytest.mark.parametrize("tp", [1, 2])
def test_fp8_with_one_scale_for_each_matrix(tmp_path, tp):
    def make(matrix):
        codes, scale = (matrix * 500).to(torch.float8_e4m3fn), torch.tensor(0.003 * len(matrix))
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale

    assert_decodes(tmp_path, written(tmp_path, make), "fp8_tensor", "as stored", tp)


def test_gate_and_up_get_the_larger_of_their_scales(tmp_path):
    def make(matrix):
        codes, scale = (matrix * 500).to(torch.float8_e4m3fn), scales().float()
        return {"weight": codes, "weight_scale": scale}, codes.float() * scale

    made = written(tmp_path, make)
    weights = weights_of(tmp_path, "fp8_tensor")
    assert RealLayer(ModelFiles(tmp_path), None).treatment(get_format("fp8_tensor")) == "partly requantized"
    for name in ("gate", "up"):
        assert getattr(weights, name).scales[1] == max(made[own, 1][0]["weight_scale"] for own in ("gate", "up"))
        torch.testing.assert_close(getattr(weights, name).decode(1), made[name, 1][1], rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("weight_format", ["mxfp4", "gguf_mxfp4", "fp32"])
def test_the_mxfp4_of_gpt_oss(tmp_path, weight_format):
    tensors, values = {}, {}
    for name, rows, columns in (("gate_up_proj", 2 * WIDTH, HIDDEN), ("down_proj", HIDDEN, WIDTH)):
        blocks = words(E, rows, columns // 32, 4).view(torch.uint8)
        exponents = torch.randint(118, 124, blocks.shape[:3], generator=SEEDED).byte()
        tensors |= {f"experts.{name}_blocks": blocks, f"experts.{name}_scales": exponents}
        tensors[f"experts.{name}_bias"] = scales(E, rows).bfloat16()
        values[name] = convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32).mT
    weights = weights_of(write(tmp_path, tensors, CONFIG | {"model_type": "gpt_oss"}), weight_format)
    assert (weights.layer.activation, weights.layer.limit, weights.layer.biases) == ("swiglu_oai", 7, True)
    assert torch.equal(weights.gate.decode(1), values["gate_up_proj"][1, ::2])
    assert torch.equal(weights.up.decode(2), values["gate_up_proj"][2, 1::2])
    assert torch.equal(weights.down.decode(3), values["down_proj"][3])
    assert torch.equal(weights.up.bias.bfloat16(), tensors["experts.gate_up_proj_bias"][:, 1::2])


def test_compressed_tensors_with_zero_points(tmp_path):
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=32)
    )

    def make(matrix):
        shape = (len(matrix), matrix.shape[1] // 32)
        zeros = torch.randint(-3, 4, shape, generator=SEEDED).char()
        plain = {"weight": matrix, "weight_scale": scales(*shape).float(), "weight_zero_point": zeros}
        stored = PackedQuantizationCompressor.compress(plain, scheme)
        return stored, PackedQuantizationCompressor.decompress(stored, scheme)["weight"]

    assert_decodes(tmp_path, written(tmp_path, make), "fp32", "decoded")
    assert RealLayer(ModelFiles(tmp_path), None).treatment(get_format("int4")) == "requantized"


def test_awq(tmp_path):
    def make(matrix):
        (n, k), converter = matrix.shape, AutoAWQConverter
        stored = {"qweight": words(k, n // 8), "qzeros": words(k // 64, n // 8), "scales": scales(k // 64, n)}
        codes, zeros = converter.reverse_awq_order(*converter.unpack_awq(stored["qweight"], stored["qzeros"], 4), 4)
        steps = (codes & 15) - (zeros & 15).repeat_interleave(64, 0)
        return stored, (steps * stored["scales"].float().repeat_interleave(64, 0)).T

    assert_decodes(tmp_path, written(tmp_path, make), "fp32", "decoded")


def gptq_by_hand(matrix, shuffled, zero_offset=1):
    """GPTQ's libraries need a GPU, so the packing is compressed-tensors' and the rest is the format's definition."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    n, k = matrix.shape
    codes, groups = torch.randint(0, 16, (k, n), generator=SEEDED), torch.arange(k) // 128
    zeros = torch.randint(1, 16, (k // 128, n), generator=SEEDED) if shuffled else torch.full((k // 128, n), 8)
    groups = groups[torch.randperm(k, generator=SEEDED)] if shuffled else groups
    stored = {
        "qweight": pack_to_int32((codes - 8).char(), 4, packed_dim=0),
        "qzeros": pack_to_int32((zeros - zero_offset - 8).char(), 4),
        "scales": scales(k // 128, n),
        "g_idx": groups.int(),
        "bias": torch.zeros(n).half(),
    }
    return stored, ((codes - zeros[groups]) * stored["scales"].float()[groups]).T


@pytest.mark.parametrize(("version", "zero_offset"), [("gptq", 1), ("gptq", 0), ("gptq_v2", 0)])
def test_gptq(tmp_path, version, zero_offset):
    config = CONFIG | {"quantization_config": {"quant_method": "gptq", "checkpoint_format": version}}
    made = written(tmp_path, lambda matrix: gptq_by_hand(matrix, False, zero_offset), config)
    assert_decodes(tmp_path, made, "gptq", "as stored")
    assert not RealLayer(ModelFiles(tmp_path), None).model.biases


@pytest.mark.parametrize(("version", "zero_offset"), [("gptq", 1), ("gptq_v2", 0)])
def test_gptq_with_zero_points_and_reordered_groups(tmp_path, version, zero_offset):
    config = CONFIG | {"quantization_config": {"quant_method": "gptq", "checkpoint_format": version}}
    made = written(tmp_path, lambda matrix: gptq_by_hand(matrix, True, zero_offset), config)
    assert_decodes(tmp_path, made, "fp32", "decoded")


@pytest.mark.parametrize("weight_format", ["int4", "gptq"])
def test_real_weights_get_the_step_of_compressed_tensors(tmp_path, weight_format):
    down, arguments = weights_of(write(tmp_path, LAYOUTS["fused"]), weight_format).down, QuantizationArgs(num_bits=4)
    groups = MATRICES["down"][1].float().unflatten(1, (-1, down.format.group))
    steps = calculate_qparams(groups.amin(2), groups.amax(2), arguments)[0].to(down.scales.dtype).float()[..., None]
    assert torch.equal(down.decode(1), ((groups / steps).round().clamp(-8, 7) * steps).flatten(1))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("weight_format", ["fp8_block", "fp8_channel"])
def test_fused_fp8(tmp_path, weight_format, transposed):
    """Qwen3-VL transposes its blocks of scales with the codes, but scales for rows stay a column."""
    tensors, values, block = {}, {}, weight_format == "fp8_block"
    for name, matrices in LAYOUTS["fused"].items():
        _, rows, columns = matrices.shape
        codes = (matrices * 500).to(torch.float8_e4m3fn)
        stored = scales(E, *((rows // 128, columns // 128) if block else (rows, 1))).float()
        values[name] = Fp8Dequantize(None)._dequantize_one(codes, stored, torch.float32)
        tensors[name] = codes.mT if transposed else codes
        tensors[f"{name}_scale_inv"] = stored.mT if transposed and block else stored
    wanted = [*values["experts.gate_up_proj"].chunk(2, 1), values["experts.down_proj"]]
    made = {(name, e): (None, experts[e]) for name, experts in zip(SHAPES, wanted, strict=True) for e in range(E)}
    assert_decodes(write(tmp_path, tensors), made, weight_format, "as stored")


@pytest.mark.parametrize("weight_format", ["mxfp4", "gguf_mxfp4"])
def test_the_packed_fp4_of_deepseek_v4(tmp_path, weight_format):
    def make(matrix):
        codes = words(len(matrix), matrix.shape[1] // 8).view(torch.int8)
        powers = scales(len(matrix), matrix.shape[1] // 32).to(torch.float8_e8m0fnu)
        return {"weight": codes, "scale": powers}, Fp8Dequantize(None)._dequantize_one(codes, powers, torch.float32)

    assert_decodes(tmp_path, written(tmp_path, make), weight_format, "as stored", tp=2)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ("experts.3.up_proj.pre_quant_scale", True),
        ("experts.3.up_proj.weight_scale", True),
        ("experts.1.norm.weight", True),
        ("experts.post_expert_norm.weight", True),
        ("experts.3.up_proj.input_scale", False),
        ("experts.3.up_proj.weight_shape", False),
        ("shared_experts.norm.weight", False),
    ],
)
def test_a_tensor_of_the_experts_is_understood_or_named(tmp_path, more, named):
    write(tmp_path, LAYOUTS["per_expert"] | {more: torch.ones(HIDDEN)})
    with pytest.raises(BadInput, match=f"{more} belongs to the experts") if named else nullcontext():
        assert torch.equal(weights_of(tmp_path, "bf16").up.data, MATRICES["up"])


@pytest.mark.parametrize("zero", [0, 3])
def test_int8_may_have_zero_points_only_if_they_say_nothing(tmp_path, zero):
    def make(matrix):
        codes, stored = (matrix * 200).char(), scales(len(matrix), 1).float()
        zeros = torch.full_like(stored, zero).char()
        return {"weight": codes, "weight_scale": stored, "weight_zero_point": zeros}, codes * stored

    made = written(tmp_path, make)
    with pytest.raises(BadInput, match="weight_zero_point belongs to the experts") if zero else nullcontext():
        assert_decodes(tmp_path, made, "int8", "as stored")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"g_idx": lambda tensor: tensor + 5}, r"3\.gate_proj\.g_idx names a group"),
        ({"qzeros": lambda tensor: tensor[:, 1:]}, r"3\.gate_proj\.qzeros is \[1, 31\] for an expert"),
        ({"qweight": lambda tensor: tensor.repeat(2, 1)}, r"3\.gate_proj\.qweight is \[32, 256\]"),
    ],
)
def test_inconsistent_tensors_are_named(tmp_path, damage, cause):
    def make(matrix):
        return {part: damage.get(part, torch.clone)(t) for part, t in gptq_by_hand(matrix, False)[0].items()}, None

    written(tmp_path, make)
    with pytest.raises(BadInput, match=cause):
        RealLayer(ModelFiles(tmp_path), None)


@pytest.mark.parametrize("parts", [{}, {"split_max_tensors": 2}], ids=["single", "split"])
@pytest.mark.parametrize(
    ("kind", "weight_format", "treatment"),
    [
        (TYPES.Q4_0, "q4_0", "as stored"),
        (TYPES.MXFP4, "gguf_mxfp4", "as stored"),
        (TYPES.BF16, "bf16", "as stored"),
        (TYPES.Q5_1, "fp32", "decoded"),
    ],
)
def test_gguf(tmp_path, kind, weight_format, treatment, parts):
    file, decoded = write_gguf(tmp_path, kind, **parts)
    made = {(name, expert): (None, decoded[name][expert]) for name in SHAPES for expert in range(E)}
    assert_decodes(file, made, weight_format, treatment, tp=2)
    model, real = parse_model(str(file)), RealLayer(ModelFiles(file), None)
    assert (str(model), model.facts.moe_layers, model.facts.quantization) == ("e4k2h128i256", 1, f"GGUF {kind.name}")
    assert (real.model.name, real.source.has_router, real.model.facts.router.scale) == ("tiny_L1", True, 2.5)


def test_a_damaged_gguf_file_is_named(tmp_path):
    file, _ = write_gguf(tmp_path, TYPES.Q8_0, split_max_tensors=2)
    last = max(tmp_path.glob("*.gguf"))
    last.write_bytes(last.read_bytes()[:-4000])
    with pytest.raises(BadInput, match=r"it ends before blk\.1\.ffn_down_exps\.weight does"):
        RealLayer(ModelFiles(file), None)
    for content in (b"", b"version https://git-lfs", file.read_bytes()[:9000]):
        last.write_bytes(content)
        with pytest.raises(BadInput, match="is not a GGUF file, or is damaged"):
            parse_model(str(file))
    last.unlink()
    with pytest.raises(BadInput, match=r"one of 2 parts, and Tiny-00002-of-00002\.gguf is missing"):
        parse_model(str(file))
