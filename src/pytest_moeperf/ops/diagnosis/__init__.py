"""Where a layer's wrong result comes from. A cause is named only if it reproduces what the kernel gave."""

import torch

from ..base import Wrong
from ..weights import LayerWeights
from .fitting import fitted_cause
from .plain_layer import Calls
from .suspects import suspected_cause


def explain(weights: LayerWeights, wrong: Wrong, noise: float) -> str | None:
    """`noise` is the relative error that the kernel's arithmetic typically makes."""
    calls = Calls.of(wrong.batches, wrong.outputs)
    if not len(calls.x) or not calls.got.isfinite().all():
        return None
    with torch.no_grad():
        return suspected_cause(weights, calls, noise) or fitted_cause(weights, wrong, calls, noise)
