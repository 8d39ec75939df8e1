"""Finding the matrix that a kernel misreads, and the part of it.

The kernel gets many random tokens, of which only one expert's output counts. Each matrix in turn is then fitted to
those outputs, with the others held correct. The fit must predict tokens that it has not seen.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ..base import Wrong
from ..weights import LayerWeights
from .plain_layer import Calls, PlainLayer, distances, rms
from .regions import describe, is_scaled_by_column, place_of

# A fit's work grows with the cube of the width. Up to this width, and with this many steps, it takes seconds.
WIDEST, STEPS = 1024, 80
# A fit of the wrong matrix soon stalls. Once a round of steps gains under 5%, further ones would explain little.
ROUND, STALLED = 8, 0.95
# A fit needs several tokens for each unknown in a row, or it learns the tokens. A few more are held out to test it.
TOKENS_PER_WIDTH, HELD_OUT = 4, 64
# Each bound call has buffers in the worker, and a decode kernel is probed with thousands of calls.
CALLS_AT_ONCE = 64
# A fit must leave at most this share of the error, or else only the kernel's noise.
LEFT_OVER, NOISE_MULTIPLE = 0.1, 1.8


def fitted_cause(weights: LayerWeights, wrong: Wrong, calls: Calls, noise: float) -> str | None:
    if max(weights.hidden, weights.intermediate) > WIDEST or weights.layer.weights_on_input or weights.first_expert:
        return None
    whole = PlainLayer(weights, weights.layer, lambda name, place: getattr(weights, name).decode(place))
    if (expert := _worst_expert(whole, wrong, calls.of_tokens(slice(4096)), noise)) is None:
        return None
    tokens = TOKENS_PER_WIDTH * max(weights.hidden, weights.intermediate)
    place, probe = int(weights.expert_map[expert]), _probe(wrong, expert, tokens + HELD_OUT)
    names = ("gate", "up", "down")[not weights.layer.gated :]
    correct = {name: whole.matrix(name, place) for name in names}
    fit = _Fit(whole, place, correct, probe, noise)
    if not probe.got.isfinite().all() or fit.left_over(correct) < 2 * noise:
        return None
    if fit.explains(fitted := fit.down()):
        if is_scaled_by_column(correct["down"], fitted["down"]):
            # To scale a column of down is to scale that row of up, so the output cannot tell which it was.
            if not (where := place_of(fitted["down"] - correct["down"], 1)):
                return None
            lost = fitted["down"][:, where].norm() < 0.2 * correct["down"][:, where].norm()
            fate = "left out" if lost else "scaled, in down's inputs or in up's outputs"
            return f"intermediate channels {where.start} to {where.stop - 1} are {fate}"
        return describe("down", correct["down"], fitted["down"], weights.down)
    fits = {name: fit.inward([name]) for name in names[:-1]}
    if len(single := [name for name in fits if fit.explains(fits[name])]) == 1:
        return describe(single[0], correct[single[0]], fits[single[0]][single[0]], weights.up)
    if single or not weights.layer.gated:
        return None
    # Two matrices need twice the tokens, or their fit learns the tokens instead.
    fit = _Fit(whole, place, correct, _probe(wrong, expert, 2 * tokens + HELD_OUT), noise)
    if fit.explains(fitted := fit.inward(["gate", "up"])):
        # Both together can also mimic another activation, so only a fault in some of their inputs counts.
        both, both_fitted = (torch.cat([matrices["gate"], matrices["up"]]) for matrices in (correct, fitted))
        return describe("gate and up", both, both_fitted, weights.up) if place_of(both_fitted - both, 1) else None
    return None


def _worst_expert(whole: PlainLayer, wrong: Wrong, calls: Calls, noise: float) -> int | None:
    """Of the worst token's experts, the one that is most wrong by itself."""
    ids = calls.ids[distances(calls.got, whole.output(calls)).argmax()].tolist()
    probes = {expert: _probe(wrong, expert, 8) for expert in ids[:8] if 0 <= expert < whole.weights.experts}
    errors = {expert: rms(distances(probe.got, whole.output(probe))) for expert, probe in probes.items()}
    return max(errors, key=errors.__getitem__) if errors and max(errors.values()) > 2 * noise else None


def _probe(wrong: Wrong, expert: int, tokens: int) -> Calls:
    """Calls of the failing size, since a kernel chooses its method by that. Every token has the expert in one slot."""
    like, chance = max(wrong.batches, key=lambda batch: len(batch.x)), torch.Generator().manual_seed(0)
    ids = like.ids[:WIDEST].clone()
    ids[(ids != expert).all(1), 0] = expert
    chosen = (ids == expert) & ((ids == expert).cumsum(1) == 1)
    template = replace(like, ids=ids, routing_weights=chosen.float(), out=like.out[: len(ids)].contiguous())
    batches = [
        replace(template, x=torch.randn(template.out.shape, generator=chance).to(like.x.dtype))
        for _ in range(-(-tokens // len(ids)))
    ]
    starts = range(0, len(batches), CALLS_AT_ONCE)
    return Calls.of(batches, [out for start in starts for out in wrong.run(batches[start : start + CALLS_AT_ONCE])])


class _Fit:
    def __init__(self, whole: PlainLayer, place: int, correct: dict[str, Tensor], probe: Calls, noise: float) -> None:
        self._whole, self._place, self._correct, self._noise = whole, place, correct, noise
        seen, self._unseen = probe.of_tokens(slice(HELD_OUT, None)), probe.of_tokens(slice(HELD_OUT))
        self._x, self._got, self._residual = seen.x, seen.got, seen.got - self._output(correct, seen.x)
        self._projections = {name: whole.matmul(name, place, seen.x) for name in correct if name != "down"}

    def left_over(self, matrices: dict[str, Tensor]) -> float:
        return rms(self._output(matrices, self._unseen.x) - self._unseen.got) / (rms(self._unseen.got) or 1)

    def explains(self, matrices: dict[str, Tensor]) -> bool:
        error = self.left_over(self._correct)
        return self.left_over(matrices) < min(max(LEFT_OVER * error, NOISE_MULTIPLE * self._noise), error / 2)

    def down(self) -> dict[str, Tensor]:
        """The output is linear in down, so this fit is exact."""
        change = torch.linalg.lstsq(self._activated({}).double(), self._residual.double(), driver="gelsd").solution
        return self._correct | {"down": self._correct["down"] + change.T.float()}

    def inward(self, names: Sequence[str]) -> dict[str, Tensor]:
        changes = {name: torch.zeros_like(self._correct[name], requires_grad=True) for name in names}
        # Errors are weighed as they were before down, whose uneven gains would slow the fit.
        directions, gains, _ = torch.linalg.svd(self._correct["down"], full_matrices=False)
        weighing = directions / gains.clamp(min=float(gains.max()) / 8 or 1)
        weighing /= rms(self._got @ weighing) or 1
        weighed_down = self._correct["down"].T @ weighing
        wanted = self._activated({}) @ weighed_down + self._residual @ weighing

        def scaled() -> dict[str, Tensor]:
            return {name: change * rms(self._correct[name]) for name, change in changes.items()}

        def loss() -> Tensor:
            search.zero_grad()
            error = mse_loss(self._activated(scaled()) @ weighed_down, wanted, reduction="sum")
            error.backward()
            return error

        search = torch.optim.LBFGS([*changes.values()], max_iter=ROUND, history_size=8, line_search_fn="strong_wolfe")
        before = math.inf
        for _ in range(STEPS // ROUND):
            # A step returns the loss that it started from.
            if (now := search.step(loss).item()) > STALLED * before:
                break
            before = now
        return self._correct | {name: self._correct[name] + change.detach() for name, change in scaled().items()}

    def _activated(self, changes: dict[str, Tensor]) -> Tensor:
        """What down gets for the seen tokens, with these changes added to gate or up."""
        changed = {name: torch.addmm(self._projections[name], self._x, change.T) for name, change in changes.items()}
        projections = self._projections | changed
        return self._whole.layer.activate(projections.get("gate", projections["up"]), projections["up"])

    def _output(self, matrices: dict[str, Tensor], x: Tensor) -> Tensor:
        with_these = replace(self._whole, matrix=lambda name, _: matrices[name])
        return with_these.expert(self._place, x, torch.ones(len(x), 1))
