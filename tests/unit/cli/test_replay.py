"""Dumps that `moeperf replay` opens, and those that it refuses."""

import re
from pathlib import Path

import pytest

RELEASED = str(Path(__file__).parents[1] / "released/dump-1.safetensors")


def test_the_first_version_of_a_dump_opens(moeperf):
    code, out, _ = moeperf("replay", RELEASED, "--kernel=torch.int4")
    assert (code, out.split()[:3]) == (0, ["torch.int4", "is", "right"])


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
