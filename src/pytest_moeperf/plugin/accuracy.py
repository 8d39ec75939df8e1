"""Running the quick accuracy sweep on one build, for a command. The timed shapes alone miss most faults."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pytest

from ..errors import BadInput
from ..history.sides import Side
from ..kernels.spec import KernelSpec
from ..models.model import Model
from ..runner.sweeps import Scope
from .items import SESSION
from .on_sides import on_side, suite_folder
from .record import read_records
from .session import Session
from .settings import Settings


def accuracy_failures(
    specs: Sequence[KernelSpec], side: Side, settings: Settings, models: tuple[Model, ...] = ()
) -> dict[str, tuple[str, str]]:
    """For each kernel that fails, its first failing test and the reason. Known faults do not count.

    The sweep has its own shapes, unless models are given.
    """
    on_the_side, scope = [on_side(spec, side) for spec in specs], Scope("quick", settings.scope.seed, models)
    plugin = _Sweep(replace(settings, specs=on_the_side, scope=scope, baseline="", diagnoses=False))
    folder = suite_folder("correctness")
    options = [
        "-q",
        "--no-header",
        "--no-summary",
        "-c",
        os.devnull,
        f"--rootdir={folder}",
        "--noconftest",
        "-o",
        "addopts=",
    ]
    options += ["--import-mode=importlib", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
    # Hypothesis would write into the user's folder.
    options += [f"--ignore={folder / 'test_generated.py'}", "-p", "no:hypothesispytest"]
    status = pytest.main([str(folder), *options], plugins=[plugin])
    if status == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
        raise BadInput("the accuracy sweep could not be run; `ab` and `bisect` leave it out with --no-accuracy")
    return plugin.failures


@dataclass(eq=False)
class _Sweep:
    settings: Settings
    failures: dict[str, tuple[str, str]] = field(default_factory=dict)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        session.config.pluginmanager.register(Session(session.config, self.settings), SESSION)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for record in read_records([report.moeperf] if hasattr(report, "moeperf") else []):
            if record.wrong:
                self.failures.setdefault(record.kernel, (report.nodeid.partition("::")[2], record.wrong))
