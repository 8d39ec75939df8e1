"""The accuracy table, which must be readable without the manual."""

import re

from pytest_moeperf import Arithmetic
from pytest_moeperf.plugin.record import Record
from pytest_moeperf.plugin.summary import _accuracy


def checked(kernel, format, arithmetic, **facts):
    return Record(
        kernel=kernel, op="layer", format=format, isas=["avx2"], arithmetics=[str(arithmetic)], rel_error=0.01, **facts
    )


def test_every_heading_that_is_not_plain_is_explained_below_the_table():
    records = [
        checked("a", "int4", Arithmetic(), quantization_error=0.17),
        checked("a", "int4", Arithmetic(), outcome="xfailed"),
    ]
    table, *legend = _accuracy(records, 120)
    headings = set(re.split(r"  +", table.splitlines()[0])) - {"op", "kernel", "format", "isa", "passed", "failed"}
    assert len(headings) == 4
    assert headings <= {line.partition(":")[0] for line in legend}


def test_kernels_are_listed_by_their_declared_arithmetic_and_by_format_where_it_differs():
    per_32, per_256 = Arithmetic(activations="int8", group=32), Arithmetic(activations="int8", group=256)
    records = [checked("a", "int4", per_32), checked("b", "q4_0", per_32), checked("b", "q4_k", per_256)]
    assert list(_accuracy(records, 120))[-2:] == [
        "- a, b (q4_0): int8 activations per 32",
        "- b (q4_k): int8 activations per 256",
    ]
