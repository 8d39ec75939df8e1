"""Markdown is for a pull request, and has no advice about our options."""

import pytest
from made_runs import make_run

from pytest_moeperf.measure.same_code import REMEDY
from pytest_moeperf.render.advice import without_advice


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("it needs 1.5 GiB; raise --moe-memory; it was not timed", "it needs 1.5 GiB; it was not timed"),
        ("the worker hung in 60 s (see --moe-timeout)", "the worker hung in 60 s"),
        (f"both builds load a.so. {REMEDY}", "both builds load a.so."),
        ("It may take 1.40 times as long; a longer --time would settle it.", "It may take 1.40 times as long."),
        ("--build-type failed; it has --no-repack.", "--build-type failed; it has --no-repack."),
    ],
)
def test_the_facts_stay(text, facts):
    assert without_advice(text) == facts


def test_the_advice_goes_to_the_standard_error(tmp_path, moeperf):
    make_run(tmp_path, 1, {"near": 1, "large": 1})
    skipped = {"selection": {"benchmarks": {"large": "it needs 9 GiB; raise --moe-memory"}}}
    make_run(tmp_path, 2, {"near": 1.2}, status=skipped)
    code, markdown, said = moeperf("compare", "1", "2", "--format=markdown")
    assert code == 1
    for fact in ("it needs 9 GiB", "near may take up to", "The candidate lost 1 case.", "weak evidence"):
        assert fact in markdown
    for advice in ("--moe-memory", "--allow-lost", "--allow-unclear", "moeperf"):
        assert advice not in markdown
        assert advice in said
