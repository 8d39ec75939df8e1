"""The router and the alignment: the sweep on faulty kernels, and what counts as correct."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import combinations
from xml.etree import ElementTree

import faulty_routing
import pytest
import torch
from checking import job_for
from faulty_routing import FAULTS

from pytest_moeperf import Arithmetic, Case, Model, Router
from pytest_moeperf.measure.checks import check
from pytest_moeperf.measure.dump import read_dump, write_dump
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.sweeps import Scope, expand
from pytest_moeperf.models.model import rank_share
from pytest_moeperf.models.presets import PRESETS
from pytest_moeperf.ops import operation_of
from pytest_moeperf.ops.align import Alignment
from pytest_moeperf.ops.router import RouterBatch, TopK, judge_routing


def test_the_standard_sweep_catches_each_fault_and_passes_the_originals(run_here, correctness, pytester):
    kernels = [*FAULTS, faulty_routing.Router, faulty_routing.Align]
    choice = ",".join(f"faulty_routing:{kernel.__name__}" for kernel in kernels)
    files = [correctness / "test_router.py", correctness / "test_align.py"]
    # These take the most time, and no fault here needs them.
    others = "not (test_stress or test_counts_of_experts or t1025 or t4097 or t700 or t8193)"
    run_here(*files, f"--moe-kernel={choice}", "-k", others, "-q", "--tb=no", "--junitxml=tests.xml")

    failures, passed = defaultdict(str), set()
    for test in ElementTree.parse(pytester.path / "tests.xml").iter("testcase"):
        kernel = test.get("name").split("-")[1]
        failures[kernel] += test.findtext("failure", "") + test.findtext("error", "")
        passed |= set() if len(test.findall("skipped")) else {kernel}
    assert {"mini.router", "mini.align"} <= passed
    assert failures["mini.router"] == failures["mini.align"] == ""
    assert [kernel.name for kernel, words in FAULTS.items() if words not in failures[kernel.name]] == []


def accepted_choices(logits, top_k, router, bias=None):
    """Every set of experts that passes, each with the weights that it should have."""
    logits, accepted = torch.tensor([logits]), set()
    for chosen in combinations(range(logits.shape[1]), top_k):
        ids = torch.tensor([chosen[::-1]])
        output = TopK(logits.sigmoid().gather(1, ids), ids)
        if not judge_routing(RouterBatch(logits, bias, top_k, router, output), output, Arithmetic()).problems:
            accepted.add(chosen)
    return accepted


PLAIN = Router(scoring="sigmoid", renormalize=False)


def test_any_choice_among_ties_is_correct_and_no_other():
    assert accepted_choices([3.0, 1, 1, 1 + 1e-7, 0.999], 2, PLAIN) == {(0, 1), (0, 2), (0, 3)}


def test_of_tied_groups_either_is_correct_but_no_mix_of_them():
    router = replace(PLAIN, num_expert_group=3, topk_group=1)
    assert accepted_choices([2.0, 1, 2, 0, 1.5, 1.5], 2, router) == {(0, 1), (2, 3)}


def test_a_group_that_must_be_taken_counts_although_no_expert_of_it_is_chosen():
    """The middle group is the best by its two experts, so the others cannot both be taken."""
    router = replace(PLAIN, num_expert_group=3, topk_group=2, bias=True)
    assert accepted_choices([3.0, -3, 1, 1, 3, -3], 2, router, torch.zeros(6)) == {(0, 2), (0, 3), (2, 4), (3, 4)}


def test_a_named_model_brings_its_router_to_every_rank():
    scope = Scope(models=(rank_share(PRESETS["deepseek-v3"], tp=1, ep=8),))
    (router,), (align,) = (expand({"op": op}, scope) for op in ("router", "align"))
    assert str(router.label()) == "router-deepseek-v3_ep8-t1-sigmoid-bias-groups4of8-x2.5"
    assert (router.experts, align.experts, align.routing) == (256, 32, "skipped")


def align_problems(slots, owners, length):
    """Slots 0 and 3 are of expert 1, slot 1 is of expert 0, and slot 2 is skipped."""
    case = Case(op="align", model=Model(2, 2, 8, 8), tokens=2, block_size=2, format="fp32", draws=1)
    operation = operation_of(case)
    batch = replace(operation.batches(case)[0], ids=torch.tensor([[1, 0], [-1, 1]]))
    output = Alignment(*(torch.tensor(values, dtype=torch.int32) for values in (slots, owners, [length])))
    return operation.reference(case, None, [batch], print).judge([output], Arithmetic()).problems


@pytest.mark.parametrize(
    ("slots", "owners", "length"),
    [([1, 4, 0, 3], [0, 1], 4), ([3, 0, 1, 4, 77], [1, 0, 77], 4), ([2, 4, 1, 4, 3, 0], [-1, 0, 1], 6)],
)
def test_an_alignment_may_have_any_order_and_may_keep_skipped_slots(slots, owners, length):
    assert align_problems(slots, owners, length) == []


@pytest.mark.parametrize(
    ("slots", "owners", "length", "words"),
    [
        ([1, 4, 0, 0], [0, 1], 4, "slot 0 is there 2 times"),
        ([1, 4, 0, 3], [0, 1], 2, "slot 0 is of expert 1, and is missing; so are 1 more"),
        ([1, 4, 0, 3], [0, 1], 3, "no multiple of the block size"),
        ([1, 4, 0, 3], [0, 1], 6, "there are 4 places and 2 blocks"),
        ([1, 5, 0, 3], [0, 1], 4, "holds 5; there are 4 slots"),
        ([1, 4, 0, 3], [0, -1], 4, "whose expert is -1"),
        ([1, 4, 0, 4, 3, 4], [0, 1, 1], 6, "expert 1 has 2 blocks of 2 for its 2 slots"),
    ],
)
def test_a_wrong_alignment_is_named(slots, owners, length, words):
    (problem,) = align_problems(slots, owners, length)
    assert words in problem


def test_an_empty_batch_may_have_blocks_that_are_all_skipped():
    case = Case(op="align", tokens=0, block_size=2, format="fp32", draws=1)
    operation = operation_of(case)
    output = Alignment(*(torch.tensor(values, dtype=torch.int32) for values in ([0, 0], [-1], [2])))
    assert operation.reference(case, None, operation.batches(case), print).judge([output], Arithmetic()).problems == []


def test_a_dump_has_the_call_that_failed(in_process, tmp_path):
    """The first of these tokens has a sigmoid that is only small, and the fifth one that underflows."""
    case = Case(op="router", router=Router(scoring="sigmoid"), logits="underflow", format="fp32")
    with closing(WorkerPool()) as pool:
        failed = check(job_for(faulty_routing.DividesZeroByZero, case), pool)
        dump = read_dump(write_dump(failed, pool, tmp_path))
    assert "in call 4" in str(failed.failure)
    assert dump.case.router == case.router
    assert dump.tensors["got.topk_weights"].isnan().all()
    assert dump.tensors["batch.logits"].max() < -88
