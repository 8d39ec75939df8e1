"""The accuracy suite runs in groups of tests that share weights, and each group's inputs are made during the last."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise

import pytest

from ..core.text import grouped
from ..measure.input_cache import InputCache
from ..measure.job import Job
from .items import is_ours, is_timed, parameter_of
from .suite_paths import is_in_suite


def sharing_weights(items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """Within each file of the accuracy suite, tests with the same weights run together, and then kernel by kernel.

    The weights are thus made, decoded and loaded once for the file. Other tests keep their order.
    """
    ordered = []
    for path, same_file in groupby(items, lambda item: item.path):
        tests = list(same_file)
        if not is_in_suite(path) or not all(is_ours(test) and not is_timed(test) for test in tests):
            ordered += tests
            continue
        for same_weights in grouped(tests, _weights_of).values():
            for same_kernel in grouped(same_weights, lambda test: parameter_of(test).spec).values():
                ordered += same_kernel
    return ordered


class Lookahead:
    """A pytest plugin. As a group of tests begins, it has the next group's weights and references made."""

    def __init__(self, checks: Mapping[pytest.Item, Job], inputs: InputCache) -> None:
        # A kernel in this process may change the floating-point mode, which a new thread would inherit.
        tests = [item for item, job in checks.items() if is_in_suite(item.path) and not job.spec.process.in_process]
        groups = [list(group) for _, group in groupby(tests, _weights_of)]
        self._following = {group[0]: following for group, following in pairwise(groups)}
        self._inputs = inputs

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if following := self._following.get(item):
            # A test that takes the batch makes batches of its own from it, whose references cannot be foreseen.
            jobs = [parameter_of(test) for test in following if "moe_batch" not in getattr(test, "fixturenames", ())]
            references = [(job.case, job.spec.adapter.arithmetic_for(job.case)) for job in jobs]
            self._inputs.make_ahead(parameter_of(following[0]).case, references)


def _weights_of(test: pytest.Item) -> object:
    return parameter_of(test).case.weights_key
