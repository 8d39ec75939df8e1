"""Weights that a kernel quantizes again, slice by slice."""

import numpy as np
import torch

from pytest_moeperf.formats import get_format


def test_a_slice_without_the_rows_peak_gets_its_own_scale():
    weights = get_format("int4_absmax")
    encoded = weights.quantize(torch.tensor([[7.0, 1, 0, 0, 0, 0, 0, 0, 2, 1, -1, 0, 0, 0, 0, 0]]))
    (first, _), (second, _) = weights.loaded_in_slices(encoded, 2)
    assert first[0, :2].tolist() == [7, 1]
    # 1 is three and a half steps of 2/7, and the tie goes away from zero.
    np.testing.assert_allclose(second[0, :3], [2, 8 / 7, -8 / 7], rtol=1e-6)
