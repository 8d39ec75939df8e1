import inspect
from contextlib import suppress
from importlib import import_module

import pytest
import torch

from pytest_moeperf import Case, Model
from pytest_moeperf.hardware import SM100_FAMILY
from pytest_moeperf.kernels.flashinfer import Nvfp4, swizzle_scales

KERNELS = "flashinfer.gemm.kernels"


def case(groups, k, n, capacity):
    return Case(op="grouped_gemm", model=Model(groups, 1, k, n), format="nvfp4", tokens=6, capacity=capacity, draws=1)


@pytest.mark.parametrize(("rows", "blocks"), [(128, 4), (136, 10), (320, 24)])
def test_our_swizzle_equals_flashinfers(rows, blocks):
    from cutlass.cute.runtime import from_dlpack

    scales = torch.randint(1, 120, (3, rows, blocks), generator=torch.Generator().manual_seed(0)).byte()
    ours = swizzle_scales(scales)
    theirs = torch.zeros(3, -(-rows // 128), -(-blocks // 4), 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
    convert = import_module(f"{KERNELS}.grouped_gemm_masked_blackwell").cvt_sf_MKL_to_M32x4xrm_K4xrk_L
    convert(from_dlpack(scales.float().permute(1, 2, 0)), from_dlpack(theirs))
    assert torch.equal(ours.float(), theirs)
    assert ours.permute(5, 2, 4, 0, 1, 3).is_contiguous()


def test_the_call_binds(bound_call, monkeypatch):
    signature, calls = inspect.signature(Nvfp4().gemm()), []
    monkeypatch.setattr(Nvfp4, "gemm", lambda _: lambda *a, **k: calls.append(signature.bind(*a, **k).arguments))
    bound_call(Nvfp4, case(3, 160, 136, 320))()
    (call,) = calls
    assert (call["lhs"][0].shape, call["rhs"][0].shape, call["out"].shape) == (
        (320, 80, 3),
        (136, 80, 3),
        (320, 136, 3),
    )
    assert call["kwargs"].keys() == {"alpha", "alpha_dtype"}


class Compiled(Exception):
    pass


@pytest.fixture
def as_if_on(monkeypatch):
    """The public function runs for real, until the compiled kernel would be launched."""
    blackwell = import_module(f"{KERNELS}.grouped_gemm_masked_blackwell")
    compile_kernel = blackwell.get_cute_dsl_compiled_masked_gemm_kernel

    def compile_and_stop(**arguments):
        assert callable(compile_kernel(**arguments))
        raise Compiled(arguments)

    monkeypatch.setattr(blackwell, "get_cute_dsl_compiled_masked_gemm_kernel", compile_and_stop)
    monkeypatch.setattr(blackwell, "get_max_active_clusters", lambda _: 148)
    monkeypatch.setattr(blackwell.cutlass_torch, "current_stream", lambda: blackwell.cuda.CUstream(0))

    def pretend(capability):
        for module in (blackwell, import_module(f"{KERNELS}.grouped_gemm_masked_wrapper")):
            monkeypatch.setattr(module, "get_compute_capability", lambda _: capability, raising=False)
            monkeypatch.setattr(module, "get_num_sm", lambda _: 148, raising=False)

    return pretend


@pytest.mark.parametrize(
    "shape", [(2, 7168, 4096, 4096), (2, 2048, 7168, 4096), (1, 384, 256, 320), (3, 160, 136, 320), (4, 384, 256, 8)]
)
def test_the_real_kernel_compiles_for_sm_100a_from_our_call(bound_call, as_if_on, shape):
    as_if_on((10, 0))
    with pytest.raises(Compiled) as stopped:
        bound_call(Nvfp4, case(*shape))()
    (arguments,) = stopped.value.args
    assert tuple(arguments[name] for name in "lknm") == shape
    assert [arguments[f"{name}_dtype"].__name__ for name in ("ab", "sf", "c", "alpha")] == [
        "Float4E2M1FN",
        "Float8E4M3FN",
        "BFloat16",
        "Float32",
    ]


def test_our_gate_accepts_exactly_the_architectures_that_the_kernel_does(bound_call, as_if_on, monkeypatch):
    call, accepted = bound_call(Nvfp4, case(2, 128, 128, 128)), []
    for module, name in (("blackwell", "sm100"), ("rubin", "sm107")):
        monkeypatch.setattr(f"{KERNELS}.grouped_gemm_masked_{module}._grouped_gemm_nt_masked_{name}", lambda **_: None)
    for capability in [(major, minor) for major in range(8, 13) for minor in range(10)]:
        as_if_on(capability)
        with suppress(ValueError):
            call()
            accepted.append(capability)
    assert tuple(accepted) == SM100_FAMILY
