"""What a run gives someone whose kernel is wrong: the cause, a dump to replay, and the debugger."""

import json
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

ONLY_ODD_GROUPS = """
from planted_bugs import ALL, SoundBf16, in_matrix, with_part

def stale(scales, _):
    return with_part(scales, (ALL, -1), scales[:, -2]) if scales.shape[1] in range(3, 99, 2) else scales

class Mine(SoundBf16):
    name = "mine.kernel"
    decode = in_matrix("down", stale)
"""
IN_THIS_PROCESS = """
import os, pathlib, pytest

@pytest.mark.moe_cases(tokens=8)
def test_it(moe_kernel):
    moe_kernel.check()
    assert set(pathlib.Path("pids").read_text().split()) == {str(os.getpid())}
"""


def test_the_cause_is_named_and_a_dump_is_replayed_from_its_own_bytes(moeperf, run, pytester, correctness, capsys):
    pytester.chdir()
    pytester.makepyfile(mine=ONLY_ODD_GROUPS)
    result = run(correctness, "--moe-kernel=mine:Mine", "--moe-sweep=quick", "--moe-seed=5", "--moe-dump=my dumps")
    result.stdout.fnmatch_lines(["Cause: down, inputs * to *, scales"])
    result.stdout.fnmatch_lines(["mine.kernel: in all its failing layer cases, *, intermediate is 32 mod 64"])
    assert not re.search("Falsifying|units.py|'shape'|concentrated", result.stdout.str())

    dump = "my dumps/layer-mine.kernel-int4-e4k2h256i352-t24-seed5"
    result.stdout.fnmatch_lines([f"Replay: moeperf replay '*{dump}' --kernel=mine:Mine"])
    file = pytester.path / dump / "case.safetensors"
    assert {"weights.down.scales", "batch.ids", "expected", "got"} <= load_file(file).keys()
    # A new process must find the adapter in the working folder.
    line = ["replay", dump, "--kernel=mine:Mine", "--json=wrong.json"]
    wrong = pytester.run(sys.executable, "-m", "pytest_moeperf", *line)
    cause = json.loads((pytester.path / "wrong.json").read_text())["cause"]
    assert (wrong.ret, cause) == (1, "down, inputs 320 to 351, scales")

    capsys.readouterr()
    code, out, _ = moeperf("replay", dump, "--kernel=torch.int4", "--loop=0.1")
    assert code == 0
    assert re.fullmatch(r"torch.int4 is correct on .*\nThe call was repeated [\d,]+ times.\n", out)

    # The bug cannot show once the saved scales are all zero. A folder with one dump in it stands for that dump.
    scales = load_file(file)["weights.down.scales"].view(torch.uint8).numpy().tobytes()
    (pytester.mkdir("mended") / "one").mkdir()
    (pytester.path / "mended/one" / file.name).write_bytes(file.read_bytes().replace(scales, bytes(len(scales))))
    pytester.syspathinsert()
    code, out, _ = moeperf("replay", "mended", "--kernel=mine:Mine")
    assert (code, "The saved call failed" in out) == (0, True)


def test_the_dump_of_a_crash_gets_a_script_that_crashes_until_the_fix(run, pytester, monkeypatch):
    smallest = 'model="experts=1,top_k=1,hidden=64,intermediate=64"'
    pytester.makepyfile(test_it=IN_THIS_PROCESS.replace("tokens=8", smallest))
    monkeypatch.setenv("TOY_FAULT", "crashes")
    result = run("--moe-kernel=toy_adapters:Returns", "--moe-dump=dumps", "--tb=no", "--junitxml=report.xml")
    result.assert_outcomes(failed=1)
    command = r"Script: PYTHONPATH=\S*helpers python .*repro.py  # layer-bf16-e1k1h64i64-t1,"
    assert re.search(command, Path("report.xml").read_text())
    (script,) = Path("dumps").glob("*/repro.py")
    monkeypatch.setenv("TOY_FAULT", "")
    assert pytester.runpython(script).outlines == ["passed"]


def test_in_process_runs_in_pytest_itself_and_the_debugger_has_got_and_expected(run, pytester):
    pytester.makepyfile(test_it=IN_THIS_PROCESS)
    kernels = "--moe-kernel=misbehaving_kernels:Chatters,planted_bugs:unmixed"
    command = [sys.executable, "-m", "pytest", "--pdb", "--moe-in-process", kernels]
    result = pytester.run(*command, stdin=b"p got.shape, expected.dtype\nc\n")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*(torch.Size([[]8, 384[]]), torch.float64)*"])
    assert "noise from C" not in result.stdout.str()
