from pytest_moeperf.cli.history import History, Step, history_text
from pytest_moeperf.core.outcome import Outcome
from pytest_moeperf.core.report import Report


def test_the_tallies_name_a_verdict_as_the_table_does():
    step = Step("case", Outcome.INCONCLUSIVE, commit="a" * 40, message="Edit the kernel")
    table, tallies = history_text(Report(History(0.03, [step, step], [step], [], []), []))
    assert table.count("inconclusive") == 3
    assert [line.rpartition(": ")[2] for line in tallies.splitlines()] == ["2 inconclusive.", "1 inconclusive."]
