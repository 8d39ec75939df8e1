"""What the report says of a wrong result, and the dump that lets someone else see it."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import closing

import planted_bugs
import pytest
import torch
from faulty_kernels import SoundInt8
from safetensors.torch import load_file

from pytest_moeperf import Case, KernelFailure, Model
from pytest_moeperf.kernels.spec import KernelSpec, Process
from pytest_moeperf.plugin.record import Shape
from pytest_moeperf.plugin.traits import common_traits
from pytest_moeperf.runner.autopsy import cause_of
from pytest_moeperf.runner.pool import WorkerPool
from pytest_moeperf.runner.trial import Trial

RAGGED = "experts=4,top_k=2,hidden=256,intermediate=352"
CHECK = """
import pytest

@pytest.mark.moe_cases(tokens=8)
def test_it(moe_kernel):
    moe_kernel.check()
"""
ONLY_ODD_GROUPS = """
from planted_bugs import ALL, SoundBf16, in_matrix, with_part

def stale(scales, _):
    return with_part(scales, (ALL, -1), scales[:, -2]) if scales.shape[1] in range(3, 99, 2) else scales

class Mine(SoundBf16):
    name = "mine.kernel"
    decode = in_matrix("down", stale)
"""
CRASHING = """
import ctypes
from faulty_kernels import SoundBf16

class Mine(SoundBf16):
    name = "mine.kernel"

    def bind(self, batch):
        return lambda: ctypes.CDLL(None).strlen(None)
"""


def diagnosed(adapter, tokens=24):
    case = Case(model=Model(4, 2, 256, 352), format="int4", tokens=tokens, draws=2, layers=1)
    with closing(WorkerPool()) as pool:
        trial = Trial(KernelSpec(adapter, process=Process(in_process=True)), case, pool)
        with pytest.raises(KernelFailure, match="wrong result"):
            trial.check()
        return cause_of(trial.failures[-1])


@pytest.mark.parametrize("name", planted_bugs.PLANTED)
def test_a_planted_bug_is_named(name):
    cause, right = diagnosed(getattr(planted_bugs, name)), planted_bugs.PLANTED[name]
    assert cause is None if right is None else right in (cause or "")


def test_probes_keep_to_one_token_where_the_bug_does():
    class InDecode(planted_bugs.stale_scale):
        def compute(self, batch):
            assert len(batch.x) == 1
            return super().compute(batch)

    globals()["InDecode"] = InDecode
    assert diagnosed(InDecode, tokens=1) == "down, inputs 320 to 351, scales"


class Noisy(SoundInt8):
    def finish(self, batch, output):
        batch.out.copy_(output + 0.2 * output.roll(1, 0))


def test_nothing_is_said_of_what_no_matrix_explains():
    assert diagnosed(Noisy) is None


def shape(intermediate=256, tokens=8, variations=()):
    return Shape("int4", 8, 2, 256, intermediate, tokens, [*variations])


@pytest.mark.parametrize(
    ("failing", "passing", "said"),
    [
        ([shape(352), shape(96)], [shape(), shape(192)], "intermediate is 32 mod 64"),
        (
            [shape(352, 1), shape(96, 1)],
            [shape(352), shape(tokens=1)],
            "intermediate is 32 mod 64, and there is one token",
        ),
        ([shape(tokens=130), shape(tokens=999)], [shape(tokens=128)], "tokens is over 128"),
        ([shape(), shape(tokens=9)], [shape()], None),
        ([shape(352)], [shape()], None),
    ],
)
def test_what_failing_cases_have_in_common(failing, passing, said):
    assert common_traits(failing, passing) == said


def test_the_suite_names_the_cause_and_has_no_false_leads(run, pytester, correctness):
    pytester.makepyfile(mine=ONLY_ODD_GROUPS)
    result = run(correctness, "--moe-kernel=mine:Mine", "--moe-sweep=quick")
    result.stdout.fnmatch_lines(["Cause: down, inputs * to *, scales"])
    result.stdout.fnmatch_lines(["mine.kernel: in all its failing layer cases, *, intermediate is 32 mod 64"])
    assert not re.search("Falsifying|units.py|'shape'|concentrated", result.stdout.str())


def replay(*arguments):
    command = [sys.executable, "-m", "pytest_moeperf", "replay", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_dump_is_replayed_from_its_own_bytes(run, pytester):
    pytester.makepyfile(test_it=CHECK)
    result = run(
        "--moe-kernel=planted_bugs:stale_scale", f"--moe-model={RAGGED}", "--moe-seed=5", "--moe-dump=my dumps"
    )
    result.stdout.fnmatch_lines(["Replay: moeperf replay '*my dumps/layer-planted.stale_scale-int4-e4k2h256i352-t8'"])
    (file,) = pytester.path.glob("my dumps/*/case.safetensors")
    assert {"weights.down.scales", "batch.ids", "expected", "got"} <= load_file(file).keys()
    wrong = replay("my dumps", "--json=wrong.json")
    assert (wrong.returncode, json.loads((pytester.path / "wrong.json").read_text())["cause"]) == (
        1,
        "down, inputs 320 to 351, scales",
    )
    right = replay("my dumps", "--kernel=torch.int4", "--loop=0.1")
    assert right.returncode == 0
    assert re.fullmatch(r"torch.int4 is right on .*\nThe call was repeated [\d,]+ times.\n", right.stdout)
    # The bug cannot show once the saved scales are all zero.
    scales = load_file(file)["weights.down.scales"].view(torch.uint8).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(scales, bytes(len(scales))))
    mended = replay("my dumps")
    assert (mended.returncode, "The saved call failed" in mended.stdout) == (0, True)


def test_the_first_version_of_a_dump_opens(moeperf, request):
    code, out, _ = moeperf(
        "replay", str(request.path.with_name("released") / "dump-1.safetensors"), "--kernel=torch.int4"
    )
    assert (code, out.split()[:3]) == (0, ["torch.int4", "is", "right"])


@pytest.mark.parametrize(("content", "cause"), [(None, "holds 0 dumped cases"), (b"{}", "cannot read .* as a dump")])
def test_what_is_no_dump_is_named(moeperf, tmp_path, content, cause):
    if content:
        (tmp_path / "case.safetensors").write_bytes(content)
    code, _, err = moeperf("replay", ".")
    assert code == 2
    assert re.search(cause, err)


def test_the_debugger_has_got_and_expected(run, pytester):
    pytester.makepyfile(test_it=CHECK)
    command = [sys.executable, "-m", "pytest", "--pdb", "--moe-kernel=planted_bugs:unmixed"]
    result = pytester.run(*command, stdin=b"p got.shape, expected.dtype\nc\n")
    result.stdout.fnmatch_lines(["*(torch.Size([[]8, 384[]]), torch.float64)*"])


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_a_crash_shows_its_c_frames(run, pytester):
    pytester.makepyfile(mine=CRASHING, test_it=CHECK)
    run("--moe-kernel=mine:Mine").stdout.fnmatch_lines(["*died of SIGSEGV*", "C frames, from gdb:", "#0 *"])


def test_a_dump_takes_no_other_case(moeperf, request):
    code, _, err = moeperf(
        "replay", str(request.path.with_name("released") / "dump-1.safetensors"), "--kernel=torch.int4", "--tokens=9"
    )
    assert (code, "has its own case" in err) == (2, True)
