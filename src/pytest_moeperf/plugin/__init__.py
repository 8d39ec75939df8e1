"""The pytest plugin. Every pytest run imports this, so anything heavy is imported where it is first needed."""

from collections.abc import Generator
from typing import Any

import pytest

from ..core.imports import importing_torch
from ..core.markers import HARDWARE
from . import hooks, options
from .collector import ResultCollector
from .fixtures import moe_batch, moe_benchmark, moe_case, moe_kernel, moe_reference, moe_twin, moe_weights
from .gpu_start import gpu_for_conftests, start_gpu
from .items import SESSION, is_ours
from .old_json import claim_json
from .suite_paths import with_suite_folders

__all__ = ["moe_batch", "moe_benchmark", "moe_case", "moe_kernel", "moe_reference", "moe_twin", "moe_weights"]


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None, None, None]:
    args[:] = with_suite_folders(args)
    with gpu_for_conftests(early_config):
        yield


def pytest_configure(config: pytest.Config) -> None:
    cases = "moe_cases(sweep='quick', **fields): run on every combination of these Case fields, from that sweep up"
    for line in (*HARDWARE.values(), cases):
        config.addinivalue_line("markers", line)
    config.pluginmanager.register(ResultCollector(config))
    if config.option.help:
        return
    if options.any_given(config) or any(map(config.getoption, options.SWITCHES)):
        claim_json(config)
    start_gpu(config)
    if options.any_given(config):
        with importing_torch():
            from .settings import validate

        validate(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "moe_case" in metafunc.fixturenames:
        with importing_torch():
            from .parametrize import parametrize
            from .session import session_of

        parametrize(metafunc, session_of(metafunc.config).settings)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    # xdist's workers save nothing, and cannot report bad usage.
    if config.pluginmanager.has_plugin(SESSION) and not hasattr(config, "workerinput"):
        try:
            claim_json(config)
        except pytest.UsageError:
            # pytest would still print the header, which loads the library of every test.
            items.clear()
            raise


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if is_ours(item) or any(marker.name in HARDWARE for marker in item.iter_markers()):
        from .requirements import skip_without_hardware

        skip_without_hardware(item)


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_benchmark_compare_machine_info(config: pytest.Config, machine_info: Any, compared_benchmark: Any) -> None:
    if "moeperf" in compared_benchmark["machine_info"]:
        from .bridge import adopt_baseline

        adopt_baseline(config, compared_benchmark)
        # pytest-benchmark would otherwise print both machines whole, even if only the host name differs.
        compared_benchmark["machine_info"] = machine_info
