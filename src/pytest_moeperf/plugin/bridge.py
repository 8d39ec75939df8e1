"""The one file that touches pytest-benchmark. Samples taken in the worker are replayed to it on a settable clock.

`fullname`, `params`, `skipped`, `has_error` and `stats` are not promised by pytest-benchmark; tests hold each.
"""

import statistics
from typing import TYPE_CHECKING, Any

import pytest

from ..history.provenance import commit_message, machine_differences, machine_facts

if TYPE_CHECKING:
    from ..runner.timing import Limits, Timing

_clock = [0.0]


def measured_in_worker() -> float:
    return _clock[0]


def install_clock(item: pytest.Item) -> None:
    """Only the closest `benchmark` marker counts, so ours goes first and carries the user's options."""
    marker = item.get_closest_marker("benchmark")
    given = marker.kwargs if marker else {}
    item.add_marker(pytest.mark.benchmark(**{**given, "timer": measured_in_worker, "cprofile": False}), append=False)


class Recorder:
    def __init__(self, benchmark: Any, item: pytest.Item) -> None:
        self._benchmark = benchmark
        self._item = item
        self.timing: Timing | None = None

    @property
    def enabled(self) -> bool:
        return bool(self._benchmark.enabled)

    def limits(self) -> "Limits":
        from ..runner.timing import Limits

        marker = self._item.get_closest_marker("benchmark")
        assert marker is not None

        def option(name: str) -> Any:
            return marker.kwargs.get(name, self._item.config.getoption(f"benchmark_{name}"))

        return Limits(
            max_time=float(option("max_time")),
            min_rounds=option("min_rounds"),
            precision=float(option("precision") or 0),
            confidence=float(option("confidence")),
            warmup_iterations=option("warmup_iterations") if option("warmup") else 0,
            disable_gc=option("disable_gc"),
        )

    def publish(self) -> dict[str, Any] | None:
        """Hand the timing to pytest-benchmark. Returns the row for our own summary."""
        from ..runner.timing import ranking_group

        if self.timing is None:
            return None
        benchmark, facts = self._benchmark, self.timing.facts
        ranking = ranking_group(self.timing.case, "device" in facts)
        benchmark.group = benchmark.group or ranking
        # Runs are matched on this. With no path it survives a move, and a changed workload is a different row.
        benchmark.fullname = f"{benchmark.name}@{facts['workload']}"
        ours = {name: facts.get(name) for name in ("op", "kernel", "format", "model", "tokens")}
        benchmark.params = {**ours, **benchmark.params, "moe_case": facts["case"]}
        benchmark.extra_info.update(facts)
        self._replay(self.timing.samples)
        return {**facts, "ranking": ranking, "median": statistics.median(self.timing.samples)}

    def close(self) -> None:
        # A kernel that failed its check is not timed, which is no cause for pytest-benchmark's warning.
        self._benchmark.skipped = True

    def _replay(self, samples: list[float]) -> None:
        remaining = iter(samples)

        def zero() -> None:
            _clock[0] = 0.0

        def advance() -> None:
            _clock[0] = next(remaining)

        try:
            self._benchmark.pedantic(advance, setup=zero, rounds=len(samples))
            if self._benchmark.stats.stats.data != samples:
                raise RuntimeError("pytest-benchmark timed the replay instead of reading our clock")
        except BaseException:
            # Ctrl-C would otherwise leave a partial row that looks complete.
            self._benchmark.has_error = True
            if self._benchmark.stats is not None:
                self._benchmark.stats.stats.data.clear()
            raise


def complete_saved_run(benchmarks: list[Any], run: dict[str, Any]) -> None:
    """Add the machine, the commit's message, and the raw samples, which only --benchmark-json keeps by itself."""
    ours = {bench.fullname: bench for bench in benchmarks if "workload" in bench.extra_info}
    if not ours:
        return
    run["machine_info"]["moeperf"] = machine_facts()
    run["commit_info"]["message"] = commit_message(run["commit_info"])
    for row in run["benchmarks"]:
        if row["fullname"] in ours:
            row["stats"]["data"] = ours[row["fullname"]].stats.data


def compare_machines(session: Any, current: dict[str, Any], baseline: dict[str, Any]) -> None:
    """Name the differences that matter, in place of a warning that prints both machines whole."""
    if differences := machine_differences(baseline["machine_info"]["moeperf"], machine_facts()):
        session.logger.warning(f"The saved run is from other hardware: {'; '.join(differences)}")
    baseline["machine_info"] = current
