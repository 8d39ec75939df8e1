"""Which benchmarks a command is to run: those that the user names, the project's own, or else the suite's."""

import os
import re
import shlex
import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from ..builds.checkout import ENVIRONMENT_MARK
from ..core.errors import BadInput
from ..core.hardware import cpu_name
from ..core.outcome import Outcome
from ..core.report import Finding
from ..kernels.spec import KernelSpec
from ..measure.job import Job
from ..measure.options import SWEEP
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..plugin.bridge import BenchmarkBridge, Document, as_json
from ..plugin.items import is_timed, parameter_of
from ..plugin.options import flag, listed, values_of
from ..plugin.saving import selection_of
from ..plugin.settings import validate
from ..plugin.suite_paths import suite_folder
from ..runs.journal import Destination
from ..runs.saved import Selection
from .process import PytestRunner

NO_GPU = (
    "these kernels need a GPU, and this machine has none that they can use. "
    "To check them and compare their counts on the emulator, add --moe-emulate=cuda after the --"
)
CONFLICTS = ("moe_python", "moe_in_process", "moe_compare", "benchmark_disable", "benchmark_skip")
EVERY_BENCHMARK = ("--benchmark-only", "--continue-on-collection-errors", "--maxfail=0")
# These settings of a project are meant for its own tests.
FOR_THE_SUITE = ("python_files=test_*.py", "python_functions=test", "filterwarnings=", "required_plugins=")
# Importing a project's other tests may take minutes or end the process, so its files are first searched for these.
SIGNS_OF_A_BENCHMARK = re.compile(rb"\bmoe_(benchmark|cases)\b|\(moe_kernel\b")
NOT_SEARCHED = re.compile(r"\..*|node_modules|site-packages")


@dataclass(frozen=True)
class Search:
    command: str
    arguments: Sequence[str]
    in_suite: bool
    """The project has no benchmarks, so the suite's run unless the arguments name others."""

    @property
    def for_pytest(self) -> list[str]:
        overrides = [f"--override-ini={setting}" for setting in FOR_THE_SUITE] if self.in_suite else []
        return [*overrides, *self.arguments, *EVERY_BENCHMARK]


@dataclass(frozen=True)
class Collection:
    search: Search
    settings: Settings
    jobs: Sequence[Job]
    sweep: str
    """The accuracy sweep is the quick one, unless the user named another."""
    required: Sequence[str]
    """The values of --moe-require."""
    findings: Sequence[Finding]
    """One for each file that may have benchmarks and could not be collected."""
    empty_run: Document
    runs_folder: Path | None
    destinations: Sequence[Destination]
    """The files that pytest's options ask for."""
    selection: Selection
    cpu: str
    """Its name takes a second to find out, and the run has done so."""


def collect_benchmarks(command: str, arguments: Sequence[str], runner: PytestRunner, pool: WorkerPool) -> Collection:
    """This needs no build. It refuses arguments that are wrong or that choose nothing."""

    def collect(search: Search) -> _Collector:
        return runner.run(["--collect-only", *search.for_pytest], _Collector(search), pool)

    collector = collect(Search(command, arguments, in_suite=not _has_signs(Path.cwd())))
    if not (collector.found_any or collector.errors or collector.user_named_tests or collector.search.in_suite):
        collector = collect(replace(collector.search, in_suite=True))
    for error in collector.errors.values():
        print(error, file=sys.stderr)
    if collector.lacks_a_gpu:
        raise BadInput(NO_GPU)
    if collector.search.in_suite and not collector.user_named_tests:
        print("This project has no test that uses moe_benchmark, so the suite's benchmarks run.", file=sys.stderr)
    if collector.collection is None:
        causes = " ".join(finding.message for finding in collector.findings)
        raise BadInput(causes or "no benchmark matches these kernels, formats and arguments")
    return collector.collection


def _lacks_a_gpu(spec: KernelSpec) -> bool:
    needs = spec.adapter.hardware
    if needs is None or needs.marker == "amx" or spec.process.is_counted:
        return False
    return spec.is_never_timed or bool(needs.obstacle())


def _has_signs(path: Path) -> bool:
    if path.is_file():
        return (
            path.suffix == ".py" and os.access(path, os.R_OK) and bool(SIGNS_OF_A_BENCHMARK.search(path.read_bytes()))
        )
    for folder, inner, files in os.walk(path):
        inner[:] = [name for name in inner if _is_searched(Path(folder, name))]
        if any(_has_signs(Path(folder, name)) for name in files if name.endswith(".py")):
            return True
    return False


def _is_searched(folder: Path) -> bool:
    return not (NOT_SEARCHED.fullmatch(folder.name) or os.access(folder / ENVIRONMENT_MARK, os.F_OK))


class SearchPlugin:
    """It points pytest at the suite, where the search says so."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.user_named_tests = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, args: list[str]
    ) -> Generator[None, None, None]:
        self.user_named_tests = bool(early_config.known_args_namespace.file_or_dir)
        if self.search.in_suite and not self.user_named_tests:
            early_config.known_args_namespace.noconftest = True
            if not any("--moe-" in option for option in early_config.getini("addopts")):
                args[:] = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *early_config.invocation_params.args]
            args.append(str(suite_folder("perf")))
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        """A project may choose how xdist distributes its tests, at which pytest-benchmark would turn itself off."""
        if config.pluginmanager.has_plugin("xdist") and not config.option.numprocesses:
            config.option.dist = "no"


class _Collector(SearchPlugin):
    def __init__(self, search: Search) -> None:
        super().__init__(search)
        self.found_any = False
        """The project has benchmarks, even if the arguments choose none."""
        self.errors: dict[str, str] = {}
        """By node id, the tracebacks of what could not be collected."""
        self.collection: Collection | None = None
        self.lacks_a_gpu = False

    @property
    def findings(self) -> list[Finding]:
        message = "{} could not be collected, so cases may be missing."
        return [Finding(Outcome.BROKEN, message.format(node_id)) for node_id in self.errors]

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        given = {flag(name): config.getoption(name) for name in CONFLICTS}
        given |= {name: config.getini(name) for name in CONFLICTS if name.startswith("moe_")}
        given |= {"--moe-emulate=amx": "amx" in validate(config).emulate, "-n": config.getoption("numprocesses", None)}
        for option, value in given.items():
            if value:
                command = self.search.command
                raise pytest.UsageError(f"{option} cannot be used with {command}, which runs the kernels itself")

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """A project's other tests may need what is not installed here. A folder fails if its conftest.py does."""
        report = yield
        if report.failed and (self.user_named_tests or _has_signs(collector.path)):
            self.errors[report.nodeid] = report.longreprtext
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        self.found_any = any(map(is_timed, items))
        yield
        chosen = [item for item in items if is_timed(item)]
        specs = [parameter_of(item).spec for item in chosen] or validate(config).specs
        self.lacks_a_gpu = all(map(_lacks_a_gpu, specs))
        if chosen:
            self.collection = self._collection(config, chosen)

    def _collection(self, config: pytest.Config, chosen: list[pytest.Item]) -> Collection:
        bridge = BenchmarkBridge(config)
        return Collection(
            search=self.search,
            settings=validate(config),
            jobs=[parameter_of(item) for item in chosen],
            sweep=values_of(config).with_default(SWEEP, "quick").one(SWEEP),
            required=listed(config, "moe_require"),
            findings=self.findings,
            empty_run=as_json(bridge.document()),
            runs_folder=bridge.runs_folder,
            destinations=bridge.take_over_saving(),
            selection=selection_of(config, chosen),
            cpu=cpu_name(),
        )
