"""What the speed table says beside its numbers."""

from dataclasses import replace

import pytest
from made_runs import ROW

from pytest_moeperf.render.speed_table import speed_tables


@pytest.mark.parametrize(
    ("facts", "remark"),
    [
        ({"other_load": 0.9}, "The machine was busy: other programs used up to 0.9 of its cores."),
        ({"left_out": ["ids"], "bind_seconds": 2e-3}, "its time leaves out preparing ids, which takes 2 ms in bind()"),
        ({"controls_spread": 1.6}, "the time of fixed work varied by 1.6x"),
        ({"other_load": 0.9, "starved": 0.5}, "torch.int4: other programs took its cores"),
    ],
)
def test_what_spoils_a_time_is_named(facts, remark):
    assert remark in "\n".join(speed_tables([replace(ROW, **facts)], 120))
    assert "busy" not in "\n".join(speed_tables([ROW], 120))


def test_the_footer_gives_one_peak_for_reading():
    assert " ".join(speed_tables([ROW, replace(ROW, peak_gb_per_s=1)], 500)).count("for reading") == 1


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
