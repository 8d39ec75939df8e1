"""What ggml's adapters declare."""

from contextlib import closing

import pytest
from checking import checked, job_for

from pytest_moeperf import Arithmetic, Case, KernelFailure
from pytest_moeperf.adapters.ggml.library import BASE, folder
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.measure.pool import WorkerPool


class Undeclared(select(["ggml.mul_mat_id"])[0].adapter):
    name = "undeclared.scales"

    @classmethod
    def arithmetic_for(cls, case):
        return Arithmetic(activations="int8", group=32, intermediates="fp32")


@pytest.mark.skipif(not (folder() / BASE).exists(), reason="needs a build of ggml")
def test_fp16_activation_scales_must_be_declared():
    case = Case(format="q8_0", tokens=24, activations="magnitudes")
    with closing(WorkerPool()) as pool:
        assert checked(job_for("ggml.mul_mat_id", case), pool)
        with pytest.raises(KernelFailure, match=r"undeclared\.scales on .*: wrong result"):
            checked(job_for(Undeclared, case), pool)
