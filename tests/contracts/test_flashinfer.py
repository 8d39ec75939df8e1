from contextlib import suppress
from importlib import import_module

from pytest_moeperf import Case, Model
from pytest_moeperf.adapters.flashinfer import Nvfp4
from pytest_moeperf.core.hardware import SM100_FAMILY

KERNELS = "flashinfer.gemm.kernels"


def test_our_gate_accepts_exactly_the_architectures_that_the_kernel_does(bound_call, monkeypatch):
    case = Case(op="grouped_gemm", model=Model(2, 1, 128, 128), format="nvfp4", tokens=6, capacity=128, draws=1)
    call, accepted, wrapper = bound_call(Nvfp4, case), [], import_module(f"{KERNELS}.grouped_gemm_masked_wrapper")
    monkeypatch.setattr(wrapper, "get_num_sm", lambda _: 148)
    for module, name in (("blackwell", "sm100"), ("rubin", "sm107")):
        monkeypatch.setattr(f"{KERNELS}.grouped_gemm_masked_{module}._grouped_gemm_nt_masked_{name}", lambda **_: None)
    for capability in [(major, minor) for major in range(8, 13) for minor in range(10)]:
        monkeypatch.setattr(wrapper, "get_compute_capability", lambda _, capability=capability: capability)
        with suppress(ValueError):
            call()
            accepted.append(capability)
    assert tuple(accepted) == SM100_FAMILY
