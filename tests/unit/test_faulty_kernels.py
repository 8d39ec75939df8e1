"""The tester, tested."""

import json

import pytest
from faulty_kernels import FAULTY, SOUND

# One run of them all would leave the other core idle for minutes.
PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_the_standard_sweep_rejects_every_faulty_kernel_and_no_sound_one(run, pytester, correctness, part):
    faulty, sound = FAULTY[part::PARTS], SOUND[part::PARTS]
    kernels = [f"--moe-kernel=faulty_kernels:{adapter.__name__}" for adapter in (*faulty, *sound)]
    # The generated cases change with the Hypothesis release, so no catch may depend on them.
    run(correctness, "-p", "first_failure", "-q", "--tb=no", "-k", "not generated", *kernels)
    failures = json.loads((pytester.path / "failures.json").read_text())
    passes = json.loads((pytester.path / "passes.json").read_text())

    assert len(FAULTY) >= 104
    assert [adapter.name for adapter in sound if passes.get(adapter.name, 0) < 5] == []
    assert sorted(failures) == sorted(adapter.name for adapter in faulty)
    # A mistake in a faulty kernel's own code, or in ours, would prove nothing.
    assert [name for name, failure in failures.items() if "adapter raised" in failure["message"]] == []
    assert [name for name, failure in failures.items() if not failure["message"].startswith(f"{name} on ")] == []
    # Under --tb=no nobody would read a cause, so no time goes to finding one.
    assert [name for name, failure in failures.items() if "Cause:" in failure["message"]] == []
