"""The masked grouped GEMM against the reference. Masked-off input rows hold NaN, and only valid rows are judged."""

from functools import partial

import pytest

from pytest_moeperf import Model

cases = partial(pytest.mark.moe_cases, op="grouped_gemm", model=Model(4, 1, 384, 256), capacity=320)


@cases(tokens=[1, 140])
@cases(tokens=40, routing=["skewed", "skipped", "overloaded"])
@cases(sweep="standard", rows=[(127, 128, 129, 257), (0, 5, 0, 33)])
@cases(sweep="standard", model=Model(1, 1, 384, 256), tokens=40)
def test_group_sizes(moe_kernel):
    """Empty, skewed and full groups, and sizes around a tile."""
    moe_kernel.check()


@cases(tokens=24, weights=["zero_scales", "wide_scales", "random"])
@cases(sweep="standard", tokens=24, weights="extreme_codes", activations="flat")
@cases(sweep="standard", tokens=24, activations=["magnitudes", "outliers"])
@cases(sweep="standard", tokens=24, neighbour=True)
def test_scales_and_values(moe_kernel):
    moe_kernel.check()


@cases(model=Model(3, 1, 160, 136), tokens=24)  # both pad the tiles of scales
@cases(sweep="standard", model=Model(2, 1, 7168, 128), tokens=24)
# These 448 tiles are three for each multiprocessor of a B200, so that its blocks use their buffers again.
@cases(sweep="standard", model=Model(8, 1, 128, 7168), capacity=8, rows=[(8, 1, 5, 8, 3, 8, 7, 2)])
@cases(sweep="full", model=[Model(6, 1, 7168, 4096), Model(6, 1, 2048, 7168)], capacity=4096, tokens=512)
def test_widths(moe_kernel):
    moe_kernel.check()


@cases(sweep="standard", model=Model(2, 1, 256, 128), capacity=128, rows=[(128, 128)])  # FlashInfer issue 3103
@cases(sweep="standard", capacity=8, rows=[(6, 6, 6, 6)])  # FlashInfer issue 1632
@cases(sweep="standard", capacity=128, rows=[(128, 0, 0, 0), (0, 0, 0, 0)])  # FlashInfer pull 4046
@cases(sweep="standard", capacity=[8, 16, 32], tokens=6, routing="overloaded")  # DeepGEMM issue 268
# FlashInfer issue 1856: a second shape in one process, with idle experts. Tests share their worker.
@cases(sweep="standard", model=[Model(8, 1, 512, 256), Model(8, 1, 256, 512)], tokens=5, routing="skipped")
def test_public_reports(moe_kernel):
    moe_kernel.check()
