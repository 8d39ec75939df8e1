"""Routing for a reduced layer, whose experts each get the load that the model's own would get.

A reduced layer has 1/f of the model's top-k and does 1/f of its work, so its time is multiplied by f. It needs only as
many experts as one call can reach.
"""

import numpy as np


def reduced_ids(model_ids: np.ndarray, experts: int, scale: int, rng: np.random.Generator) -> np.ndarray:
    """Turn the model's ids, [tokens, top_k], into ids among `experts`, [tokens, top_k / scale]."""
    tokens, top_k = len(model_ids), model_ids.shape[1] // scale
    if not tokens:
        return model_ids[:, :top_k]
    loads = _scaled_loads(np.sort(np.unique(model_ids, return_counts=True)[1])[::-1], scale, tokens)
    slots = rng.choice(experts, len(loads), replace=False).repeat(loads)
    # No load exceeds the token count, so filling column by column never gives a token the same expert twice.
    return rng.permuted(rng.permutation(slots.reshape(top_k, tokens).T), axis=1)


def _scaled_loads(loads: np.ndarray, scale: int, tokens: int) -> np.ndarray:
    """Each run of `scale` experts, in order of load, becomes one expert with their mean load."""
    slots = int(loads.sum()) // scale
    count = max(round(len(loads) / scale), slots // tokens)
    running_total = np.interp(np.linspace(0, len(loads), count + 1), range(len(loads) + 1), [0, *loads.cumsum()])
    wanted = np.diff(running_total) / scale
    given: np.ndarray = np.floor(wanted + 1e-9).clip(1, tokens).astype(np.int64)
    # Whole numbers leave a few slots over or short. They go to the experts that are furthest from their share.
    while step := int(np.sign(slots - given.sum())):
        movable = (given + step >= 1) & (given + step <= tokens)
        given[np.where(movable, step * (wanted - given), -np.inf).argmax()] += step
    return given
