"""`list` and `model` repeat their last answer only while it is still true."""

import json
import subprocess
import sys
import time

import pytest

from pytest_moeperf.cli.remembered import remembered

# The clock of files moves only every few milliseconds.
TICK = 0.05
CONFIG = {"num_experts": 8, "num_experts_per_tok": 2, "hidden_size": 256, "moe_intermediate_size": 128}


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("work", "model", "packages", "ggml"):
        (tmp_path / name).mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(CONFIG))
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.syspath_prepend(tmp_path / "packages")
    monkeypatch.setenv("MOEPERF_GGML", str(tmp_path / "ggml"))
    # A parallel test may compile a module, which would count as a change of its folder.
    monkeypatch.setattr(sys, "path", [sys.path[0], *(path for path in sys.path if "lib" in path)])
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return tmp_path


CHANGES = {
    "a package is installed": lambda place, _: (place / "packages/acme").mkdir(),
    "ggml is built": lambda place, _: (place / "ggml/libggml-base.so").touch(),
    "a variable is set": lambda _, monkeypatch: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7"),
    "the answer is damaged": lambda place, _: (place / "cache/moeperf/model.json").write_text("[1"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_gets_a_new_answer(place, monkeypatch, change):
    assert [asked("a"), asked("b")] == ["a", "a"]
    time.sleep(TICK)
    change(place, monkeypatch)
    assert asked("c") == "c"


def asked(text, lasts=True, meanwhile=lambda: None):
    def answer():
        meanwhile()
        return text, lasts

    return remembered("model", "the question", answer)


def test_an_answer_is_not_kept_if_a_library_failed_or_a_build_ended_meanwhile(place):
    def build():
        time.sleep(TICK)
        (place / "ggml/libggml-base.so").touch()

    assert [asked("a", lasts=False), asked("b", meanwhile=build), asked("c"), asked("d")] == ["a", "b", "c", "c"]


def test_an_edited_config_is_read_again(place, moeperf):
    for experts in (8, 16):
        (place / "model/config.json").write_text(json.dumps(CONFIG | {"num_experts": experts}))
        assert json.loads(moeperf("model", str(place / "model"), "--json")[1])["experts"] == experts


def test_a_second_call_needs_no_torch_and_an_edited_adapter_is_read_again(place):
    code = "import sys; from pytest_moeperf.cli import main; main(); print('torch' in sys.modules)"
    adapter = "from pytest_moeperf.adapters.torch.layer import Int4\nclass Mine(Int4): name = 'acme.{}'"

    def answer():
        command = [sys.executable, "-B", "-c", code, "model", "../model", "--kernel=mine:Mine"]
        return subprocess.check_output(command, text=True).split()

    (place / "work/mine.py").write_text(adapter.format("old"))
    *first, imported = answer()
    assert (imported, answer()) == ("True", [*first, "False"])
    (place / "work/mine.py").write_text(adapter.format("new"))
    assert "acme.new" in answer()
