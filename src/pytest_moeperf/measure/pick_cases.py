"""The small layers on which `pick` measures a model, and what a format costs it."""

import math
from dataclasses import replace
from typing import cast

from ..models.model import Model
from ..ops import Case, operation_of
from ..ops.layer import LayerReference
from .own_threads import own_threads

# Every format takes this width, and such a layer is checked in a fraction of a second.
NARROW = 256
# Kernels change their method at up to ten tokens, and a prompt must be past that.
LEAST_PREFILL_TOKENS = 16
# So many tokens reach nearly every expert.
ROUTED_TOKENS = 128


def prompt_share(case: Case) -> Case:
    """Some of the experts and as large a share of the tokens, so that each expert has its load in the whole prompt."""
    model = case.model
    load = max(case.tokens * model.top_k / model.experts, 1)
    # With twice the experts that a token uses, their loads vary as they do in the model.
    enough = max(2 * model.top_k, math.ceil(min(LEAST_PREFILL_TOKENS, case.tokens) * model.top_k / load))
    experts = min(enough, model.experts)
    return replace(
        case, model=replace(model, experts=experts, name=""), tokens=max(round(load * experts / model.top_k), 1)
    )


def screen_of(case: Case) -> Case:
    """Two narrow experts, which stay in the cache. They show only which kernels are far behind."""
    model = replace(case.model, experts=2, top_k=1, intermediate=min(case.intermediate, NARROW), name="")
    return replace(case, model=model, tokens=min(case.tokens, LEAST_PREFILL_TOKENS)).planned(layers=1)


def all_experts_of(case: Case) -> Case:
    """What a stand-in lacks: the model's own count of experts and top-k. They are small, so that this is quick."""
    model = replace(case.model, hidden=min(case.hidden, NARROW), intermediate=min(case.intermediate, NARROW), name="")
    return replace(case, model=model, tokens=min(case.tokens, ROUTED_TOKENS)).planned(layers=1, draws=1)


def format_error(model: Model, weight_format: str) -> float:
    """The relative error of a layer's output when normal weights are rounded to this format."""
    small = replace(model, experts=1, top_k=1, hidden=4 * NARROW, intermediate=NARROW, biases=False)
    case = Case(model=small, format=weight_format, weights="random", tokens=16, draws=1)
    operation = operation_of(case)
    with own_threads(case):
        weights = operation.weights(case, lambda _: None)
        reference = operation.reference(case, weights, operation.batches(case), lambda _: None)
        return cast(LayerReference, reference).format_error()
