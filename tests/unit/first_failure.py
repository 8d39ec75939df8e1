"""A plugin that stops testing each kernel at its first failure, and writes down the outcomes."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

failures = {}
passes = Counter()


def kernel_of(nodeid):
    return re.search(r"\[\w+-([\w.]+)-", nodeid)[1]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if kernel_of(item.nodeid) in failures:
        pytest.skip("it has failed already")


def pytest_runtest_logreport(report):
    passes[kernel_of(report.nodeid)] += report.when == "call" and report.passed
    if report.failed:
        failures[kernel_of(report.nodeid)] = {"test": report.nodeid, "message": report.longreprtext}


def pytest_sessionfinish():
    Path("failures.json").write_text(json.dumps(failures))
    Path("passes.json").write_text(json.dumps(passes))
