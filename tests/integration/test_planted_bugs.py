"""The whole diagnosis of each planted bug, which takes seconds."""

import planted_bugs
import pytest
from one_kernel import CASE, diagnosed


@pytest.mark.parametrize("name", planted_bugs.PLANTED)
def test_a_planted_bug_is_named(name):
    assert planted_bugs.PLANTED[name] in diagnosed(getattr(planted_bugs, name), CASE)
