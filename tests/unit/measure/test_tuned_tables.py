"""What only a named model or a server's switch reaches."""

import re

from pytest_moeperf import Model
from pytest_moeperf.measure.sweeps import Scope, expand

TUNED = ("--moe-kernel=serving_kernels:WrongInTwoEntries", "--moe-format=bf16", "-q", "--tb=line")
SHAPE = "--moe-model=experts=6,top_k=2,hidden=64,intermediate=32"


def failed_cases(result):
    return set(re.findall(r" on (layer-\S+): wrong", result.stdout.str()))


def test_only_a_named_model_gets_every_power_of_two_whole():
    named = Scope(models=(Model(6, 2, 64, 32),))
    cases = list(expand({"tokens": "buckets"}, named))
    assert {case.tokens for case in cases} >= {2**power for power in range(13)}
    assert all(case.fixed_size for case in cases)
    assert not list(expand({"tokens": "buckets"}, Scope()))
    assert not list(expand({"tokens": "buckets"}, Scope(models=named.models, overrides={"tokens": (5,)})))


def test_each_entry_of_a_table_is_checked_even_between_the_buckets(run_here, correctness):
    result = run_here(correctness / "test_tuned_tables.py", *TUNED, SHAPE)
    assert result.ret == 1
    assert failed_cases(result) == {f"layer-bf16-e6k2h64i32-t{tokens}" for tokens in (12, 16, 18)}


def test_a_bucket_that_does_not_fit_is_listed_and_never_reduced(run_here, correctness):
    large = "--moe-model=experts=256,top_k=8,hidden=7168,intermediate=2048"
    result = run_here(correctness / "test_tuned_tables.py", *TUNED, large, "--moe-memory=4GiB", "--moe-allow-unchecked")
    result.assert_outcomes(skipped=24)
    result.stdout.fnmatch_lines(["*needs * with 256 experts, and the budget is 4.00 GiB*"])


def test_each_switch_is_checked_by_itself(run_here, correctness):
    kernels = "--moe-kernel=serving_kernels:WrongWithOneSwitch,serving_kernels:Right"
    result = run_here(correctness / "test_serving.py", "-k", "test_switches", kernels, *TUNED[1:])
    result.assert_outcomes(passed=3, failed=3)
    assert all(case.endswith("-doubling") for case in failed_cases(result))


def test_the_switches_of_another_operation_are_checked_too(run_here, correctness):
    kernel = "--moe-kernel=faulty_routing:RouterWrongWithASwitch"
    run_here(correctness / "test_serving.py", "-k", "test_switches", kernel, "--tb=no").assert_outcomes(failed=2)
