"""The clock of budgets and timeouts."""

from pytest_moeperf.core.clock import LONGEST_TICK, RunningClock


def test_a_suspension_is_not_counted(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(
            "pytest_moeperf.core.clock.time", type("Time", (), {"monotonic": iter([7, 8, 3608, 3609]).__next__})
        )
        clock = RunningClock()
        assert [clock.read() for _ in range(3)] == [1, 1 + LONGEST_TICK, 2 + LONGEST_TICK]
