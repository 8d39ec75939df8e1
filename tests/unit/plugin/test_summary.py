"""The end of a run, which must be readable without the manual."""

import math
import re

from pytest_moeperf import Arithmetic
from pytest_moeperf.core.outcome import Outcome
from pytest_moeperf.plugin.frames import frame_lines
from pytest_moeperf.plugin.known_faults import faults_gone
from pytest_moeperf.plugin.record import ListedFault, Record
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


def cells_of(records):
    table, *_ = _accuracy(records, 120)
    headings, _, line = (re.split(r"  +", line) for line in table.splitlines())
    return dict(zip(headings, line, strict=True))


def test_a_known_crash_is_counted():
    crash = Record("xfailed", kernel="a", op="layer", format="int4", build="avx2")
    assert cells_of([checked("a", "int4", Arithmetic()), crash])["xfailed"] == "1"


def test_an_output_of_nan_is_over_the_tolerance_and_has_no_error_to_show():
    nan = checked("a", "int4", Arithmetic(), outcome="failed", share_of_limit=math.inf)
    nan.rel_error = math.inf
    for others, error in (([], "-"), ([checked("a", "int4", Arithmetic())], "1.00%")):
        cells = cells_of([nan, *others])
        assert (cells["kernel error"], cells["tolerance used"]) == (error, "over 100%")


def test_a_fault_is_called_fixed_only_for_a_kernel_that_no_longer_shows_it():
    tail, other = ListedFault("the tail"), ListedFault("another")

    def correct(kernel):
        return Record("failed", kernel=kernel, faults=[tail], faults_are_gone=True, failure=Outcome.FIXED)

    records = [
        *map(correct, "aab"),
        Record("xfailed", kernel="a", faults=[tail, other]),
        Record("xfailed", kernel="b", faults=[tail]),
        Record("passed", kernel="c", faults=[tail]),
    ]
    fixed, partly, _, *steps = faults_gone(records, 200)
    assert fixed == 'Fixed: "the tail". a is correct in 2 tests that it was expected to fail.'
    assert re.fullmatch(r'Partly fixed: "the tail". b is correct in 1 test .*, and still fails 1.', partly)
    assert "--runxfail" in steps[0]


def test_frames_without_symbols_come_with_advice_unless_they_are_a_runtimes():
    runtime = "#1  0x7f01 in ?? () from /lib/libstdc++.so.6"
    with_symbols = ["#0  0x7f00 in gemm (k=3) at /src/moe.cpp:12", runtime]
    assert frame_lines(with_symbols)[1:] == with_symbols
    stripped = frame_lines(["#0  0x7f00 in ?? () from /my build/moe.so", runtime])
    assert stripped[3] == "moe.so has no debug symbols."
