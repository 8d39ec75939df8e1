"""The whole diagnosis of each planted bug, which takes seconds."""

import planted_bugs
import pytest
from one_kernel import CASE, diagnosed


@pytest.mark.parametrize("name", planted_bugs.PLANTED)
def test_a_planted_bug_is_named(name):
    cause, right = diagnosed(getattr(planted_bugs, name), CASE), planted_bugs.PLANTED[name]
    assert cause is None if right is None else right in (cause or "")
