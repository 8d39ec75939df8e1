"""Exit 1 is a verdict on a kernel, so nothing else may end a command with it."""

import io
import sys
from unittest.mock import Mock

import pytest
from made_runs import RELEASED

from pytest_moeperf.cli import COMMANDS, main

ARGUMENTS = {"list": [], "record": ["a", "--text=b"], **dict.fromkeys(("compare", "ab", "bisect"), ("a", "b"))}


@pytest.mark.parametrize("error", [KeyError("planted"), SystemExit(1), SystemExit(0)], ids=repr)
@pytest.mark.parametrize("command", COMMANDS)
def test_an_internal_error_exits_with_2_and_keeps_its_traceback(moeperf, monkeypatch, command, error):
    monkeypatch.setattr(f"pytest_moeperf.cli.{command}.run", Mock(side_effect=error))
    code, _, said = moeperf(command, *ARGUMENTS.get(command, ["a"]))
    assert code == 2
    assert "Traceback" in said
    assert said.splitlines()[-1].startswith("moeperf: internal error")


def test_an_output_in_ascii_gets_escapes(monkeypatch):
    monkeypatch.setattr("pytest_moeperf.cli.show.speed_tables", lambda *_: ["1 ms ±2%"])
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["show", str(RELEASED)]) == 0
    assert rb"1 ms \xb12%" in sys.stdout.buffer.getvalue()
