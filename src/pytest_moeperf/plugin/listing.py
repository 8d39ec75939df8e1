"""Asking pytest which benchmarks a project has, for the commands that time them on other builds.

The tests are run, but `moe_benchmark` only notes the kernel and the case that it was given.
"""

import os
import sys
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from ..errors import BadInput, KernelFailure
from ..history.comparison import Unmatched
from ..history.journal import Destination
from ..history.runs import case_name, qualified
from ..history.sides import Side
from ..kernels.spec import KernelSpec
from ..ops import Case
from ..runner.trial import Trial
from .bridge import StockSession, benchmark_option
from .items import SESSION, file_of, is_timed, parameter_of
from .options import value_of
from .session import Session
from .settings import Settings, validate

CONFLICTS = ("moe_python", "moe_in_process", "moe_compare", "benchmark_disable", "benchmark_skip", "numprocesses")


@dataclass(frozen=True)
class Benchmark:
    name: str
    """The name in a comparison."""
    test_name: str
    test_file: str
    group: str | None
    spec: KernelSpec
    case: Case
    failure: KernelFailure | None
    """What the test's own checks found."""


@dataclass
class Listing:
    settings: Settings
    stock: StockSession
    destinations: list[Destination]
    """The files that the user's pytest arguments ask for."""
    benchmarks: list[Benchmark | Unmatched] = field(default_factory=list)
    broken: bool = False
    """A test failed for a reason of its own, or pytest did not run to its end."""


def on_side(spec: KernelSpec, side: Side) -> KernelSpec:
    if side.checkout is None:
        return spec.with_process(python=side.python)
    here = side.checkout.counterpart(Path.cwd())
    folder = here if here.is_dir() else side.checkout.worktree
    return spec.with_process(python=side.python, folder=folder, environment=(("PYTHONPATH", ""),))


def list_benchmarks(arguments: list[str], side: Side, command: str) -> Listing:
    """The project's own benchmarks, or else the suite's. Tests that run their kernel run it on `side`."""
    quiet, lister = ["-q", "--no-header", "-p", "no:cacheprovider"], _Lister(side, command)
    status = pytest.main([*quiet, *arguments], plugins=[lister])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED and not (lister.found_benchmarks or lister.named_tests):
        package = Path(__file__).parents[1]
        # An editable installation has the suite in its checkout.
        suite = package / "suite" if (package / "suite/perf").is_dir() else package.parents[1] / "tests"
        status = pytest.main([str(suite / "perf"), *quiet, *lister.configuration, *arguments], plugins=[lister])
    if status == pytest.ExitCode.INTERRUPTED and not lister.collection_failed:
        raise KeyboardInterrupt
    if lister.listing is None:
        raise BadInput("pytest could not list the benchmarks")
    # pytest has taken the tests' import paths away again, and the workers need them.
    sys.path[:] = lister.import_paths
    lister.listing.broken = status != pytest.ExitCode.OK
    return lister.listing


class _Lister:
    def __init__(self, side: Side, command: str) -> None:
        self._side, self._command = side, command
        self.listing: Listing | None = None
        self.found_benchmarks = self.collection_failed = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        for name in CONFLICTS:
            if value_of(config, name) if name.startswith("moe_") else config.getoption(name, None):
                option = f"--{name.replace('_', '-')}".replace("--numprocesses", "-n")
                source = option if config.getoption(name) else name
                raise pytest.UsageError(f"{source} cannot be used with {self._command}, which runs the kernels itself")
        self.configuration = ["-c", str(config.inipath or os.devnull), f"--rootdir={config.rootpath}"]
        self.named_tests = config.args_source == config.ArgsSource.ARGS

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        config, stock = session.config, StockSession(session.config)
        self.listing = Listing(validate(config), stock, stock.take_over_saving())
        # A known fault is judged later, since it may be a fault of one side only.
        specs = [on_side(spec, self._side) for spec in self.listing.settings.specs]
        settings = replace(self.listing.settings, specs=specs, faults=[])
        config.pluginmanager.register(_ListingSession(config, settings, self.listing), SESSION)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """A project's other tests may be slow to import."""
        other = collection_path.suffix == ".py" and b"moe_benchmark" not in collection_path.read_bytes()
        return True if other and not self.named_tests else None

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.collection_failed |= report.failed

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.found_benchmarks |= is_timed(item)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = filter(is_timed, items)
        self.import_paths = list(sys.path)
        if self._side.checkout:
            self._side.checkout.link_paths()


class _ListingSession(Session):
    def __init__(self, config: pytest.Config, settings: Settings, listing: Listing) -> None:
        super().__init__(config, settings)
        self._listing = listing
        self._given: dict[pytest.Item, Trial] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Nothing is saved from this run."""

    def benchmark(self, item: pytest.Item, trial: Trial) -> None:
        if trial.spec.process.in_process:
            pytest.skip("it times a function inside pytest, which has no other build; write an adapter")
        self._given[item] = trial

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_makereport")
    def pytest_note_benchmark(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "teardown" or (report.when == "setup" and report.passed):
            return report
        name = qualified(case_name(item.name), file_of(item), {*map(case_name, self.repeated_names)})
        error, job = call.excinfo and call.excinfo.value, self._given.get(item) or parameter_of(item)
        failure = error if report.failed and isinstance(error, KernelFailure) and job.spec else None
        if failure or (report.passed and item in self._given):
            group = benchmark_option(item, "group")
            self._listing.benchmarks.append(
                Benchmark(name, item.name, file_of(item), group, job.spec, job.case, failure)
            )
        elif isinstance(report.longrepr, tuple):
            self._listing.benchmarks.append(Unmatched(name, report.longrepr[2].removeprefix("Skipped: ")))
        else:
            self._listing.benchmarks.append(Unmatched(name, "the test itself failed" if report.failed else "not timed"))
        return report
