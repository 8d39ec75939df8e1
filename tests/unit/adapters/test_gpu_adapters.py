"""The logic of the GPU adapters. It says nothing about how any kernel behaves on a real card."""

import pytest
import torch

from pytest_moeperf import Case, Model
from pytest_moeperf.adapters.flashinfer import swizzle_scales
from pytest_moeperf.adapters.torch import RoutedFp8
from pytest_moeperf.adapters.vllm import triton as vllm_triton
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.ops import operation_of


def test_swizzled_scales_lie_where_the_hardware_reads_them():
    scales = torch.randint(1, 120, (2, 130, 6), generator=torch.Generator().manual_seed(0)).byte()
    stored = swizzle_scales(scales).permute(5, 2, 4, 0, 1, 3)
    row, block = torch.arange(130)[:, None], torch.arange(6)
    offsets = (row // 128 * 2 + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    assert stored.is_contiguous()
    assert torch.equal(stored.flatten(1)[:, offsets], scales)


def test_torch_accepts_the_shapes_and_strides_of_the_fp8_product():
    case = Case(op="routed_gemm", format="fp8_channel")
    kernel = RoutedFp8()
    kernel.device = "meta"
    kernel.load(operation_of(case).weights(case, lambda _: None))
    rows, ends = torch.empty(48, 384, dtype=torch.bfloat16), torch.empty(9, dtype=torch.int32)
    assert kernel.matmul(rows.to("meta"), ends.to("meta")).shape == (48, 256)


@pytest.mark.parametrize("operation", ["layer", "routed_gemm"])
def test_torchs_grouped_products_refuse_1024_groups_only_on_a_gpu(operation):
    (spec,) = (each for each in select(["torch.grouped_mm"]) if each.adapter.operation == operation)

    def is_refused(device, experts):
        (kernel := spec.adapter()).device = device
        return bool(kernel.unsupported(Case(op=operation, model=Model(experts, 2, 32, 32), format="bf16")))

    assert [is_refused("cuda", 1023), is_refused("cuda", 1024), is_refused("cpu", 1024)] == [False, True, False]


def test_vllm_declares_the_partial_sums_of_its_cuda_kernel_for_few_slots(monkeypatch):
    monkeypatch.setattr(vllm_triton, "why_unusable", lambda _: None)
    cases = [Case(model=Model(8, 2, 1024, 256), format="int4", tokens=tokens) for tokens in (24, 25)]
    assert [vllm_triton.Layer.arithmetic_for(case).partial_sums for case in cases] == [8, 1]
