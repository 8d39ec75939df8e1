"""The pytest plugin. Every pytest run imports this, so anything heavy is imported where it is first needed."""

from collections.abc import Generator
from typing import Any

import pytest

from ..errors import KernelFailure
from . import options
from .fixtures import moe_batch, moe_benchmark, moe_case, moe_kernel, moe_reference, moe_twin, moe_weights
from .state import HARDWARE_MARKERS, RECORD, TALLY, Tally, is_ours, is_timed, lab_session, started_session

__all__ = ["moe_batch", "moe_benchmark", "moe_case", "moe_kernel", "moe_reference", "moe_twin", "moe_weights"]


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "amx(fallback=False): needs Intel AMX; with fallback, also runs on a CPU with that flag, or anywhere if True",
        "cuda: needs an NVIDIA GPU",
        "sm100: needs an SM100, SM103 or SM107 GPU",
        "moe_cases(sweep='quick', **fields): run on every combination of these Case fields, from that sweep up",
    ):
        config.addinivalue_line("markers", line)
    config.pluginmanager.register(Tally(config), TALLY)
    if options.any_given(config) and not config.option.help:
        from .settings import validate

        validate(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "moe_case" in metafunc.fixturenames:
        from .parametrize import parametrize

        parametrize(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if session := started_session(config):
        from .parametrize import drop_placeholders

        session.without_cases = drop_placeholders(items)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if not session.config.option.collectonly and any(map(is_timed, session.items)):
        from .keeping import start_keeping

        start_keeping(session.config)


def pytest_report_collectionfinish(config: pytest.Config, items: list[pytest.Item]) -> list[str]:
    session = started_session(config)
    if not session or config.option.collectonly or config.option.no_header:
        return []
    from .header import header

    return header(session, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if any(marker.name == "skip" for marker in item.iter_markers()):
        # A gate must learn that its benchmarks were skipped.
        if is_timed(item):
            item.stash[RECORD] = {"hardware": [], "timed": item.name}
        return
    if is_ours(item) or any(marker.name in HARDWARE_MARKERS for marker in item.iter_markers()):
        from .gates import gate

        gate(item)
    if is_ours(item):
        lab_session(item.config).begin(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    try:
        yield
    except KernelFailure:
        if is_ours(item):
            lab_session(item.config).excuse_known_fault(item)
        raise
    if is_ours(item):
        lab_session(item.config).publish_timing(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if RECORD in item.stash and (report.when == "call" or (report.when == "setup" and not report.passed)):
        if is_ours(item):
            lab_session(item.config).complete(item, call, report)
        # An attribute of the report, because that is what xdist carries to the controller.
        report.moeperf = item.stash[RECORD]  # type: ignore[attr-defined]
    return report


def pytest_unconfigure(config: pytest.Config) -> None:
    if session := started_session(config):
        session.lab.close()


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_benchmark_compare_machine_info(
    benchmarksession: Any, machine_info: dict[str, Any], compared_benchmark: dict[str, Any]
) -> None:
    if "moeperf" in compared_benchmark["machine_info"]:
        from .bridge import compare_machines

        compare_machines(benchmarksession, machine_info, compared_benchmark)
