"""The one file that touches pytest-benchmark. Samples taken in the worker are replayed to it on a settable clock."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import pytest

from ..builds import git
from ..core.row import Row
from ..core.text import grouped
from ..render.box_labels import Box, labels
from ..runs.journal import Destination, json_text
from ..runs.migration import read_row
from ..runs.provenance import differences, machine_facts
from ..runs.saved import is_our_result, name_of_test

# These are all the members that we use and that pytest-benchmark does not promise. A test holds the list.
UNPROMISED = {
    "session": ("benchmarks", "machine_id", "handle_saving", "compared_mapping", "compare_fail", "columns", "quiet"),
    "fixture": ("name", "fullname", "param", "params", "skipped", "disabled"),
    "result": ("as_dict",),
}
OPTIONS = ("disable_gc", "min_rounds", "max_time", "warmup")
# These options of pytest-benchmark act on its table or need it, and have these defaults.
TABLE_OPTIONS: dict[str, object] = {"columns": None, "sort": "min", "group_by": "group", "name": "normal"}
TABLE_OPTIONS |= {"time_unit": None, "histogram": [], "compare": [], "verbose": False}
Document = dict[str, Any]
"""A run in pytest-benchmark's form."""
Described = dict[str, Any]
"""What pytest-benchmark saves of a test itself, before it has a time."""
_clock = [0.0]


def measured_in_worker() -> float:
    return _clock[0]


def _checked(kind: str, instance: Any) -> Any:
    if missing := [name for name in UNPROMISED[kind] if not hasattr(instance, name)]:
        raise pytest.UsageError(
            f"pytest-benchmark {version('pytest-benchmark')} has no `{missing[0]}` on its {kind}, which "
            "pytest-moeperf needs; upgrade pytest-moeperf, or install pytest-benchmark==5.3.1"
        )
    return instance


def install_clock(item: pytest.Item) -> None:
    """Only the closest `benchmark` marker counts, so ours goes first and carries the user's options."""
    given = marker.kwargs if (marker := item.get_closest_marker("benchmark")) else {}
    item.add_marker(pytest.mark.benchmark(**{**given, "timer": measured_in_worker, "cprofile": False}), append=False)


def allow_unused(fixture: Any) -> None:
    """A kernel that failed its check is not timed, and that is no cause for pytest-benchmark's warning."""
    fixture.skipped = True


def run_without_timing(item: pytest.Item) -> bool:
    """Makes a test's `benchmark` fixture call its function just once. Returns whether it was to be timed."""
    fixture: Any = getattr(item, "funcargs", {}).get("benchmark")
    if getattr(fixture, "disabled", True):
        return False
    fixture.disabled = True
    return True


def benchmark_option(item: pytest.Item, name: str) -> Any:
    given = marker.kwargs if (marker := item.get_closest_marker("benchmark")) else {}
    return given.get(name, item.config.getoption(f"benchmark_{name}", None))


def adopt_baseline(config: pytest.Config, run: dict[str, Any]) -> None:
    """Name the differences of hardware that matter, and bring the run's fingerprints up to date."""
    if changes := differences(run["machine_info"].get("moeperf", {}), machine_facts()):
        config.issue_config_time_warning(
            pytest.PytestWarning(f"The saved run is from other hardware: {'; '.join(changes)}"), 2
        )
    ours = list(filter(is_our_result, run["benchmarks"]))
    names = Counter(map(name_of_test, ours))
    for saved in ours:
        with suppress(msgspec.ValidationError):
            row = read_row(saved["extra_info"], 1)
            saved["fullname"] = f"{name_of_test(saved)}@{row.workload}"
            if row.test_file:
                # A test is found by its file and name, and also by its name alone if no other has that name.
                run["benchmarks"] += [dict(saved)] if names[name_of_test(saved)] == 1 else []
                saved["fullname"] = f"{row.test_file}::{saved['fullname']}"


def label_group(results: list[dict[str, Any]]) -> None:
    """Rename our results in one table of pytest-benchmark's, so that its histogram has room for kernel and run."""
    # An ordinary benchmark may have a `workload` of its own.
    ours = [result for result in results if is_our_result(result) and "schema" in result["extra_info"]]
    for result, label in zip(ours, labels([*map(_box_of, ours)]), strict=True):
        result.update(test_name=name_of_test(result), name=label)
        if result.get("source"):
            # The folders of a baseline's file would push its name out of the label.
            result["source"] = Path(result["source"]).name


def _box_of(result: dict[str, Any]) -> Box:
    row = result["extra_info"]
    return Box(name_of_test(result), row["kernel"], row["format"], row.get("tokens"), row.get("test_file", ""))


def _labelled(run: Document) -> Document:
    """`pytest-benchmark compare` loads no plugin, so the labels must be in the file."""
    results = [dict(result) for result in run["benchmarks"]]
    for group in grouped(results, lambda result: result.get("group")).values():
        label_group(group)
    return {**run, "benchmarks": results}


class BenchmarkBridge:
    """pytest-benchmark's state for the whole run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session = _checked("session", config.pluginmanager.get_plugin("pytest-benchmark"))
        storage = config.getoption("benchmark_storage").removeprefix("file://")
        self.folder = None if "://" in storage else (config.invocation_params.dir / storage).resolve()
        """Where runs are kept, unless that is Elasticsearch."""

    @property
    def runs_folder(self) -> Path | None:
        """Where this platform's numbered runs go."""
        return self.folder and self.folder / self._session.machine_id

    def take_over_saving(self) -> list[Destination]:
        """Returns the files that the user asked for, which pytest-benchmark would write only at the very end."""
        option, here = self._config.option, self._config.invocation_params.dir
        name, file = option.benchmark_save or option.benchmark_autosave, option.benchmark_json
        if self.folder:
            self._session.handle_saving = lambda: None
        numbered = [Destination(self.runs_folder, name)] if name and self.runs_folder else []
        return numbered + ([Destination(here / file)] if file else [])

    def replay(self, item: pytest.Item, row: Row, samples: list[float], repeated: bool) -> None:
        """Give a timing to the test's `benchmark` fixture. Runs are matched on the test's name and the workload."""
        fixture, timed = _fixture_of(item), _with_row(describe(item), row)
        plain, with_file = timed["fullname"], f"{row.test_file}::{timed['fullname']}"
        only_with_file = any(with_file in run and plain not in run for run in self._session.compared_mapping.values())
        fixture.fullname = with_file if repeated or only_with_file else plain
        fixture.group, fixture.params, fixture.extra_info = timed["group"], timed["params"], timed["extra_info"]
        remaining, earlier = iter(samples), len(self._session.benchmarks)

        def set_clock(seconds: float) -> None:
            _clock[0] = seconds

        try:
            fixture.pedantic(lambda: set_clock(next(remaining)), setup=lambda: set_clock(0), rounds=len(samples))
            if _checked("result", self._session.benchmarks[-1]).as_dict()["stats"]["data"] != samples:
                raise RuntimeError("pytest-benchmark timed the replay instead of reading our clock")
        except BaseException:
            # Ctrl-C would otherwise leave a partial result that looks complete.
            del self._session.benchmarks[earlier:]
            raise

    def fit_table(self) -> None:
        """Our tables say all that pytest-benchmark's would, so that one appears only if an option asks for it."""
        option = self._config.option
        if all("workload" in benchmark["extra_info"] for benchmark in self._session.benchmarks):
            # Its usual columns need over 250 characters beside our long names.
            self._session.columns = option.benchmark_columns or ["median", "iqr", "rounds"]
            asked = any(getattr(option, f"benchmark_{name}") != usual for name, usual in TABLE_OPTIONS.items())
            self._session.quiet |= not asked

    def document(self) -> Document:
        """The run as pytest-benchmark would save it, with other plugins' hooks, but always with raw samples."""
        config, results = self._config, self._session.benchmarks
        machine, commit = self._origin
        run: dict[str, Any] = config.hook.pytest_benchmark_generate_json(
            config=config, benchmarks=results, include_data=True, machine_info=machine, commit_info=commit
        )
        config.hook.pytest_benchmark_update_json(config=config, benchmarks=results, output_json=run)
        return _labelled(run)

    def baselines(self) -> list[Path]:
        """The files that --benchmark-compare loaded."""
        return [self.folder / path for path in self._session.compared_mapping] if self.folder else []

    def compare_with(self, baseline: Path | None) -> None:
        self._session.compared_mapping = {}
        if baseline and self.folder:
            adopt_baseline(self._config, run := json.loads(baseline.read_bytes()))
            by_name = {saved["fullname"]: saved for saved in run["benchmarks"]}
            self._session.compared_mapping[baseline.relative_to(self.folder)] = by_name

    def take_over_regression_check(self) -> None:
        """We judge our results as they come. pytest-benchmark still judges other people's at the end of the run."""
        checks = self._config.option.benchmark_compare_fail if self._session.compared_mapping else []
        self._session.compare_fail = [_OthersOnly(check) for check in checks]

    def compare_fail_complaints(self) -> list[str] | None:
        """What --benchmark-compare-fail says of the latest result, or None if the baseline has no such result."""
        result, checks = self._session.benchmarks[-1], self._config.option.benchmark_compare_fail
        saved = [
            run[result["fullname"]]["stats"]
            for run in self._session.compared_mapping.values()
            if result["fullname"] in run
        ]
        return [text for stats in saved for check in checks if (text := check.fails(result, stats))] if saved else None

    @cached_property
    def _origin(self) -> tuple[object, object]:
        config, hook = self._config, self._config.hook
        machine = hook.pytest_benchmark_generate_machine_info(config=config)
        hook.pytest_benchmark_update_machine_info(config=config, machine_info=machine)
        commit = hook.pytest_benchmark_generate_commit_info(config=config)
        commit["message"] = git.describe(commit["id"]).message if git.commit_of(commit["id"]) else None
        hook.pytest_benchmark_update_commit_info(config=config, commit_info=commit)
        return {**machine, "moeperf": machine_facts()}, commit


@dataclass(frozen=True)
class _OthersOnly:
    check: Any

    def fails(self, result: Any, saved: Any) -> object:
        return None if "workload" in result["extra_info"] else self.check.fails(result, saved)


def save_nothing(config: pytest.Config) -> None:
    """This must come before pytest-benchmark is configured."""
    config.option.benchmark_save = config.option.benchmark_autosave = config.option.benchmark_json = None


def as_json(document: dict[str, Any]) -> dict[str, Any]:
    """As it would be saved."""
    return dict(json.loads(json_text(document)))


def describe(item: pytest.Item) -> Described:
    fixture, options = _fixture_of(item), {name: benchmark_option(item, name) for name in OPTIONS}
    own = {name: getattr(fixture, name) for name in ("group", "name", "param", "params", "extra_info")}
    return {**own, "options": {**options, "max_time": float(options["max_time"]), "timer": measured_in_worker.__name__}}


def saved_benchmark(described: Described, row: Row, samples: list[float]) -> dict[str, Any]:
    """What pytest-benchmark would save, for a time that was taken after its test had ended."""
    from pytest_benchmark.stats import Stats

    stats = Stats()
    stats.data = samples
    return {**_with_row(described, row), "stats": {**stats.as_dict(), "data": samples, "iterations": 1}}


def run_of_commit(empty: Document, commit: git.Commit, benchmarks: list[dict[str, Any]]) -> Document:
    commit_info = {**empty["commit_info"], "branch": None, **msgspec.to_builtins(commit)}
    now = datetime.now(UTC).isoformat()
    return _labelled({**empty, "commit_info": commit_info, "datetime": now, "benchmarks": benchmarks})


def _fixture_of(item: pytest.Item) -> Any:
    return _checked("fixture", getattr(item, "funcargs")["benchmark"])  # noqa: B009


def _with_row(described: Described, row: Row) -> Described:
    # These parameters let --benchmark-group-by=param:kernel and the like work.
    ours = {"op": row.op, "kernel": row.kernel, "format": row.format, "model": row.model}
    return described | {
        "fullname": f"{described['name']}@{row.workload}",
        "group": described["group"] or row.table,
        "params": {**ours, "tokens": row.details.get("tokens"), **described["params"], "moe_case": row.case},
        "extra_info": described["extra_info"] | row.to_saved(),
    }
