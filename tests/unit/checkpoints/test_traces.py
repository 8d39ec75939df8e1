"""Recording a model's routing, and replaying it."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_checkpoints import TEXT, save_tiny

from pytest_moeperf import Case, Model
from pytest_moeperf.checkpoints.layer import RealLayer
from pytest_moeperf.checkpoints.traces import open_trace, recorded_layer
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.models.files import ModelFiles
from pytest_moeperf.ops import operation_of

MODEL = Model(16, 4, 128, 128)
# In layer 1, every token has the experts 0 to 2 and one more. Layer 0 is dense, which vLLM fills with zeros.
IDS = np.zeros((130, 2, 4), np.uint8)
IDS[:, 1] = [[0, 1, 2, 3 + token % 13] for token in range(130)]


@pytest.fixture
def array(tmp_path):
    np.save(tmp_path / "ids.npy", IDS)
    return tmp_path / "ids.npy"


def first_ids(case):
    return operation_of(case).batches(case)[0].ids


def test_a_batch_is_a_run_of_recorded_tokens(array):
    ids = first_ids(Case(model=MODEL, format="bf16", tokens=26, draws=1, trace=open_trace(array, MODEL, 1)))
    assert ids[:, :3].tolist() == [[0, 1, 2]] * 26
    assert (ids[:, 3].diff() % 13).tolist() == [1] * 25


def test_smaller_layers_keep_the_recorded_load(array):
    case = Case(model=MODEL, format="bf16", tokens=26, draws=1, trace=open_trace(array, MODEL, 1))
    loads = first_ids(case.planned(resident_experts=8, stand_in=True, scale=2)).flatten().bincount()
    assert sorted(loads.tolist(), reverse=True) == [26, 14, 2, 2, 2, 2, 2, 2]
    assert first_ids(case.planned(resident_experts=4)).sort().values.tolist() == [[0, 1, 2, 3]] * 26


def test_a_case_about_some_routing_keeps_it(array):
    drawn = Case(model=MODEL, format="bf16", tokens=8, draws=1, routing="skewed")
    assert torch.equal(first_ids(replace(drawn, trace=open_trace(array, MODEL, 1))), first_ids(drawn))


def test_an_array_without_the_dense_layers_is_matched_to_the_checkpoints(array):
    assert open_trace(array, MODEL, 4, [3, 4]) == open_trace(array, MODEL, 1)


class Bomb:
    def __reduce__(self):
        return Path("opened").touch, ()


@pytest.mark.parametrize(
    ("save", "layer", "cause"),
    [
        (lambda file: np.save(file, IDS), 0, "is it a dense layer"),
        (lambda file: np.save(file, IDS), 2, "layers 0 to 1, and no layer 2"),
        (lambda file: np.save(file, IDS[..., :3]), 1, "has 3 experts for each token, but .* has 4"),
        (lambda file: np.save(file, IDS * 2), 1, "names expert 30, but .* has only 16"),
        (lambda file: np.save(file, IDS[:, 1] / 2), 1, r"is float64 \[130, 4\], not whole numbers"),
        (lambda file: np.save(file, np.array([Bomb()])), 1, "pickles are never opened"),
        (lambda file: file.write_bytes(pickle.dumps(Bomb())), 1, "pickles are never opened"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), 1, "cannot read"),
        (lambda file: file.unlink(), 1, "No such file"),
    ],
)
def test_a_bad_trace_is_named(array, monkeypatch, save, layer, cause):
    monkeypatch.chdir(array.parent)
    save(array)
    with pytest.raises(BadInput, match=cause):
        open_trace(array, MODEL, layer)
    assert not Path("opened").exists()


def test_the_first_version_of_our_record_opens():
    trace = open_trace(Path(__file__).parents[1] / "released/trace-1.safetensors", Model(4, 2, 8, 8), None)
    recorded = recorded_layer(trace)
    assert (trace.layer, recorded.ids.tolist(), recorded.inputs.shape) == (3, [[0, 1], [3, 2]], (2, 8))


def test_a_record_has_what_the_router_gave_whatever_the_texts_encoding(moeperf, tmp_path):
    save_tiny(tmp_path / "tiny")
    real, traces = RealLayer(ModelFiles(tmp_path / "tiny"), 1), []
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        Path("text.txt").write_text(TEXT, encoding, newline=newline)
        assert moeperf("record", "tiny", "--text=text.txt", f"-o={encoding}.safetensors")[0] == 0
        traces.append(open_trace(Path(f"{encoding}.safetensors"), real.model, 1))
    assert len({trace.fingerprint for trace in traces}) == 1
    recorded = recorded_layer(traces[0])
    weights, ids = real.router.choose(recorded.inputs.double(), 4, 2)
    assert ids.shape == (36, 2)
    assert torch.equal(ids, recorded.ids)
    assert torch.allclose(weights.float(), recorded.routing_weights, atol=1e-6)
    assert "layer 7 has no experts" in moeperf("record", "tiny", "--text=text.txt", "--layer=7", "-o=x")[2]


def without_a_layer(file):
    save_file(
        {name: tensor for name, tensor in load_file(file).items() if "layers.1." not in name}, file, {"format": "pt"}
    )


@pytest.mark.parametrize(
    ("damage", "output", "cause"),
    [
        (lambda file: None, "text.txt", "both an input and an output"),
        (without_a_layer, "old", "would fill with random numbers"),
        (lambda file: file.write_bytes(file.read_bytes()[:-99]), "old", "not downloaded whole"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "old", "Git LFS pointer"),
    ],
)
def test_a_record_that_cannot_be_made_costs_no_file(moeperf, tmp_path, damage, output, cause):
    save_tiny(tmp_path / "tiny")
    damage(tmp_path / "tiny/model.safetensors")
    Path("text.txt").write_text(TEXT)
    Path("old").write_bytes((Path(__file__).parents[1] / "released/trace-1.safetensors").read_bytes())
    before = Path(output).read_bytes()
    code, _, said = moeperf("record", "tiny", f"--text={tmp_path / 'text.txt'}", "-o", output)
    assert (code, Path(output).read_bytes()) == (2, before)
    assert cause in said
