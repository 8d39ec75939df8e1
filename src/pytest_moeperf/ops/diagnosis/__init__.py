"""Where a layer's wrong result comes from. A cause is named only if it reproduces what the kernel gave."""

import torch

from ..base import Wrong
from ..case import Case
from ..emulation import Emulation
from ..weights import LayerWeights
from .fitting import fitted_cause
from .plain_layer import Calls
from .suspects import suspected_cause


def explain(case: Case, weights: LayerWeights, wrong: Wrong) -> str | None:
    calls = Calls.of(wrong.batches, wrong.outputs)
    if not len(calls.x) or not calls.got.isfinite().all():
        return None
    emulation = Emulation(wrong.arithmetic, wrong.batches[0].x.dtype)
    noise = emulation.typical_error(5, 3, 2 * case.hidden + case.intermediate)
    with torch.no_grad():
        return suspected_cause(weights, calls, noise) or fitted_cause(weights, wrong, calls, noise)
