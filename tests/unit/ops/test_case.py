"""A case holds its own operation's parameters, and no others."""

from dataclasses import replace

import pytest

from pytest_moeperf import Case
from pytest_moeperf.core.errors import BadInput
from pytest_moeperf.ops.case import OPERATIONS
from pytest_moeperf.ops.grouped_gemm import GroupedGemm
from pytest_moeperf.ops.routed_gemm import RoutedGemm


def test_another_operations_parameter_shows_in_the_id_and_is_not_kept():
    grouped, routed = (Case(op=op, block=8, capacity=64, ranks=2) for op in ("grouped_gemm", "routed_gemm"))
    assert (grouped.parameters, grouped.block) == (GroupedGemm(capacity=64), 0)
    assert (routed.parameters, routed.capacity) == (RoutedGemm(block=8), 4096)
    assert grouped.variations == routed.variations == replace(routed, tokens=2).variations == ["b8", "cap64"]
    assert Case(ranks=2) == Case()


def test_replace_changes_one_parameter_and_keeps_the_rest():
    case = Case(op="routed_gemm", block=8, multiply=True, capacity=64, draws=3)
    assert replace(case, block=16) == Case(op="routed_gemm", block=16, multiply=True, capacity=64, draws=3)
    assert replace(case, block=0, multiply=False, draws=0) == Case(op="routed_gemm", capacity=64)
    assert replace(case, capacity=32).variations == ["b8", "multiply", "cap32"]


@pytest.mark.parametrize("op", ["layer", "export", "routed_gemm", "grouped_gemm"])
def test_a_case_has_its_operations_defaults(op):
    assert Case(op=op).parameters == OPERATIONS[op]()


@pytest.mark.parametrize("op", ["layer", "routed_gemm"])
def test_a_bad_value_is_refused_whichever_operation_it_belongs_to(op):
    with pytest.raises(BadInput, match="unknown block size '7'"):
        Case(op=op, block=7)
