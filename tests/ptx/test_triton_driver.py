"""Triton's arguments and its autotuner. What does not say `only_emulated` holds on a real GPU too."""

import pytest
import torch

from pytest_moeperf import KernelFailure, ptx
from pytest_moeperf.emulation.ptx.gpu import GPU

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def scaled_copy(source, out, steps, factor, is_table: tl.constexpr = False, COUNT: tl.constexpr = 32):
    if is_table:
        source = tl.load(source).to(tl.pointer_type(tl.float32))
    place = tl.arange(0, COUNT)
    tl.store(out + place * steps[1], tl.load(source + place * steps[0]) * factor)


@triton.jit
def add_ones(out, COUNT: tl.constexpr):
    tl.static_assert(COUNT != 4)
    tl.atomic_add(out + tl.arange(0, COUNT), 1)


def tuned(*counts, **options):
    return triton.autotune([triton.Config({"COUNT": count}) for count in counts], key=[], **options)(add_ones)


@pytest.fixture
def source(use_gpu):
    use_gpu("h100")
    return torch.arange(64.0, device="cuda")


@pytest.fixture
def counts(use_gpu, monkeypatch):
    use_gpu("h100", only_emulated=True)
    monkeypatch.setattr(GPU, "choice", 0)
    monkeypatch.setattr(GPU, "tunings", [])
    return torch.zeros(2, dtype=torch.int32, device="cuda")


def test_tuples_floats_and_wrapped_tensors_are_passed(source):
    out = torch.zeros(32, device="cuda")
    scaled_copy[(1,)](triton.reinterpret(source.view(torch.int32), tl.float32), out, (2, 1), 0.5)
    assert out.tolist() == list(range(32))


def test_a_kernel_follows_a_table_of_pointers(source):
    out = torch.zeros(32, device="cuda")
    scaled_copy[(1,)](torch.tensor([source.data_ptr()], device="cuda"), out, (2, 1), 0.5, is_table=True)
    assert out.tolist() == list(range(32))


def test_an_argument_on_the_cpu_is_refused(source):
    with pytest.raises(ValueError, match=r"(?i)cpu"):
        scaled_copy[(1,)](source, torch.zeros(32), (2, 1), 0.5)


def test_each_choice_runs_another_of_the_configs_that_compile(counts):
    kernel, results = tuned(1, 4, 2, reset_to_zero=["out"]), []
    for GPU.choice in range(3):
        kernel[(1,)](counts.zero_())
        results.append(counts.tolist())
    assert results == [[1, 0], [1, 1], [1, 0]]
    assert [(tuning.kernel, tuning.config[:8], tuning.count) for tuning in GPU.tunings] == [
        ("add_ones", "COUNT: 1", 2),
        ("add_ones", "COUNT: 2", 2),
    ]


def test_tuning_spoils_an_output_that_is_not_reset_as_on_a_gpu(counts):
    tuned(1, 2)[(1,)](counts)
    assert counts.tolist() == [3, 1]


def test_a_fault_names_its_config(counts):
    with pytest.raises(KernelFailure, match=r"(?s)offset 8 of `out`.*add_ones ran with COUNT: 8"):
        tuned(2, 8)[(1,)](counts)


def test_clusters_are_refused_by_name(counts):
    with pytest.raises(ptx.NotEmulated, match="clusters"):
        add_ones[(1,)](counts, 2, num_ctas=2)
