"""The line about a long run."""

from pytest_moeperf.core.progress import ProgressLine


def test_progress_gives_the_time_left(monkeypatch):
    now, lines = [0], []
    monkeypatch.setattr("pytest_moeperf.core.progress.running_time", lambda: now[0])
    progress = ProgressLine(lines.append)
    progress.subject, progress.total, now[0] = "layer", 4, 20
    progress.advance(1)
    now[0] = 30
    progress("timing")
    progress("too soon to say")
    assert lines == ["1 of 4 done, about 50 s left; layer: timing"]
