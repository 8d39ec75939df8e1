"""--moe-emulate=cuda, as a user meets it. tests/ptx checks the emulator itself, and tests/correctness real kernels."""

import pytest
from checking import run_inline

from pytest_moeperf.core.hardware import why_unusable

pytestmark = pytest.mark.skipif(not why_unusable("sm100"), reason="this machine has the card, so nothing is emulated")
TESTS = """
import pytest
from pytest_moeperf import Model
pytestmark = pytest.mark.moe_cases(model=Model(4, 2, 64, 64), tokens=8)

def test_check(moe_kernel):
    moe_kernel.check()

def test_time(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
"""


@pytest.fixture
def run_on(pytester):
    pytester.makepyfile(test_it=TESTS)

    def run(names, *options):
        return run_inline(pytester, *(f"--moe-kernel=card_kernels:{name}" for name in names.split()), *options)

    return run


def test_each_outcome_is_labelled_and_nothing_is_timed(run_on):
    result = run_on("Right Overruns Novel Compiled Absent", "--moe-emulate=amx,cuda")
    result.assert_outcomes(passed=1, failed=2, skipped=7)
    for line in (
        "moeperf: *, cuda (emulated)",
        "layer * card.right * sm_90 (emulated) *",
        "card.overruns on *: * is outside the GPU's tensors, at offset 1024 of `*`, which has 1024 *",
        "2 x card.novel: cannot emulate CUDA: the emulator does not know the instruction at `novel.u32`",
        "2 x card.compiled: cannot emulate CUDA: it needs torch's own CUDA operators*",
        "2 x card.absent: no_such_library is not installed",
        "1 x card.right: checked, but not timed: * is emulated*",
    ):
        result.stdout.fnmatch_lines([line])


@pytest.mark.parametrize(
    ("names", "required", "status"), [("Right", "sm100", 1), ("Right", "card.*", 0), ("Right Novel", "card.*", 1)]
)
def test_emulation_meets_a_required_kernel_but_never_required_hardware(run_on, names, required, status):
    assert run_on(names, "--moe-emulate=cuda", f"--moe-require={required}", "-k", "check").ret == status


def test_without_the_option_only_a_kernel_that_falls_back_is_emulated(run_on):
    result = run_on("Right FallsBack")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines(["layer * card.falls_back * sm_90 (emulated) *"])
    result.stdout.fnmatch_lines(["2 x card.right: needs sm100: *; pytest --moe-emulate=cuda checks it on a CPU"])
    # None of these kernels has tile code.
    assert "--moe-emulate=amx" not in result.stdout.str()
