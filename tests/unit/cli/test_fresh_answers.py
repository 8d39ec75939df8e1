"""`list` and `model` look again each time."""

import json
from pathlib import Path

CONFIG = {"num_experts_per_tok": 2, "hidden_size": 256, "moe_intermediate_size": 128}


def test_an_edited_config_is_read_again(moeperf):
    for experts in (8, 16):
        Path("config.json").write_text(json.dumps(CONFIG | {"num_experts": experts}))
        assert json.loads(moeperf("model", "config.json", "--json", "--kernel=torch.int4")[1])["experts"] == experts


def test_a_library_that_has_broken_is_no_longer_listed_as_running(moeperf, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("breakable").mkdir()
    Path("breakable/__init__.py").write_text("__version__ = '1'")
    adapter = "from faulty_kernels import SoundBf16\nclass Mine(SoundBf16): name, requires = 'a.b', 'breakable'"
    Path("on_breakable.py").write_text(adapter)
    assert "cannot run here" not in moeperf("list", "--kernel=on_breakable:Mine")[1]
    Path("breakable/__init__.py").write_text("raise ImportError('undefined symbol')")
    assert "cannot run here" in moeperf("list", "--kernel=on_breakable:Mine")[1]
