"""An MoE layer in plain torch, in the steps that the faulty kernels replace. It uses nothing of the package."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

# For each float, the bits of its mantissa, its lowest normal exponent and its largest value.
FLOATS = {"e4m3": (3, -6, 448), "e2m1": (1, 0, 6)}


def same(value, *_):
    return value


def bf16(values):
    return values.bfloat16().float()


def to_float(values, name, rounding=torch.round):
    """Ties go to even, and large values saturate."""
    bits, lowest, largest = FLOATS[name]
    powers = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    steps = powers.clamp(min=2.0**lowest) / 2**bits
    return (rounding(values / steps) * steps).clamp(-largest, largest)


@dataclass(frozen=True)
class Quantizer:
    """FP8 with float scales, or NVFP4 if it has a global scale."""

    group: int | None
    """None stands for the whole row."""
    global_scale: float | None = None
    across_rows: bool = False
    rounding: Callable = torch.round
    codes: Callable = same

    def encode(self, values):
        groups = values.unflatten(1, (-1, self.group or values.shape[1]))
        peaks = groups.abs().amax((0, 2) if self.across_rows else 2, keepdim=True)
        if self.global_scale is None:
            scales = peaks.clamp(min=1e-10) / 448
            codes = to_float(groups / scales, "e4m3", self.rounding)
        else:
            scales = to_float(peaks / 6 / self.global_scale, "e4m3")
            codes = to_float(torch.where(scales > 0, groups / (scales * self.global_scale), 0), "e2m1", self.rounding)
        return self.codes(codes).flatten(1), scales[..., 0]

    def __call__(self, values):
        codes, scales = self.encode(values)
        return scaled(codes, scales * (self.global_scale or 1))


def scaled(codes, scales):
    return (codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


@dataclass(frozen=True)
class Weights:
    """The values of the codes in [E, N, K], with scales in [E, N, groups] and global scales in [E]."""

    codes: Tensor
    scales: Tensor | None = None
    global_scales: Tensor | None = None
    zero_points: Tensor | None = None
    decoded: dict = field(default_factory=dict)
    """The matrices that no fault has touched."""


@dataclass(frozen=True)
class Arithmetic:
    """Where a kernel or a test's reference rounds."""

    in_bf16: tuple[str, ...] = ()
    """Any of weights, operands, gate_up, silu, activation, down, mix and slot. A slot is down times its mix."""
    first: Quantizer | None = None
    second: Quantizer | None = None


@dataclass(frozen=True)
class Steps:
    """Those before `quantizer` mean what they do in `SoundBf16` of the faulty kernels."""

    codes: Callable = same
    scales: Callable = same
    matrix: Callable = same
    gate: Callable = same
    ids: Callable = same
    mix: Callable = same
    rows: Callable = same
    result: Callable = same
    round: Callable = bf16
    activation: Callable = lambda gate, up: F.silu(gate) * up
    product: Callable = lambda x, matrix: x @ matrix.T
    accumulate: Callable = lambda total, tokens, values: total.index_add_(0, tokens, values)
    quantizer: Callable = same
    before_quantizing: Callable = same
    after_quantizing: Callable = same
    global_scales: Callable = same
    gate_and_up: Callable = lambda gate, up, mix: (gate, up)


CORRECT = Steps()


def decode(weights, expert, steps, in_bf16):
    is_untouched = steps.codes is steps.scales is steps.global_scales is same
    if is_untouched and (expert, in_bf16) in weights.decoded:
        return weights.decoded[expert, in_bf16]
    matrix = steps.codes(weights.codes[expert].float())
    if weights.zero_points is not None:
        matrix = matrix - scaled(torch.ones_like(matrix), weights.zero_points[expert])
    if weights.scales is not None:
        matrix = scaled(matrix, steps.scales(weights.scales[expert]))
    if weights.global_scales is not None:
        matrix = matrix * steps.global_scales(weights.global_scales)[expert]
    matrix = bf16(matrix) if in_bf16 else matrix
    if is_untouched:
        weights.decoded[expert, in_bf16] = matrix
    return matrix


@dataclass(frozen=True)
class Layer:
    """`w13` has gate first."""

    x: Tensor
    w13: Weights
    w2: Weights
    mix: Tensor
    ids: Tensor

    def run(self, arithmetic, steps=CORRECT):
        """The output, before its last rounding."""

        def rounded(name, values):
            return steps.round(values) if name in arithmetic.in_bf16 else values

        def operand(values, quantizer):
            values = steps.before_quantizing(values)
            return rounded(
                "operands", steps.after_quantizing(steps.quantizer(quantizer)(values) if quantizer else values)
            )

        def project(values, matrix, name, expert):
            return steps.product(values, steps.matrix(matrix, name, expert))

        total, x = torch.zeros(self.x.shape), operand(self.x.float(), arithmetic.first)
        ids, all_mix = steps.ids(self.ids, len(self.w2.codes)), rounded("mix", steps.mix(self.mix))
        for expert in ids[ids >= 0].unique().tolist():
            tokens, slots = steps.rows((ids == expert).nonzero()).T
            w13, w2 = (decode(own, expert, steps, "weights" in arithmetic.in_bf16) for own in (self.w13, self.w2))
            mix, halves = all_mix[tokens, slots, None], zip(w13.chunk(2), ("gate", "up"), strict=True)
            gate, up = steps.gate_and_up(*(project(x[tokens], half, name, expert) for half, name in halves), mix)
            gate, up = steps.gate(rounded("gate_up", gate)), rounded("gate_up", up)
            activation = rounded("activation", rounded("silu", steps.activation(gate, 1)) * up)
            down = rounded("down", project(operand(activation, arithmetic.second), w2, "down", expert))
            steps.accumulate(total, tokens, rounded("slot", down * mix))
        return steps.result(total)

    def activations(self):
        """Those of all slots, in float64 and by expert."""
        for expert in self.ids.unique().tolist():
            tokens, slots = (self.ids == expert).nonzero().T
            gate, up = (self.x[tokens].double() @ decode(self.w13, expert, CORRECT, False).double().T).chunk(2, 1)
            yield expert, tokens, slots, F.silu(gate) * up

    def exact(self):
        total = torch.zeros(self.x.shape, dtype=torch.float64)
        for expert, tokens, slots, activation in self.activations():
            down = activation @ decode(self.w2, expert, CORRECT, False).double().T
            total.index_add_(0, tokens, down * self.mix[tokens, slots, None])
        return total
