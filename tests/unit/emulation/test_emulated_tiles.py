"""Kernels on emulated tiles: what fails them, and what stands in the way."""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
from checking import checked, job_for, refusal_of
from emulators import tile_emulator, variables_for_cpuid

from pytest_moeperf import Case, KernelFailure, Model
from pytest_moeperf.core.hardware import why_unusable
from pytest_moeperf.emulation import amx
from pytest_moeperf.measure.pool import WorkerPool

CASE = Case(model=Model(2, 1, 64, 32), format="bf16", tokens=8)
ONEDNN = """
import numpy as np, torch
from pytest_moeperf.kernels.torch_base import _onednn_log, isa_from_log
rng, results = np.random.default_rng(0), []
for m, k, n in (64, 256, 64), (37, 200, 56):
    for dtype, top, multiply in (torch.int8, 128, torch._int_mm), (torch.bfloat16, 9, torch.mm):
        left, right = rng.integers(-top, top, (m, k)), rng.integers(-top, top, (k, n))
        log = _onednn_log(lambda: results.append(multiply(torch.tensor(left).to(dtype), torch.tensor(right).to(dtype))))
        assert isa_from_log(log, "amx", "") == "amx", log
        assert torch.equal(results[-1], torch.tensor(left @ right).to(results[-1].dtype))
"""


def test_onednns_products_are_exact():
    emulated, script = why_unusable("amx") is not None, ONEDNN
    if emulated:
        script += "from pytest_moeperf.emulation.amx import executed\n"
        script += "assert executed()['tdpbssd'] and executed()['tdpbf16ps']"
    variables = variables_for_cpuid() if emulated else {}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)


@pytest.fixture(scope="module")
def pool():
    tile_emulator()
    with closing(WorkerPool()) as workers:
        yield workers


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("NeverAsks", "died of SIGILL during `run`: tilezero is refused, because the process has not asked Linux "),
        ("WrongShape", "died of SIGILL during `run`: tdpbf16ps is refused, because the shapes do not match: "),
        ("ClaimsVectors", r"isa\(\) says avx512, but the call executed 104 tile instructions"),
        ("ClaimsTiles", r"isa\(\) says amx, but the call executed no tile instructions"),
    ],
)
def test_the_failure_names_the_rule(pool, kernel, message):
    with pytest.raises(KernelFailure, match=rf"tiles\.\w+ on layer-.*{message}"):
        checked(job_for(f"tile_kernels:{kernel}", CASE, emulate=["amx"]), pool)


def test_without_the_emulator_it_is_refused():
    tile_emulator()
    assert refusal_of(job_for("tile_kernels:Right", CASE)).startswith("needs amx: ")


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CC": "no-such-cc"}, "it takes a C compiler, and no-such-cc was not found.*"),
        ({"CC": "false"}, "the C compiler false failed: status 1"),
    ],
)
def test_what_stands_in_its_way_is_a_refusal_that_says_so(monkeypatch, tmp_path, variables, reason):
    tile_emulator()
    # The library that was built, or the reason that it was not, is otherwise kept for the life of the process.
    monkeypatch.setattr(amx, "built", amx.built.__wrapped__)
    for name, value in ({"XDG_CACHE_HOME": str(tmp_path)} | variables).items():
        monkeypatch.setenv(name, value)
    assert re.fullmatch(f"cannot emulate AMX: {reason}", refusal_of(job_for("tile_kernels:Right", CASE, ["amx"])))


def test_it_is_built_even_where_no_cache_can_be_made(monkeypatch):
    tile_emulator()
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert amx.built.__wrapped__().is_file()
