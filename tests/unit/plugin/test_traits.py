"""What the summary says that a kernel's failing cases have in common."""

import pytest

from pytest_moeperf.plugin.record import Shape
from pytest_moeperf.plugin.traits import common_traits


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
