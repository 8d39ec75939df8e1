"""Which benchmarks a command is to run: those that the user names, the project's own, or else the suite's."""

import os
import re
import shlex
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from ..builds.checkout import ENVIRONMENT_MARK
from ..core.errors import BadInput
from ..core.outcome import Outcome
from .items import FOUND, is_timed
from .options import flag
from .settings import validate
from .suite_paths import suite_folder

CONFLICTS = ("moe_python", "moe_in_process", "moe_compare", "benchmark_disable", "benchmark_skip")
# pytest's tally would read like a verdict, before anything has been checked.
QUIET = ("-qq", "-p", "no:cacheprovider", "--benchmark-quiet", "-W", "ignore::pytest.PytestAssertRewriteWarning")
PAST_ERRORS = ("--continue-on-collection-errors", "--maxfail=0")
# These settings of a project are meant for its own tests.
FOR_THE_SUITE = ("python_files=test_*.py", "python_functions=test", "filterwarnings=", "required_plugins=")
# Importing a project's other tests may take minutes or end the process, so its files are first searched for these.
SIGNS_OF_A_BENCHMARK = re.compile(rb"\bmoe_(benchmark|cases)\b|\(moe_kernel\b")
NOT_SEARCHED = re.compile(r"\..*|node_modules|site-packages")


@dataclass(frozen=True)
class Search:
    command: str
    arguments: Sequence[str]
    in_suite: bool = False
    """The project has no benchmarks, so the suite's run unless the arguments name others."""


def locate_benchmarks(command: str, arguments: Sequence[str]) -> Search:
    """This only collects, and so needs no build. It refuses arguments that are wrong or that choose nothing."""
    collector = Collector(Search(command, arguments, in_suite=not _has_signs(Path.cwd())))
    collector.run("--collect-only")
    if not (collector.collected or collector.problems or collector.named_tests or collector.search.in_suite):
        collector = Collector(replace(collector.search, in_suite=True))
        collector.run("--collect-only")
    if collector.search.in_suite and not collector.named_tests:
        print("This project has no test that uses moe_benchmark, so the suite's benchmarks run.")
    if not collector.chosen:
        raise BadInput(" ".join(collector.problems) or "no benchmark matches these kernels, formats and arguments")
    return collector.search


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


class Collector:
    """A plugin that has pytest collect benchmarks for a command, and nothing else."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.collected: list[pytest.Item] = []
        self.problems: dict[str, Outcome] = {}
        self.chosen: int | None = None

    def run(self, *arguments: str) -> None:
        overrides = [f"--override-ini={each}" for each in FOR_THE_SUITE if self.search.in_suite]
        status = pytest.main([*QUIET, *PAST_ERRORS, *overrides, *arguments, *self.search.arguments], plugins=[self])
        if status == pytest.ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR) or self.chosen is None:
            raise BadInput("pytest refused its arguments or its configuration")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, args: list[str]
    ) -> Generator[None, None, None]:
        self.named_tests = bool(early_config.known_args_namespace.file_or_dir)
        if self.search.in_suite and not self.named_tests:
            early_config.known_args_namespace.noconftest = True
            if not any("--moe-" in each for each in early_config.getini("addopts")):
                args[:] = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *early_config.invocation_params.args]
            args.append(str(suite_folder("perf")))
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._config, settings, config.stash[FOUND] = config, validate(config), {}
        given = {flag(name): config.getoption(name) for name in CONFLICTS}
        given |= {name: config.getini(name) for name in CONFLICTS if name.startswith("moe_")}
        given |= {"--moe-emulate": settings.emulate, "-n": config.getoption("numprocesses", None)}
        if conflict := next((name for name, value in given.items() if value), None):
            command = self.search.command
            raise pytest.UsageError(f"{conflict} cannot be used with {command}, which runs the kernels itself")

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """A project's other tests may need what is not installed here. A folder fails if its conftest.py does."""
        report = yield
        matters = report.failed and (self.named_tests or _has_signs(self._config.rootpath / report.fspath))
        if matters:
            self.problems[f"{report.nodeid} could not be collected, so cases may be missing."] = Outcome.BROKEN
        # An error that matters is shown once, while the benchmarks are located.
        if report.failed and not (matters and self._config.option.collectonly):
            report.outcome, report.longrepr = "passed", None
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.collected += filter(is_timed, [item])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.chosen = sum(map(is_timed, session.items))
        if self._config.option.collectonly:
            # pytest would list them.
            session.items.clear()
