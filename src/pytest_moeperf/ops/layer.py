"""A whole MoE layer: for each token, the sum of its experts' outputs, each times its routing weight."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.row import Detail, L1Errors
from .base import Operation, Progress, Wrong
from .case import PATTERNS, Case
from .diagnosis import explain
from .diagnosis.calls import Call, Subject, routed_probe
from .expert_threads import for_experts, is_small
from .forward import Versions, expert_output
from .inputs import draws_to_cover, routed_inputs, routing_details
from .quantizing import call_peaks, row_peaks
from .rounding import Emulation
from .rows import RowReference
from .verdict import ELEMENTS_AT_ONCE, Expected, Verdict
from .weights import LayerWeights, layer_shapes, layer_weights, unquantized_rows

# Gate, up, their product, the expert's output and the sum are rounded.
ROUNDINGS = 5


@dataclass(frozen=True, eq=False)
class LayerBatch:
    """The inputs of one call, and the buffer for its output."""

    x: Tensor
    """[tokens, hidden]"""
    ids: Tensor
    """int64 [tokens, top_k]"""
    routing_weights: Tensor
    """float32 [tokens, top_k]"""
    out: Tensor
    """Like `x`. A call either fills it or returns a tensor like it."""


@dataclass(frozen=True, eq=False)
class _Routed:
    """The rows of some experts, one expert after another."""

    loads: dict[int, int]
    """The number of rows, by the expert's place in the weights."""
    tokens: Tensor
    mix: Tensor
    """The routing weights, as a column."""


class LayerReference(RowReference):
    def __init__(self, case: Case, weights: LayerWeights, batches: Sequence[LayerBatch], progress: Progress) -> None:
        super().__init__(case, weights, batches, progress)
        self._layer = case.description
        self._tokens = [len(batch.x) for batch in batches]
        self._x = torch.cat([batch.x for batch in batches])
        self._ids = torch.cat([batch.ids for batch in batches])
        self._routing_weights = torch.cat([batch.routing_weights for batch in batches])

    def judge(self, outputs: Iterable[Tensor], arithmetic: Arithmetic, first: int = 0) -> Verdict:
        given = list(outputs)
        verdict, tokens = super().judge(given, arithmetic, first), self._tokens[: len(given)]
        if first or len(given) < min(len(self._tokens), self.case.plan.draws) or not sum(tokens):
            return verdict
        exact = self.expected(arithmetic).exact[: sum(tokens)]
        if self.case.weights in PATTERNS:
            by_call, original = exact.split(tokens), self._unquantized[: len(exact)].split(tokens)
            errors = _l1_errors(given, by_call), _l1_errors(by_call, original), _l1_errors(given, original)
            verdict.l1_errors = L1Errors(*errors)
        # With a trace, the error that counts is the one on the model's own activations.
        if self.case.source and (self.case.is_traced if self.case.trace else self.case.activations == "normal"):
            unquantized = self._unquantized[: len(exact)]
            size = float(unquantized.norm()) or math.inf
            verdict.quantization_error, verdict.total_error = (
                float((result - unquantized).norm()) / size for result in (exact, torch.cat(given).double())
            )
        return verdict

    def compute(self, emulation: Emulation) -> Expected:
        exact = torch.zeros(self._x.shape, dtype=torch.float64)
        emulated = torch.zeros(self._x.shape)
        squares = torch.zeros(len(exact), dtype=torch.float64)
        peaks = self._peaks() if emulation.arithmetic.needs_peaks else {}

        def outputs(routed: _Routed) -> tuple[_Routed, Versions]:
            x, project = self._x[routed.tokens], partial(self._exact_and_emulated, emulation, routed, peaks)
            versions, mixes = (x.double(), x.float()), (routed.mix, emulation.mix(routed.mix))
            return routed, expert_output(self._layer, versions, mixes, project, (_as_is, emulation.round))

        # A small layer's time goes to torch's overhead for each step, so several experts take the steps together.
        rows_at_once = ELEMENTS_AT_ONCE // max(self.case.hidden, self.case.intermediate) if is_small(self.case) else 1
        for routed, (down, kernel_down) in for_experts(self.case, outputs, self._by_experts(rows_at_once)):
            exact.index_add_(0, routed.tokens, down)
            emulation.add_rows(emulated, routed.tokens, kernel_down, list(routed.loads.values()))
            squares.index_add_(0, routed.tokens, down.square().mean(1))
        return Expected(
            exact=exact,
            emulated=emulated.to(emulation.dtype),
            size=torch.maximum(squares, exact.square().mean(1)).sqrt(),
            floor=emulation.rounding_noise(ROUNDINGS, _depth(self.case)),
            experts=self._ids,
            calls=self._tokens,
            keeps_nan=emulation.arithmetic.keeps_nan and not self._layer.clamps,
        )

    def _peaks(self) -> dict[str, Tensor]:
        """By matrix and token, the largest magnitude that the matmul's input has in that token's call."""
        activated = torch.zeros(len(self._x))

        def project(routed: _Routed, name: str, values: Versions) -> Versions:
            if name == "down":
                activated.scatter_reduce_(0, routed.tokens, row_peaks(values[0]), "amax")
                return values
            (expert,), matrices = routed.loads, getattr(self.weights, name)
            output = values[0] @ matrices.decode(expert).T
            return (output if matrices.bias is None else output + matrices.bias[expert],)

        for routed in self._by_experts(rows_at_once=1):
            x = self._x[routed.tokens].float()
            expert_output(self._layer, (x,), (routed.mix,), partial(project, routed), (_as_is,))
        inputs = row_peaks(self._x)
        if self._layer.weights_on_input:
            inputs *= row_peaks(self._routing_weights)
        inward = call_peaks(inputs, self._tokens)
        return {"gate": inward, "up": inward, "down": call_peaks(activated, self._tokens)}

    @cached_property
    def _unquantized(self) -> Tensor:
        """The layer's output on the weights as they were before quantizing."""
        total = torch.zeros(self._x.shape)
        for routed in self._by_experts(rows_at_once=1):
            (expert,) = routed.loads
            x, project = self._x[routed.tokens].float(), partial(self._unquantized_matmul, expert)
            (down,) = expert_output(self._layer, (x,), (routed.mix,), project, (_as_is,))
            total.index_add_(0, routed.tokens, down)
        return total

    def _exact_and_emulated(
        self, emulation: Emulation, routed: _Routed, peaks: dict[str, Tensor], name: str, values: Versions
    ) -> Versions:
        slices = emulation.arithmetic.down_slices if name == "down" else 1
        matrices, loads = getattr(self.weights, name), routed.loads
        # A kernel may weight its input before or after it quantizes it, so what is cut off there is not certain.
        saturates = name == "down" or not self._layer.weights_on_input
        exact, emulated = emulation.of_matmul(name).grouped_products(
            values[0], values[1], matrices, loads, slices, peaks[name][routed.tokens] if peaks else None, saturates
        )
        if matrices.bias is None:
            return exact, emulated
        bias = matrices.bias[list(loads)].repeat_interleave(torch.tensor(list(loads.values())), 0)
        return exact + bias, emulation.round(emulated + bias)

    def _unquantized_matmul(self, expert: int, matrix: str, values: Versions) -> Versions:
        matrices = getattr(self.weights, matrix)
        output = torch.cat([values[0] @ rows.T for rows in unquantized_rows(self.case, matrix, matrices, expert)], 1)
        return (output if matrices.bias is None else output + matrices.bias[expert],)

    def _by_experts(self, rows_at_once: int) -> Iterator[_Routed]:
        """The experts that have tokens, in the order of their ids, as many at a time as reach this many rows."""
        ids, slots = self._ids.flatten().sort(stable=True)
        used, counts = ids.unique_consecutive(return_counts=True)
        group: dict[int, Tensor] = {}
        rows = 0
        for expert, own_slots in zip(used.tolist(), slots.split(counts.tolist()), strict=True):
            if (place := self.weights.place_of(expert)) < 0:
                continue
            self.progress(f"computing the reference, expert {expert + 1} of {len(self.weights.expert_map)}")
            group[place] = own_slots
            rows += len(own_slots)
            if rows >= rows_at_once:
                yield self._routed(group)
                group, rows = {}, 0
        if group:
            yield self._routed(group)

    def _routed(self, slots_by_place: dict[int, Tensor]) -> _Routed:
        slots = torch.cat(list(slots_by_place.values()))
        loads = {place: len(own_slots) for place, own_slots in slots_by_place.items()}
        return _Routed(loads, slots // self._ids.shape[1], self._routing_weights.flatten()[slots, None])


@dataclass(frozen=True)
class Layer(Operation[LayerWeights, LayerBatch]):
    name = "layer"
    takes_checkpoint = takes_ids = activates = True
    reference = LayerReference
    products = 3

    def matrix_shapes(self, case: Case) -> list[tuple[int, int]]:
        return [shape for shape in layer_shapes(case).values() if shape[0]]

    def weights(self, case: Case, progress: Progress) -> LayerWeights:
        return layer_weights(case, progress)

    def batches(self, case: Case) -> list[LayerBatch]:
        inputs = (routed_inputs(case, draw) for draw in range(case.plan.draws))
        return [LayerBatch(x, ids, routing_weights, x.new_empty(x.shape)) for x, ids, routing_weights in inputs]

    def explain(self, case: Case, weights: LayerWeights, wrong: Wrong) -> str | None:
        emulation = Emulation(wrong.arithmetic, wrong.batches[0].out.dtype)
        subject = Subject(
            matrices={"gate": weights.gate, "up": weights.up, "down": weights.down},
            expert_map=weights.expert_map,
            call=lambda batch: Call.of(batch.x, batch.ids, batch.routing_weights, weights.expert_map, sums=True),
            probe=routed_probe,
            noise=emulation.typical_error(
                ROUNDINGS, 1 if wrong.arithmetic.quantized_input else self.products, _depth(case)
            ),
            layer=weights.layer,
        )
        return explain(case, weights, subject, wrong)

    def working_bytes(self, case: Case) -> int:
        # The verdict holds about ten float64 tensors of the output's size.
        return case.plan.draws * case.tokens * (96 * case.hidden + 48 * case.intermediate + 24 * case.experts)

    def planned_draws(self, case: Case, timed: bool) -> int:
        # A verdict on the systematic error needs more than a few tokens.
        return draws_to_cover(case) if timed else math.ceil(8 / max(case.tokens, 1))

    def details(self, case: Case, batches: Sequence[LayerBatch]) -> dict[str, Detail]:
        return routing_details(case) | case.description.details


def _depth(case: Case) -> int:
    """The terms that are summed on the way to one output."""
    return 2 * case.hidden + case.intermediate


def _as_is(values: Tensor) -> Tensor:
    return values


def _l1_errors(outputs: Sequence[Tensor], references: Sequence[Tensor]) -> list[float]:
    pairs = zip(outputs, references, strict=True)
    return [float((output.double() - reference).abs().sum() / reference.abs().sum()) for output, reference in pairs]
