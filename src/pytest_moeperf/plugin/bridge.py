"""The one file that touches pytest-benchmark. Samples taken in the worker are replayed to it on a settable clock.

pytest-benchmark promises little of what is used here, so tests hold all of it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..history import git
from ..history.provenance import differences, machine_facts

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
        return {**facts, "ranking": ranking, "median": self.timing.median}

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


class StockSession:
    """pytest-benchmark's state for the whole run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._stock: Any = config._benchmarksession  # type: ignore[attr-defined]

    @property
    def disabled_by_xdist(self) -> bool:
        return bool(self._stock.xdist_warning)

    @property
    def folder(self) -> Path | None:
        """Where runs are kept, unless that is Elasticsearch."""
        return getattr(self._stock.storage, "path", None)

    @property
    def platform_folder(self) -> Path:
        assert self.folder is not None
        return self.folder / str(self._stock.machine_id)

    def take_over_saving(self) -> tuple[str | None, Path | None]:
        """The name to save under and the JSON file, which it would write only at the very end."""
        name, file = self._stock.save or self._stock.autosave if self.folder else None, self._stock.json
        self._stock.json = None
        if self.folder:
            self._stock.save = self._stock.autosave = None
        return name or None, self._config.invocation_params.dir / file if file else None

    def rows(self) -> list[Any]:
        return list(self._stock.benchmarks)

    def with_timing(self, row: Any, timing: "Timing") -> Any:
        """A row like this one, for another side."""
        twin = copy.copy(row)
        twin.stats, twin.extra_info = type(row.stats)(), {**row.extra_info, **timing.facts}
        twin.stats.data.extend(timing.samples)
        return twin

    def serialize(self, rows: list[Any], status: dict[str, Any], commit: dict[str, Any] | None = None) -> bytes:
        """As it would, with other plugins' hooks, but always with raw samples."""
        from pytest_benchmark.utils import safe_dumps

        config = self._config
        run = config.hook.pytest_benchmark_generate_json(
            config=config,
            benchmarks=rows,
            include_data=True,
            machine_info=self._machine,
            commit_info={**self._commit, **({"dirty": False, "branch": None, **commit} if commit else {})},
        )
        config.hook.pytest_benchmark_update_json(config=config, benchmarks=rows, output_json=run)
        return str(safe_dumps({**run, "moeperf": status})).encode()

    def baselines(self) -> list[Path]:
        """The files that --benchmark-compare loaded."""
        return [self.folder / path for path in self._stock.compared_mapping] if self.folder else []

    def compare_with(self, baseline: Path | None) -> None:
        self._stock.compare = baseline and str(baseline)
        self._stock.handle_loading()

    def take_over_gate(self) -> Callable[[], list[str] | None]:
        """--benchmark-compare-fail, for the latest row: its complaints, or None if the baseline has no such row."""
        checks, baselines = self._stock.compare_fail or [], self._stock.compared_mapping.values()
        # It still judges other people's rows, at the end of the run.
        self._stock.compare_fail = [_OthersOnly(check) for check in checks if baselines]

        def complaints() -> list[str] | None:
            row = self._stock.benchmarks[-1]
            saved = [rows[row.fullname]["stats"] for rows in baselines if row.fullname in rows]
            return [text for stats in saved for check in checks if (text := check.fails(row, stats))] if saved else None

        return complaints

    @cached_property
    def _machine(self) -> dict[str, Any]:
        return {**self._stock.get_machine_info(), "moeperf": machine_facts()}

    @cached_property
    def _commit(self) -> dict[str, Any]:
        commit: dict[str, Any] = self._config.hook.pytest_benchmark_generate_commit_info(config=self._config)
        commit["message"] = git.describe(commit["id"])["message"] if git.commit_of(commit["id"]) else None
        self._config.hook.pytest_benchmark_update_commit_info(config=self._config, commit_info=commit)
        return commit


@dataclass(frozen=True)
class _OthersOnly:
    check: Any

    def fails(self, row: Any, saved: Any) -> object:
        return None if "workload" in row.extra_info else self.check.fails(row, saved)


def compare_machines(session: Any, current: dict[str, Any], baseline: dict[str, Any]) -> None:
    """Name the differences that matter, in place of a warning that prints both machines whole."""
    if found := differences(baseline["machine_info"]["moeperf"], machine_facts()):
        session.logger.warning(f"The saved run is from other hardware: {'; '.join(found)}")
    baseline["machine_info"] = current
