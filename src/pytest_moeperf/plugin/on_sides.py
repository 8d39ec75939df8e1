"""Running a project's benchmarks for a command that times them on other builds.

pytest finds and runs the tests, with their fixtures and markers. `moe_benchmark` leaves the timing to the command.
"""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from ..errors import BadInput, KernelFailure, headline
from ..history.comparison import Unmatched
from ..history.journal import Journal
from ..history.runs import Failure, case_name, qualified
from ..history.sides import Side
from ..kernels.registry import select
from ..kernels.spec import KernelSpec
from ..ops import Case
from ..runner.admission import why_not_run
from ..runner.job import Job
from ..runner.pool import WorkerPool
from ..runner.timing import Timing
from ..runner.trial import Trial
from ..worker.host import Library
from .bridge import BenchmarkBridge, SideRun
from .items import SESSION, file_of, is_timed, parameter_of
from .options import value_of
from .session import EMULATED, Session
from .settings import Settings, validate

CONFLICTS = (
    "moe_python",
    "moe_in_process",
    "moe_emulate",
    "moe_compare",
    "benchmark_disable",
    "benchmark_skip",
    "numprocesses",
)
ALONE = "no other side could run it"
SideOutcome = Timing | KernelFailure | str
"""A text says why the side was not timed."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    spec: KernelSpec
    case: Case
    settings: Settings
    cases: int
    """How many benchmarks the run has, of those whose hardware is here."""


@dataclass
class SidesRun:
    results: list[tuple[Benchmark, list[SideOutcome]]] = field(default_factory=list)
    unmatched: list[Unmatched] = field(default_factory=list)
    saved: list[list[Path]] = field(default_factory=list)
    """The files of each side."""
    problems: list[str] = field(default_factory=list)
    """What went wrong other than a kernel."""
    interrupted: bool = False


Measure = Callable[[Benchmark, WorkerPool], list[SideOutcome]]


def on_side(spec: KernelSpec, side: Side) -> KernelSpec:
    if side.kernel:
        # A kernel without this operation is refused later, with the reason.
        rivals = select([side.kernel])
        spec = replace(
            next((s for s in rivals if s.adapter.operation == spec.adapter.operation), rivals[0]), process=spec.process
        )
    if side.checkout is None:
        return spec.with_process(python=side.python, folder=None, environment=())
    here = side.checkout.counterpart(Path.cwd())
    folder = here if here.is_dir() else side.checkout.worktree
    return spec.with_process(python=side.python, folder=folder, environment=(("PYTHONPATH", ""),))


def suite_folder(name: str) -> Path:
    """An editable installation has the suite in its checkout."""
    package = Path(__file__).parents[1]
    return package / "suite" / name if (package / "suite" / name).is_dir() else package.parents[1] / "tests" / name


def run_on_sides(
    command: str, arguments: list[str], sides: Sequence[Side], labels: Sequence[str], measure: Measure
) -> SidesRun:
    """Run the project's own benchmarks, or else the suite's.

    A test's own checks run on the last side. Each side with a label is saved as a run under that label.
    """
    quiet = ["-q", "-p", "no:cacheprovider", "--benchmark-quiet", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    plugin = _Collector(command, lambda config: _SidesSession(config, run, sides, labels, measure))
    run = SidesRun(saved=[[] for _ in sides])
    status = pytest.main([*quiet, *arguments], plugins=[plugin])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and not (plugin.found_benchmarks or plugin.named_tests):
        print("This project has no test that uses moe_benchmark, so the suite's benchmarks run.")
        status = pytest.main([str(suite_folder("perf")), *quiet, *plugin.configuration, *arguments], plugins=[plugin])
    if status == pytest.ExitCode.USAGE_ERROR:
        raise BadInput("pytest refused its arguments or its configuration")
    # pytest has taken the tests' import paths away again, and later workers need them.
    sys.path[:] = plugin.import_paths
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        run.problems.append("pytest did not run to its end, so cases may be missing.")
        run.interrupted = status == pytest.ExitCode.INTERRUPTED
    return run


class _Collector:
    def __init__(self, command: str, make_session: Callable[[pytest.Config], Session]) -> None:
        self._command, self._make_session = command, make_session
        self.found_benchmarks, self.import_paths = False, list(sys.path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for name in CONFLICTS:
            given = value_of(config, name) if name.startswith("moe_") else config.getoption(name, None)
            if given and (name, given) != ("moe_emulate", "none"):
                option = f"--{name.replace('_', '-')}".replace("--numprocesses", "-n")
                source = option if config.getoption(name) else name
                raise pytest.UsageError(f"{source} cannot be used with {self._command}, which runs the kernels itself")
        self.configuration = ["-c", str(config.inipath or os.devnull), f"--rootdir={config.rootpath}"]
        self.named_tests = config.args_source == config.ArgsSource.ARGS

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.pluginmanager.register(self._make_session(session.config), SESSION)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """A project's other tests may be slow to import."""
        other = collection_path.suffix == ".py" and b"moe_benchmark" not in collection_path.read_bytes()
        return True if other and not self.named_tests else None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.found_benchmarks |= is_timed(item)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = filter(is_timed, items)
        self.import_paths = list(sys.path)


class _SidesSession(Session):
    def __init__(
        self, config: pytest.Config, run: SidesRun, sides: Sequence[Side], labels: Sequence[str], measure: Measure
    ) -> None:
        self._given = validate(config)
        # A known fault is the command's to judge, since it may be a fault of one side only.
        super().__init__(
            config,
            replace(self._given, specs=[on_side(s, sides[-1]) for s in self._given.specs], faults=[], diagnoses=False),
        )
        self._run, self._sides, self._labels, self._measure = run, sides, labels, measure
        self._measured: dict[pytest.Item, tuple[Benchmark, list[SideOutcome]]] = {}
        self._saving: list[tuple[SideRun, Journal]] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._cases = self.progress.total = max(len(self.expected_to_run(session.items)), 1)
        for side in self._sides:
            if side.checkout:
                # By now pytest has added the tests' own import paths.
                side.checkout.link_paths()
        self._bridge = BenchmarkBridge(self.config)
        asked_for = self._bridge.take_over_saving()
        for side, label in zip(self._sides, self._labels if session.items else (), strict=False):
            journal = Journal(self._bridge.numbered(label) + (asked_for if side is self._sides[-1] else []))
            journal.status.ab_side = True
            self._saving.append((SideRun(self._bridge, side.commit), journal))

    def job_of(self, item: pytest.Item) -> Job:
        """The test gets the latest side that can run it, so that one broken build does not hide the others."""
        job = super().job_of(item)
        for side in reversed(self._sides):
            with suppress(KernelFailure):
                if job.spec and not why_not_run(
                    there := Job(job.case, on_side(job.spec, side)), self.planner.budget, self.pool
                ):
                    return there
        return job

    def rerun_advice(self, item: pytest.Item) -> str:
        """A plain pytest command would test the checkout, and not the side that failed."""
        return ""

    def benchmark(self, item: pytest.Item, trial: Trial) -> None:
        if trial.spec.process.in_process:
            pytest.skip("it times a function inside pytest, which has no other build; write an adapter")
        if trial.emulated:
            pytest.skip(EMULATED)
        benchmark = self._describe(item, self.faithful(item, trial))
        self._measured[item] = benchmark, (outcomes := self._measure(benchmark, self.pool))
        failures = [
            (side, each) for side, each in zip(self._sides, outcomes, strict=True) if isinstance(each, KernelFailure)
        ]
        if failures:
            raise KernelFailure("\n".join(f"{side.name} is wrong: {failure}" for side, failure in failures))
        if sum(isinstance(each, Timing) for each in outcomes) < 2:
            pytest.skip(min((each for each in outcomes if isinstance(each, str)), key=ALONE.__eq__))

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_makereport")
    def pytest_keep_outcomes(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown" or (report.when == "setup" and report.passed):
            return report
        error, measured = call.excinfo and call.excinfo.value, self._measured.pop(item, None)
        # The wrapper that marks expected failures may not have had its turn yet.
        wrong = isinstance(error, KernelFailure) and report.failed and not hasattr(report, "wasxfail")
        if (
            wrong
            and isinstance(error, KernelFailure)
            and not (measured and any(isinstance(o, KernelFailure) for o in measured[1]))
        ):
            others: list[SideOutcome] = ["the test failed on the last side"] * (len(self._sides) - 1)
            measured = self._describe(item, self.trial or parameter_of(item)), [*others, error]
        if measured and (wrong or report.passed):
            self._keep(item, *measured)
        elif isinstance(report.longrepr, tuple):
            lost = measured is not None and measured[1][0] == ALONE
            self._run.unmatched.append(Unmatched(self._name(item), report.longrepr[2].removeprefix("Skipped: "), lost))
        else:
            self._run.unmatched.append(
                Unmatched(self._name(item), "the test itself failed" if report.failed else "not timed")
            )
            self._run.problems += [f"{self._name(item)} is a broken test."] if report.failed else []
        return report

    @pytest.hookimpl(specname="pytest_sessionfinish")
    def pytest_save_the_sides(self, session: pytest.Session) -> None:
        if session.exitstatus != pytest.ExitCode.INTERRUPTED and not self._sides[0].kernel:
            self._run.unmatched += self._dropped_formats()
        for index, (saved, journal) in enumerate(self._saving):
            journal.status.complete = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            journal.write(saved.document, last=True)
            self._run.saved[index] = journal.saved()
            self._run.problems += journal.problems()

    def _dropped_formats(self) -> Iterator[Unmatched]:
        """Cases come from the checkout, so those of a format that its adapter no longer lists are never collected."""
        for spec, case in {benchmark.spec: benchmark.case for benchmark, _ in self._run.results}.items():
            with suppress(KernelFailure):
                base, new = (self.pool.library(Job(case, on_side(spec, s))) for s in (self._sides[0], self._sides[-1]))
                if isinstance(base, Library) and isinstance(new, Library):
                    dropped = [name for name in base.formats if name not in new.formats]
                    for name in (name for name in dropped if name in (self._given.formats or dropped)):
                        yield Unmatched(
                            f"{case.op}-{spec.name}-{name}", "the new side no longer takes the format", True
                        )

    def _keep(self, item: pytest.Item, benchmark: Benchmark, outcomes: list[SideOutcome]) -> None:
        self._run.results.append((benchmark, outcomes))
        timings = [each for each in outcomes if isinstance(each, Timing)]
        # A time is kept only with another that it can be compared with.
        template = self._bridge.template(item, timings[-1].group, timings[-1].row) if len(timings) > 1 else None
        for (saved, journal), outcome in zip(self._saving, outcomes, strict=False):
            if isinstance(outcome, KernelFailure):
                journal.status.failed.append(Failure(case_name(item.name), headline(outcome), file_of(item)))
            elif template and isinstance(outcome, Timing):
                saved.add(template, replace(outcome.row, test_file=file_of(item)), outcome.samples)
            journal.write(saved.document)

    def _name(self, item: pytest.Item) -> str:
        return qualified(case_name(item.name), file_of(item), {*map(case_name, self.repeated_names)})

    def _describe(self, item: pytest.Item, trial: Trial) -> Benchmark:
        spec = trial.spec and trial.spec.with_process(python=self._given.process.python, folder=None, environment=())
        return Benchmark(self._name(item), spec, trial.case, self._given, self._cases)
