"""The kernel library. It knows nothing of pytest-moeperf."""

import numpy as np

__version__ = "1.0"


def decode_int4(packed: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """int32 [E, N, K/8] and float32 [E, N, groups] to float32 [E, N, K]."""
    pairs = packed.view(np.uint8)
    codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*scales.shape, -1)
    values: np.ndarray = (codes - np.float32(8)) * scales[..., None]
    return values.reshape(*scales.shape[:2], -1)


def layer(x: np.ndarray, ids: np.ndarray, weights: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    gate, up, down = matrices
    out = np.zeros_like(x)
    for expert in np.unique(ids):
        tokens, slots = np.nonzero(ids == expert)
        gated = x[tokens] @ gate[expert].T
        hidden = gated * (1 + np.tanh(gated / 2)) / 2 * (x[tokens] @ up[expert].T)
        np.add.at(out, tokens, hidden @ down[expert].T * weights[tokens, slots, None])
    return out
