"""What the summary says that a kernel's failing cases have in common."""

import pytest

from pytest_moeperf.plugin.record import Shape
from pytest_moeperf.plugin.traits import common_traits


def shape(intermediate=256, tokens=8, variations=(), **rest):
    return Shape("int4", 8, 2, 256, intermediate, tokens, [*variations], **rest)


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
        ([shape(threads=31), shape(threads=3)], [shape(), shape(threads=2)], "there are 3 threads or more"),
        ([shape(variations=["dirty"])] * 2, [shape()], "a batch of NaN came before"),
        ([shape(busiest=17), shape(busiest=40)], [shape(busiest=16)], "an expert has over 16 tokens"),
    ],
)
def test_what_failing_cases_have_in_common(failing, passing, said):
    assert common_traits(failing, passing) == (said and (said, 0))


def test_a_trait_that_few_passing_cases_have_is_named_with_their_count():
    failing, passing = [shape(busiest=17), shape(busiest=40)], [shape(busiest=32), shape(), shape()]
    assert common_traits(failing, passing) == ("an expert has over 16 tokens", 1)
