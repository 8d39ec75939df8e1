"""The small layers on which `pick` measures a model, and what a format costs it."""

import math
from dataclasses import dataclass, replace
from typing import cast

from ..models.model import Model
from ..ops import Case, operation_of
from ..ops.layer import LayerReference
from ..runner.own_threads import own_threads

# A call must use at least this many weights, or its fixed cost would count for too much.
MIN_WEIGHTS_PER_CALL, MIN_WEIGHTS_PER_THREAD = 16 << 20, 2 << 20
SCREEN_WIDTH, ERROR_HIDDEN = 256, 1024
# Kernels change their method at up to ten tokens, and a prompt must be past that.
LEAST_PREFILL_TOKENS = 16
# So many tokens reach nearly every expert.
ROUTED_TOKENS = 128


@dataclass(frozen=True)
class Slice:
    """A few experts of the model's own widths, each with the load that it has in the model."""

    decode: Case
    prefill: Case
    decode_share: float
    """The share of one token's work in a whole layer that a call does."""
    prefill_tokens: float
    """The tokens whose work in a whole layer equals that of a call."""


def slice_of(model: Model, weight_format: str, prompt: int, threads: int) -> Slice:
    least = max(MIN_WEIGHTS_PER_CALL, MIN_WEIGHTS_PER_THREAD * threads)
    per_expert = sum(map(math.prod, operation_of(case := Case(model=model, format="bf16")).matrix_shapes(case)))
    top_k = next((k for k in range(1, model.top_k) if not model.top_k % k and k * per_expert >= least), model.top_k)
    return _slice(model, weight_format, prompt, top_k)


def screen_of(model: Model, weight_format: str, prompt: int) -> Slice:
    """This has narrow experts, and stays in the cache. It shows only which kernels are far behind."""
    narrow = _slice(replace(model, intermediate=min(model.intermediate, SCREEN_WIDTH)), weight_format, prompt, 1)
    return replace(
        narrow,
        decode=narrow.decode.planned(layers=1, draws=2),
        prefill=replace(narrow.prefill, tokens=LEAST_PREFILL_TOKENS),
    )


def all_experts_of(model: Model, weight_format: str, tokens: int) -> Case:
    """What a slice lacks: the model's own count of experts and top-k. They are small, so that this is quick."""
    narrow = replace(model, hidden=min(model.hidden, SCREEN_WIDTH), intermediate=min(model.intermediate, SCREEN_WIDTH))
    return Case(
        model=replace(narrow, name=""), format=weight_format, tokens=min(tokens, ROUTED_TOKENS), layers=1, draws=1
    )


def _slice(model: Model, weight_format: str, prompt: int, top_k: int) -> Slice:
    load = max(prompt * model.top_k / model.experts, 1)
    # With twice the experts that a token uses, their loads vary as they do in the model.
    experts = min(max(2 * top_k, math.ceil(min(LEAST_PREFILL_TOKENS, prompt) * top_k / load)), model.experts)
    tokens = max(round(load * experts / top_k), 1)
    decode = Case(model=replace(model, experts=experts, top_k=top_k, name=""), format=weight_format, draws=2)
    prefill = replace(decode, tokens=tokens).planned(draws=1)
    return Slice(decode, prefill, top_k / model.top_k, tokens * top_k / model.top_k)


def format_error(model: Model, weight_format: str) -> float:
    """The relative error of a layer's output when normal weights are rounded to this format."""
    small = replace(model, experts=1, top_k=1, hidden=ERROR_HIDDEN, intermediate=SCREEN_WIDTH, biases=False)
    case = Case(model=small, format=weight_format, weights="random", tokens=16, draws=1)
    operation = operation_of(case)
    with own_threads(case):
        weights = operation.weights(case, lambda _: None)
        reference = operation.reference(case, weights, operation.batches(case), lambda _: None)
        return cast(LayerReference, reference).format_error()
