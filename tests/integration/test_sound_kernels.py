"""The originals of the faulty kernels raise no false alarm."""

from faulty_kernels import SOUND


def test_the_standard_sweep_passes_every_sound_kernel(run, correctness):
    kernels = [f"--moe-kernel=faulty_kernels:{adapter.__name__}" for adapter in SOUND]
    result = run(correctness, "-q", "-rp", "-k", "not generated and not test_soak", *kernels)
    assert result.ret == 0
    passed = "\n".join(line for line in result.outlines if line.startswith("PASSED"))
    assert [adapter.name for adapter in SOUND if passed.count(f"-{adapter.name}-") < 5] == []
