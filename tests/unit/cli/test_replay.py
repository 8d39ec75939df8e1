"""Dumps that `moeperf replay` opens, and those that it refuses."""

import json
import re
import sys
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pytest_moeperf import Case, Model
from pytest_moeperf.measure.dump import Dump
from pytest_moeperf.ops import operation_of
from pytest_moeperf.worker.trees import named_tensors

RELEASED = str(Path(__file__).parents[1] / "released/dump-1.safetensors")


def test_the_first_version_of_a_dump_opens(moeperf):
    code, out, _ = moeperf("replay", RELEASED, "--kernel=torch.int4")
    assert (code, out.split()[:3]) == (0, ["torch.int4", "is", "correct"])


def test_a_dump_from_before_static_scales_opens():
    case = Case(model=Model(2, 1, 32, 32), format="nvfp4")
    weights = operation_of(case).weights(case, lambda _: None)
    saved = {path: tensor for path, tensor in named_tensors(weights, "weights").items() if "input_scales" not in path}
    restored = Dump("torch.nvfp4", 1, (0,), case, saved, Path()).restored(weights, "weights")
    assert restored.down.input_scales.equal(weights.down.input_scales)


@pytest.mark.parametrize(("content", "cause"), [(None, "holds 0 dumped cases"), (b"{}", "cannot read .* as a dump")])
def test_what_is_no_dump_is_named(moeperf, tmp_path, content, cause):
    if content:
        (tmp_path / "case.safetensors").write_bytes(content)
    code, _, err = moeperf("replay", ".")
    assert code == 2
    assert re.search(cause, err)


def test_a_dump_takes_no_other_case(moeperf):
    code, _, err = moeperf("replay", RELEASED, "--kernel=torch.int4", "--tokens=9")
    assert (code, "has its own case" in err) == (2, True)


def test_a_script_takes_a_dump_that_fails_in_a_library(moeperf, in_process, tmp_path):
    assert moeperf("replay", "torch.int4", "--script")[0] == 2
    save_dump_of("torch.int4")
    assert moeperf("replay", ".", "--script")[0] == 0
    code, _, err = moeperf("replay", ".", "--script", "--kernel=planted_bugs:sigmoid_for_silu")
    assert (code, "No script: the kernel is the adapter's own code" in err) == (2, True)
    assert not (tmp_path / "repro.py").exists()


def save_dump_of(kernel):
    with safe_open(RELEASED, "pt") as file:
        metadata = file.metadata()
    call = json.loads(metadata["call"]) | {"kernel": kernel}
    save_file(load_file(RELEASED), "case.safetensors", metadata | {"call": json.dumps(call)})


@pytest.mark.parametrize("kernel", ["sent:Kernel", "torch.int4,sent:Kernel", "torch.int4@a=1,sent:Kernel", "torch.*"])
def test_no_module_is_imported_on_the_word_of_a_dump(moeperf, tmp_path, monkeypatch, kernel):
    Path("sent.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    save_dump_of(kernel)
    assert (moeperf("replay", ".")[0], Path("imported").exists()) == (2, False)


def test_the_refusal_gives_the_option_that_runs_the_kernel(moeperf):
    save_dump_of("planted_bugs:SoundBf16")
    option = moeperf("replay", ".")[2].split()[-1]
    assert (option, moeperf("replay", ".", option)[0]) == ("--kernel=planted_bugs:SoundBf16", 0)


def test_a_registered_kernel_needs_no_option_and_no_library_from_the_working_folder(moeperf, tmp_path):
    save_dump_of("torch.int4")
    assert moeperf("replay", ".")[0] == 0
    assert str(tmp_path) not in sys.path
