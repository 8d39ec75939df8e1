"""What a list of known faults may say."""

import pytest

from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.kernels.registry import registered
from pytest_moeperf.measure.faults import BUILT_IN, read_faults


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("[fault]", r"must start with a \[\[fault\]\]"),
        ("[[fault]]\nkernel = 'a.b'", "fault 1: it needs a description"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nif = ''", "unknown key 'if'"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nversions = '0.7'", "versions must be like"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nwhen = 'token > 1'", "unknown name 'token'"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nsometimes = 'token > 1'", "'token' in sometimes"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nwhen = 'tokens = 1'", "is not an expression"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nwhen = 'tokens.real'", "may only use comparisons"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nwhen = 'tokens < 8, hidden % 64'", "is always true"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nsometimes = 'hidden and (tokens < 8,)'", "is always true"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nwhen = 'tokens == 1 or 2'", "2 is always true"),
        ("[[fault]]\nkernel = 'a.b'\ndescription = 'd'\nkind = 'machine'", "unknown kind 'machine'"),
    ],
)
def test_a_mistake_in_a_list_of_faults_is_named(tmp_path, text, advice):
    (tmp_path / "faults.toml").write_text(text)
    with pytest.raises(BadInput, match=advice):
        read_faults(tmp_path / "faults.toml")


@pytest.mark.parametrize(
    ("entry", "kinds"),
    [
        ("description = 'rounding is a little off'", {"wrong_result"}),
        ("description = 'it does not crash'", {"wrong_result"}),
        ("description = 'it segfaults'\nkind = ['hang', 'exception']", {"hang", "exception"}),
    ],
)
def test_an_entry_covers_the_kinds_that_it_names_or_else_a_wrong_result(tmp_path, entry, kinds):
    (tmp_path / "faults.toml").write_text(f"[[fault]]\nkernel = 'a.b'\nwhen = 'tokens in (1, 2)'\n{entry}")
    assert read_faults(tmp_path / "faults.toml")[0].kinds == kinds


def test_built_in_faults_name_real_kernels_of_the_pinned_release_alone():
    releases = {
        "kt": "0.7.2",
        "ggml": "1.0.0",
        "onnxruntime": "1.32.0",
        "zentorch": "2.13.0.2",
        "transformers": "5.27.1",
    }
    # SGLang's CPU kernels are taken from vLLM's wheel.
    releases |= dict.fromkeys(("vllm", "sglang"), "0.32.0") | {"vllm.triton": "0.35.0", "sglang.triton": "1.0.1"}
    releases["vllm.cpu_router"] = "0.35.0"
    for fault in read_faults(BUILT_IN):
        name = next(spec.name for spec in registered() if fault.names(spec.name))
        pinned = releases.get(name) or releases[name.partition(".")[0]]
        assert fault.covers(name, pinned)
        # The graph of ggml's router is ours, after llama.cpp's, so a release of ggml does not change it.
        assert fault.covers(name, "0.7.0" if name.startswith("kt.") else f"{pinned}.1") == (name == "ggml.argsort")
