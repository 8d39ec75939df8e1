"""The small layers on which `pick` measures a model, and what a format costs it."""

from dataclasses import replace

import numpy as np
import torch

from ...formats.floats import normal
from ...formats.fp4 import Nvfp4
from ...models.model import Model
from ...ops import Case
from ...ops.base import format_of
from ...ops.forward import Versions, expert_output
from ...ops.weights import layer_shapes
from ..job import Job
from ..own_threads import own_threads

# Every format takes this width, and such a layer is checked in a fraction of a second.
NARROW = 256
# So many tokens reach nearly every expert.
ROUTED_TOKENS = 128


def with_tokens(job: Job, tokens: int) -> Job:
    return Job(replace(job.case, tokens=tokens), job.spec).planned(draws=1)


def all_experts_of(case: Case) -> Case:
    """What a reduced layer lacks: the model's own count of experts and top-k. They are small, so that this is quick."""
    model = replace(case.model, hidden=min(case.hidden, NARROW), intermediate=min(case.intermediate, NARROW), name="")
    return replace(case, model=model, tokens=min(case.tokens, ROUTED_TOKENS)).planned(layers=1, draws=1)


def format_error(model: Model, weight_format: str) -> float:
    """The relative error of a layer's output when normal weights are quantized as the format's own tools do it."""
    small = replace(model, experts=1, top_k=1, hidden=2 * NARROW, intermediate=NARROW, biases=False)
    case, rng = Case(model=small, format=weight_format), np.random.default_rng(0)

    def project(name: str, values: Versions) -> Versions:
        matrix, stored = normal(*layer_shapes(case)[name], rng) * values[0].shape[1] ** -0.5, format_of(case, name)
        encoded, scale = (
            stored.quantize_tensor(matrix) if isinstance(stored, Nvfp4) else (stored.quantize_real(matrix), 1)
        )
        return values[0] @ matrix.T, values[1] @ stored.decode(encoded).T * scale

    x, mix = normal(64, small.hidden, rng), torch.ones(())
    with own_threads(case):
        exact, rounded = expert_output(case.description, (x, x), (mix, mix), project, (torch.clone, torch.clone))
    return float((rounded - exact).norm() / exact.norm())
