"""What release 0.1.0 gave, and every later one must. It wrote the files that these tests read from `released/`."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_moeperf import Case, Model
from pytest_moeperf.core import machine
from pytest_moeperf.measure.faults import read_faults

RELEASED = Path(__file__).parents[1] / "unit/released"
BRIEF = ["--moe-kernel=torch.grouped_mm,torch.copy", "--benchmark-max-time=0.001", "--moe-threads=2"]
ONE_POOL, TWO_POOLS = "--moe-numa=0", "--moe-numa=0,0"


@pytest.fixture
def user_tests(pytester):
    return pytester.makepyfile(test_user=(RELEASED / "user_tests.py").read_text())


def test_the_suites_test_ids_remain(run_here, correctness):
    collected = run_here(correctness, "--import-mode=importlib", "--moe-sweep=full", "--collect-only", "-q").outlines
    ids = {re.sub(r".*::", "", line) for line in collected}
    assert set((RELEASED / "ids.txt").read_text().split()) - ids == set()


def test_cases_keep_their_ids_and_bytes(run_here, pytester, user_tests):
    assert run_here("-k", "test_bytes").ret == pytest.ExitCode.OK
    written, pinned = ((folder / "bytes.txt").read_text().splitlines() for folder in (pytester.path, RELEASED))
    assert sorted(written) == sorted(pinned)


@pytest.mark.skipif(0 not in machine.numa_nodes(), reason="the released runs are from NUMA node 0")
@pytest.mark.parametrize(("pools", "file"), [(ONE_POOL, "one_pool.json"), (TWO_POOLS, "two_pools.json")])
def test_a_released_run_matches_a_new_one(run_here, pytester, user_tests, times, moeperf, pools, file):
    result = run_here(
        "-k", "test_speed", *BRIEF, pools, "--benchmark-json=new.json", f"--benchmark-compare={RELEASED / file}"
    )
    result.assert_outcomes(passed=9)
    assert result.stdout.str().count("(NOW)") == 8

    compare = ["compare", RELEASED / file, "new.json", "--allow-other-hardware", "--format=json"]
    comparison = json.loads(moeperf(*map(str, compare))[1])
    # That release ran a model with GELU as if it had SiLU, which is another workload.
    (unmatched,) = comparison["unmatched"]
    assert (unmatched["case"], unmatched["lost"]) == ("layer-torch.grouped_mm-bf16-gelu-model-t1", False)
    assert len(comparison["cases"]) == 8


def test_a_case_takes_and_gives_every_released_field():
    given = {
        **{"op": "routed_gemm", "model": Model(8, 2, 64, 32), "format": "int4", "group": 64, "weights": "random"},
        **{"expert_map": True, "tokens": 3, "routing": "same", "mixing": "signed", "activations": "large"},
        **{"block": 16, "multiply": True, "reduce": "plain"},
        **{"cache": "warm", "neighbour": True, "draws": 5, "layers": 6, "seed": 7, "source": None},
    }
    case = Case(**given, ranks=2, capacity=8, rows=(1, 2))
    assert {name: getattr(case, name) for name in given} == given
    assert str(case) == (
        "routed_gemm-int4_g64-e8k2h64i32-t3-random-mapped-same-signed_mix-large_x-"
        "b16-multiply-plain_reduce-cap8-m1_2-warm-neighbour"
    )
    changed = {"op": "export", "ranks": 4, "block": 0, "draws": 1}
    assert replace(case, **changed) == Case(**given | changed, capacity=8, rows=(1, 2))
    assert hash(replace(case)) == hash(case)
    assert Case(block=0, capacity=4096) == Case()
    with pytest.raises(TypeError, match="token"):
        Case(token=1)


def test_the_released_list_of_faults_means_what_it_did():
    faults = read_faults(RELEASED / "known_faults.toml")

    def met(kernel, pools=1, **fields):
        case = Case(**{"format": "int4", "draws": 1, **fields})
        return [f.description for f in faults if f.covers(kernel, "0.7.2") and f.holds_for(case, "avx512_bf16", pools)]

    wide = Model(2, 1, 128, 7296)
    assert met("kt.AMXInt4_KGroup") == []
    assert met("kt.AMXInt4_KGroup", tokens=0) == ["an empty batch segfaults"]
    assert met("kt.AMXFP4_KGroup", routing="repeated") == []
    assert met("kt.AMXInt4_KGroupBlocked", model=wide) == []
    assert len(met("kt.AMXInt4_KGroupBlocked", model=wide, tokens=6)) == 1
    assert met("kt.AMXInt4_KGroupBlocked", pools=2, model=wide, tokens=6) == []
