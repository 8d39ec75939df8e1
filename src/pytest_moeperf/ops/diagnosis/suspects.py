"""The usual mistakes. Each is made on purpose, to see whether it gives the kernel's output."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from ...formats.matrices import Matrices
from ...models.model import ACTIVATION_SETTINGS
from ..forward import ACTIVATIONS
from ..weights import LayerWeights
from .plain_layer import Calls, PlainLayer, distances, rms

# About a hundred suspects are each run on these tokens and weights, which must take no more than a few seconds.
MOST_TOKENS, MOST_WEIGHTS = 8, 1 << 24
# A suspect must come within this many times the kernel's noise, and leave at most this share of the error.
NOISE_MULTIPLE, LEFT_OVER = 1.8, 0.4
MIXINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "routing weights are ignored": torch.ones_like,
    "routing weights are replaced by their mean": lambda mix: torch.full_like(mix, 1 / mix.shape[1]),
    "routing weights are applied twice": torch.square,
    "routing weights are normalized": lambda mix: mix / mix.sum(1, keepdim=True),
    "routing weights lose their sign": torch.abs,
    "negative routing weights count as zero": torch.relu,
    "routing weights are in reverse order": lambda mix: mix.flip(1),
    "each expert gets the routing weight of the next": lambda mix: mix.roll(-1, 1),
    "each expert gets the routing weight of the one before": lambda mix: mix.roll(1, 1),
    "all experts get the first routing weight": lambda mix: mix[:, :1].expand_as(mix),
    "a token's last expert is left out": lambda mix: mix * (torch.arange(mix.shape[1]) < mix.shape[1] - 1),
    "a token's first expert is left out": lambda mix: mix * (torch.arange(mix.shape[1]) > 0),
}
Misreading = Callable[[Matrices, int], Tensor]


def suspected_cause(weights: LayerWeights, calls: Calls, noise: float) -> str | None:
    per_token = 3 * weights.hidden * weights.intermediate * calls.ids.shape[1]
    if per_token > MOST_WEIGHTS:
        return None
    correct = PlainLayer(weights, weights.layer, cache(lambda name, place: getattr(weights, name).decode(place)))
    calls = calls.of_tokens(slice(MOST_WEIGHTS * 64 // per_token))
    errors = distances(calls.got, correct.output(calls))
    calls = calls.of_tokens(errors.topk(min(len(errors), MOST_TOKENS, MOST_WEIGHTS // per_token)).indices)
    expected = correct.output(calls)
    limit = min(NOISE_MULTIPLE * noise, LEFT_OVER * rms(distances(calls.got, expected)))
    left = {cause: _left_over(calls.got, layer.output(calls)) for cause, layer in _suspects(correct)}
    gain = float((calls.got * expected).sum() / expected.square().sum())
    left.setdefault(f"the output is {gain:.3g} times what it should be", _left_over(calls.got, gain * expected))
    fitting = sorted((cause for cause in left if left[cause] < limit), key=left.__getitem__)
    # Two mistakes may give the same output, as when the first expert of two is left out and the weights are equal.
    return " or ".join(cause for cause in fitting[:3] if left[cause] < 1.2 * left[fitting[0]]) or None


def _left_over(got: Tensor, output: Tensor) -> float:
    return rms(distances(got, output)) if output.isfinite().all() and output.any() else torch.inf


def _suspects(correct: PlainLayer) -> Iterator[tuple[str, PlainLayer]]:
    weights, layer = correct.weights, correct.layer
    yield from ((cause, replace(correct, mixed=mixing)) for cause, mixing in MIXINGS.items())
    where = "output" if layer.weights_on_input else "input"
    other_end = replace(layer, weights_on_input=not layer.weights_on_input)
    yield f"routing weights are applied to the {where}", replace(correct, layer=other_end)
    for name, activation in ACTIVATIONS.items():
        is_possible = (layer.gated or not activation.gated) and (layer.limit or not ACTIVATION_SETTINGS[name])
        if is_possible and name != layer.activation:
            other = replace(layer, activation=name)
            yield f"the activation is {name}, not {layer.activation}", replace(correct, layer=other)
    if layer.limit and layer.activation == "swiglu_oai":
        yield "the activation does not clamp", replace(correct, layer=replace(layer, limit=0))
    if layer.biases:
        yield "the biases are left out", replace(correct, biases=0)
        yield "the biases are added twice", replace(correct, biases=2)
    if layer.gated:
        yield "gate and up are swapped", replace(correct, swapped=True)
        yield from _mixed_up(correct)
    subsets = [("gate",), ("up",), ("down",), ("gate", "up"), ("gate", "up", "down")]
    for cause, misread in _misreadings(weights.up):
        wrong = cache(lambda name, place, misread=misread: misread(getattr(weights, name), place))
        for names in subsets if layer.gated else [("up",), ("down",), ("up", "down")]:
            yield f"{' and '.join(names)}: {cause}", correct.misreading(names, wrong)


def _mixed_up(correct: PlainLayer) -> Iterator[tuple[str, PlainLayer]]:
    def taken_for_interleaved(name: str, place: int) -> Tensor:
        return torch.cat([correct.matrix("gate", place), correct.matrix("up", place)])[int(name == "up") :: 2]

    def taken_for_halves(name: str, place: int) -> Tensor:
        both = torch.stack([correct.matrix("gate", place), correct.matrix("up", place)], 1).flatten(0, 1)
        return both.chunk(2)[int(name == "up")]

    def with_other_scales(name: str, place: int) -> Tensor:
        own, other = (correct.weights.gate, correct.weights.up)[:: 1 if name == "gate" else -1]
        return replace(own, scales=other.scales).decode(place)

    for cause, wrong in (("as if interleaved", taken_for_interleaved), ("without de-interleaving", taken_for_halves)):
        yield f"gate and up are read {cause}", correct.misreading(("gate", "up"), wrong)
    for own, other in (("up", "gate"), ("gate", "up")):
        if getattr(correct.weights, other).scales is not None:
            yield f"{own} uses the scales of {other}", correct.misreading([own], with_other_scales)


def _misreadings(sample: Matrices) -> Iterator[tuple[str, Misreading]]:
    for step, word in ((1, "next"), (-1, "previous")):
        yield f"the weights are those of the {word} expert", partial(_of_neighbour, step)
    yield "the weights are those of expert 0", lambda matrices, _: matrices.decode(0)
    yield "neighbouring columns are swapped, as by swapped nibbles", _with_pairs_swapped
    if sample.scales is None:
        return
    yield "the scales are those of expert 0", partial(_with_scales, lambda scales: scales[:1].expand_as(scales))
    # The first dimension is the expert's. A format that is stored transposed has the other two the other way round.
    for what, dim in zip(("expert", "row", "group"), (0, 2, 1) if sample.format.transposed else (0, 1, 2), strict=True):
        for step, word in ((-1, "next"), (1, "previous")):
            rolled = partial(torch.roll, shifts=step, dims=dim)
            yield f"the scales are those of the {word} {what}", partial(_with_scales, rolled)


def _of_neighbour(step: int, matrices: Matrices, place: int) -> Tensor:
    return matrices.decode((place + step) % len(matrices.data))


def _with_pairs_swapped(matrices: Matrices, place: int) -> Tensor:
    return matrices.decode(place)[:, (torch.arange(matrices.columns) ^ 1).clamp(max=matrices.columns - 1)]


def _with_scales(change: Callable[[Tensor], Tensor], matrices: Matrices, place: int) -> Tensor:
    assert matrices.scales is not None
    return replace(matrices, scales=change(matrices.scales)).decode(place)
