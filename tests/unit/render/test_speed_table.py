"""What the speed table says beside its numbers."""

from dataclasses import replace

import pytest
from made_runs import ROW

from pytest_moeperf.render.speed_table import speed_tables


@pytest.mark.parametrize(
    ("facts", "remark"),
    [
        ({"other_load": 0.9}, "The machine was busy: other programs used up to 0.9 of its cores."),
        (
            {"left_out": ["ids"], "bind_seconds": 2e-3},
            "its time leaves out preparing ids, which takes up to 2 ms in bind()",
        ),
        ({"controls_spread": 1.6}, "the time of a calibration workload varied by 1.6x"),
        ({"other_load": 0.9, "starved": 0.5}, "A time marked ! is too long"),
    ],
)
def test_what_spoils_a_time_is_named(facts, remark):
    rows = [replace(ROW, **facts, table=table) for table in "ab"]
    assert "\n".join(speed_tables(rows, 500)).count(remark) == 1
    assert "busy" not in "\n".join(speed_tables([ROW], 120))


@pytest.mark.parametrize(("tflops", "shown", "hidden"), [(0.01, "GB/s", "TFLOP/s"), (0.9, "TFLOP/s", "GB/s")])
def test_the_throughput_is_the_one_that_bounds_the_workload(tflops, shown, hidden):
    long_names = {"kernel": "onnxruntime.qmoe_int8@threads=64", "format": "fp8_channel", "isa": "avx512_bf16"}
    row = replace(ROW, **long_names, gb_per_s=5, peak_gb_per_s=10, tflops=tflops, peak_tflops=1)
    headings = [*speed_tables([row], 120)][2].splitlines()[0].split()
    assert {"latency", "tokens/s", shown, "roofline", "error"} <= set(headings)
    assert not {hidden, "declared"} & set(headings)
    assert {hidden, "declared"} <= set([*speed_tables([row], 120, verbose=True)][2].split())


@pytest.mark.parametrize(
    ("at_nine", "machine", "is_cliff"), [(18e-3, 1, True), (9.5e-3, 1, False), (18e-3, 2, False), (40e-3, 2, True)]
)
def test_a_fall_of_tokens_per_second_is_named_unless_the_machine_explains_it(at_nine, machine, is_cliff):
    rows = [
        replace(ROW, details={"tokens": count}, table=str(count), layer_seconds=seconds, controls={"read": slowing})
        for count, seconds, slowing in ((1, 2e-3, 1), (8, 8e-3, 1), (9, at_nine, machine), (64, 50e-3, 1))
    ]
    said = [line for line in speed_tables(rows, 500) if "tokens/s fall" in line]
    expected = [f"tokens/s fall from 1,000 at 8 tokens to {9 / at_nine:.0f} at 9."] if is_cliff else []
    assert [line.partition(": ")[2] for line in said] == expected


def test_the_footer_gives_one_peak_for_reading():
    assert " ".join(speed_tables([ROW, replace(ROW, peak_gb_per_s=1)], 500, True)).count("for reading") == 1


@pytest.mark.parametrize(
    ("variations", "cache", "ending"),
    [
        ((), "cold", "thread, cold cache"),
        ((), "warm", "thread, warm cache"),
        (("warm",), "warm", "thread, warm"),
        (("warm",), "cold", "thread, warm, but too large to stay in the cache"),
    ],
)
def test_a_title_tells_the_cache_that_was_asked_for_from_the_one_that_was_had(variations, cache, ending):
    _, title, *_ = speed_tables([replace(ROW, variations=variations, cache=cache, threads=1)], 500)
    assert title.endswith(ending)


def ranked(*kernels):
    """The rank and the line of each (name, speed-up, factor of its interval, the names that it ties with)."""
    rows = [
        replace(ROW, case=name, kernel=name, tied_with=list(ties), speedup_over="other") for name, _, _, ties in kernels
    ]
    rows = [
        replace(row, speedup=speedup, speedup_low=speedup / factor, speedup_high=speedup * factor)
        for row, (_, speedup, factor, _) in zip(rows, kernels, strict=True)
    ]
    lines = [*speed_tables(rows, 120)][2].splitlines()[2:]
    return [int(line.split()[0]) for line in lines], lines


def test_a_noisy_kernel_does_not_tie_the_others_and_gets_a_range():
    ranks, lines = ranked(("n", 2.5, 2.32, "abc"), ("a", 1.3, 1.15, "n"), ("b", 1.1, 1.15, "nc"), ("c", 1, 1.15, "nb"))
    assert ranks == [1, 1, 3, 3]
    assert "2.50x (1.08x to 5.80x)" in lines[0]
    assert "1.30x ±15%" in lines[1]


def test_kernels_whose_intervals_lie_apart_share_no_rank():
    assert ranked(("a", 2.39, 1.24, "b"), ("b", 1.03, 1.24, "a"))[0] == [1, 2]


def test_a_gpus_bandwidth_has_no_exponent():
    row = replace(ROW, gb_per_s=2290.4, peak_gb_per_s=3120)
    text = "\n".join(speed_tables([row], 500, verbose=True))
    assert " 2,290 " in text
    assert "3,120 GB/s" in text
