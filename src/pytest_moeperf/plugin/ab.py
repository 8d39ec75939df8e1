"""`moeperf ab`: a pytest run in which every benchmark is a duel between two sides."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from ..history.comparison import Compared, Comparison, Unmatched, build_of
from ..history.evidence import from_pairs
from ..history.provenance import differences
from ..history.runs import Failure, case_name
from ..history.sides import Side
from ..runner.duel import Outcome, Wrong, duel
from ..runner.lab import Lab, WorkerOptions
from ..runner.timing import Limits, Timing
from ..runner.trial import Trial
from .bridge import StockSession
from .keeping import Destination, Journal
from .state import is_timed, lab_session

NOT_WITH_AB = ("moe_python", "moe_in_process", "moe_compare", "benchmark_disable", "benchmark_skip", "numprocesses")


class Ab:
    """The tests' own `moe_kernel` is the new side."""

    def __init__(self, base: Side, new: Side, threshold: float, seconds: float) -> None:
        self.comparison = Comparison(base.name, new.name, threshold)
        self.found_benchmarks = False
        self._sides, self._seconds = {"base": base, "new": new}, seconds
        self._journals: dict[str, Journal] = {}
        self._rows: dict[str, list[Any]] = {"base": [], "new": []}
        self._outcome: Outcome | Wrong | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for name in NOT_WITH_AB:
            if config.getoption(name, None):
                option = "-n" if name == "numprocesses" else f"--{name.replace('_', '-')}"
                raise pytest.UsageError(f"{option} cannot be used with ab, which runs and times both sides itself")
        self.configuration = ["-c", str(config.inipath or os.devnull), f"--rootdir={config.rootpath}"]
        self.named_tests = config.args_source == config.ArgsSource.ARGS

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """A project's other tests may be slow to import."""
        other = collection_path.suffix == ".py" and b"moe_benchmark" not in collection_path.read_bytes()
        return True if other and not self.named_tests else None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.found_benchmarks |= is_timed(item)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        items[:] = filter(is_timed, items)
        if items:
            # Those whose hardware is missing take no share of the risk.
            self._cases = max(sum(not _lacks_hardware(item) for item in items), 1)
            self._start(config)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (record := getattr(report, "moeperf", None)) is None:
            return
        name, outcome, self._outcome = case_name(record.get("timed", report.head_line)), self._outcome, None
        if isinstance(outcome, Outcome) and report.passed:
            self.comparison.cases.append(_compared(name, outcome))
            row = self._stock.rows()[-1]
            for side, timing in outcome.timings.items():
                self._rows[side].append(self._stock.with_timing(row, timing))
        elif "wrong" in record:
            failures = outcome.failures if isinstance(outcome, Wrong) else {"new": record["wrong"]}
            summaries = {side: ": ".join(map(str.strip, text.splitlines()[:2])) for side, text in failures.items()}
            note = "; ".join(f"the {side} side is wrong: {text}" for side, text in summaries.items())
            self.comparison.cases.append(Compared(name, "wrong", note=note))
            for side, text in summaries.items():
                self._journals[side].status.failed.append(Failure(name, text))
        else:
            self.comparison.unmatched.append(Unmatched(name, _why_not_timed(report)))
            return
        for side, journal in self._journals.items():
            journal.write(self._rows[side])
        # The speed table would show the new side alone.
        record.pop("row", None)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for side, journal in self._journals.items():
            journal.finish(self._rows[side], session)
            self.comparison.notes += [f"The {side} side is saved in {path}" for path in journal.saved()]
        if self._journals:
            self._base_lab.close()

    def _start(self, config: pytest.Config) -> None:
        session, self._stock = lab_session(config), StockSession(config)
        base, new = (_options(session.settings.workers, side) for side in self._sides.values())
        session.lab.options, self._base_lab = new, Lab(base, session.lab.stocks, session.progress)
        # A known fault of one side is a wrong result like any other.
        self._faults, session.settings = session.settings.faults, replace(session.settings, faults=[], workers=new)
        session.measure = self._measure
        for name, side in self._sides.items():
            self._journals[name] = Journal(self._stock, [Destination(self._stock, f"ab-{name}")], side.commit)
            self._journals[name].status.ab_side = True

    def _measure(self, new: Trial, _: Limits) -> Timing:
        if new.lab.options.in_process:
            pytest.skip("it times a function inside pytest, which has no two sides; write an adapter")
        base = replace(new, lab=self._base_lab, verdicts=[], isas=set(), token_counts=set())
        try:
            if reason := next(self._obstacles(base, new), None):
                pytest.skip(reason)
            judge = partial(from_pairs, threshold=self.comparison.threshold, cases=self._cases)
            self._outcome = duel(base, new, judge, self._seconds)
        except Wrong as wrong:
            self._outcome = wrong
            if output := self._base_lab.take_output():
                wrong.add_note(f"The base side's worker printed:\n{output}")
            raise
        finally:
            self._base_lab.unload()
        return self._outcome.timings["new"]

    def _obstacles(self, base: Trial, new: Trial) -> Iterator[str]:
        try:
            obstacle = base.obstacle()
        except AssertionError as failure:
            raise Wrong({"base": str(failure)}) from None
        if obstacle:
            yield f"on the base side: {obstacle.reason}"
        if any(side.checkout for side in self._sides.values()) and base.library.files == new.library.files:
            yield (
                f"both sides import {new.library.files[-1]}, so they would run the same code; commit the kernel, "
                "install it with --build, or name its module in the adapter's `requires`"
            )
        base_faults, new_faults = (replace(trial, faults=self._faults).known_faults() for trial in (base, new))
        if base_faults and new_faults:
            yield f"a known fault of both sides: {new_faults[0].description}"


def _options(options: WorkerOptions, side: Side) -> WorkerOptions:
    folder = None
    if side.checkout:
        # By now pytest has added the tests' own import paths.
        side.checkout.link_paths()
        here = side.checkout.counterpart(Path.cwd())
        folder = here if here.is_dir() else side.checkout.worktree
    return replace(options, pythons=(("*", side.python),), folder=folder)


def _why_not_timed(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    return "the test itself failed" if report.failed else "not timed"


def _lacks_hardware(item: pytest.Item) -> bool:
    needs = getattr(item, "callspec").params["moe_case"].needs  # noqa: B009
    return bool(needs and needs.obstacle())


def _compared(name: str, outcome: Outcome) -> Compared:
    base, new = (timing.facts for timing in outcome.timings.values())
    return Compared(
        case=name,
        **asdict(outcome.change),
        base_seconds=outcome.timings["base"].median,
        new_seconds=outcome.timings["new"].median,
        base_error=base["rel_error"],
        new_error=new["rel_error"],
        base_runs=outcome.pairs,
        new_runs=outcome.pairs,
        note="; ".join(differences(build_of(base), build_of(new))),
    )


def run_pytest(ab: Ab, arguments: list[str]) -> int:
    """The project's own benchmarks, or else the suite's. Not zero if the run itself went wrong."""
    quiet = ["-q", "-p", "no:cacheprovider", "--benchmark-quiet"]
    status = pytest.main([*quiet, *arguments], plugins=[ab])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and not ab.found_benchmarks and not ab.named_tests:
        package = Path(__file__).parents[1]
        # An editable installation has the suite in its checkout.
        suite = package / "suite" if (package / "suite/perf").is_dir() else package.parents[1] / "tests"
        status = pytest.main([str(suite / "perf"), *quiet, *ab.configuration, *arguments], plugins=[ab])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        ab.comparison.notes.append("pytest did not run to its end, so cases may be missing.")
    return 2 if status else 0
