"""GGUF files that hold less than a model, or more than every token passes."""

import shutil

import gguf
import numpy as np
import pytest

from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.measure.storages import storage_of_file
from pytest_moeperf.models.files import ModelFiles
from pytest_moeperf.models.presets import parse_model

EXPERTS, SIDE = 4, 32
WHOLE = ("gate", "up", "down")
TYPES = gguf.GGMLQuantizationType
READERS = pytest.mark.parametrize(
    "read",
    [lambda file: parse_model(str(file)), lambda file: RealLayer(ModelFiles(file), None), storage_of_file],
    ids=["model", "checkpoint", "pick"],
)


def write(file, blocks, family="glm4moe", keys=(), last_type=TYPES.Q8_0, **options):
    """`blocks` has the matrices of each block's experts. Every block also has one matrix for attention."""
    writer = gguf.GGUFWriter(file, family, **options)
    settings = {"block_count": len(blocks), "expert_count": EXPERTS, "expert_used_count": 2}
    settings |= {"embedding_length": SIDE, "expert_feed_forward_length": SIDE}
    for key, value in (settings | dict(keys)).items():
        writer.add_uint32(key if "." in key else f"{family}.{key}", value)
    writer.add_tensor("output.weight", np.ones((5, SIDE), "f4"))
    for block, matrices in blocks.items():
        writer.add_tensor(f"blk.{block}.attn_q.weight", np.ones((SIDE, SIDE), "f4"))
        kind = last_type if block == max(blocks) else TYPES.Q8_0
        for matrix in matrices:
            values = np.ones((EXPERTS, 2 * SIDE if matrix == "gate_up" else SIDE, SIDE), "f4")
            writer.add_tensor(f"blk.{block}.ffn_{matrix}_exps.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.fixture
def parts(tmp_path):
    write(tmp_path / "split.gguf", {0: WHOLE, 1: WHOLE}, split_max_tensors=5)
    return sorted(tmp_path.glob("split-*.gguf"))


@READERS
@pytest.mark.parametrize("name", ["model.gguf", "model-00001-of-00001.gguf"])
@pytest.mark.parametrize("number", [0, 1])
def test_a_renamed_part_is_not_taken_for_the_whole(parts, read, name, number):
    with pytest.raises(BadInput, match=r"one of 2 parts of a split file.*NAME-00001-of-00002\.gguf"):
        read(parts[number].rename(parts[number].with_name(name)))


@READERS
def test_one_part_under_both_names_is_refused(parts, read):
    shutil.copy(*parts)
    with pytest.raises(BadInput, match="hold 5 tensors and not 9"):
        read(parts[0])


def test_all_the_parts_or_their_merger_are_the_whole(parts, tmp_path):
    merged = write(tmp_path / "merged.gguf", {0: WHOLE, 1: WHOLE}, keys={"split.count": 0, "split.tensors.count": 9})
    assert [storage_of_file(file).layers for file in (*parts, merged)] == [{"q8_0": 2}] * 3


@READERS
@pytest.mark.parametrize(
    ("matrices", "missing"),
    [
        (["gate"], "blk.1.ffn_up_exps.weight and no blk.1.ffn_down_exps.weight"),
        (["gate_up"], "blk.1.ffn_down_exps.weight"),
        (["up", "down"], "blk.1.ffn_gate_exps.weight"),
    ],
)
def test_a_missing_matrix_is_named(tmp_path, read, matrices, missing):
    with pytest.raises(BadInput, match=f"layer 1 has experts, but no {missing}$"):
        read(write(tmp_path / "model.gguf", {0: WHOLE, 1: matrices}))


def test_experts_without_a_gate_are_not_given_one(tmp_path):
    file = write(tmp_path / "relu2.gguf", {0: ["up", "down"]}, "nemotron_h_moe")
    assert (parse_model(str(file)).activation, storage_of_file(file).layers) == ("relu2", {"q8_0": 1})
    with pytest.raises(BadInput, match="lacks the activation 'ungated_silu'"):
        parse_model(str(write(tmp_path / "silu.gguf", {0: ["up", "down"]})))


def test_nextn_blocks_are_no_work_for_every_token(tmp_path):
    blocks = {0: [], 1: ["gate_up", "down"], 2: WHOLE}
    plain = write(tmp_path / "plain.gguf", blocks)
    drafting = write(
        tmp_path / "nextn.gguf", blocks | {3: WHOLE}, keys={"nextn_predict_layers": 1}, last_type=TYPES.Q4_0
    )
    for file in (plain, drafting):
        storage, facts = storage_of_file(file), parse_model(str(file)).facts
        assert (facts.moe_layers, facts.quantization, storage.layers) == (2, "GGUF Q8_0", {"q8_0": 2})
        assert (storage.other_weights, storage.other_bytes) == (3 * SIDE * SIDE, 4 * (3 * SIDE + 5) * SIDE)
    assert RealLayer(ModelFiles(drafting), 3).layer == 3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"block_count": 3, "nextn_predict_layers": 1}, "not a whole model: it has no tensor of layer 0, of 2"),
        ({"block_count": 3, "nextn_predict_layers": 4}, "nextn_predict_layers must be a whole number from 0 to 3"),
    ],
)
def test_pick_refuses_a_file_without_its_main_blocks(moeperf, tmp_path, keys, cause):
    file = write(tmp_path / "draft.gguf", {2: WHOLE}, keys=keys)
    code, _, err = moeperf("pick", str(file), "--kernel=torch.expert")
    assert (code, cause in err) == (2, True)
