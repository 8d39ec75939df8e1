"""Seeded expert weights: random codes and scales, or quantized from a pattern or a checkpoint."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..checkpoints.layer import real_layer
from ..core.shared_memory import shared_empty
from ..formats import MATRICES
from ..formats.base import EncodedRows
from ..formats.floats import normal
from ..formats.fp4 import Nvfp4
from ..formats.fp8 import Fp8Tensor
from ..formats.matrices import Matrices
from .base import Progress, format_of, generator
from .calibration import with_input_scales
from .case import PATTERNS, Case
from .expert_threads import for_experts
from .forward import LayerDescription

# Patterns change their magnitude at int4's usual group, so that each scale differs from its neighbour.
PATTERN_GROUP = 32
# No pattern has a larger weight.
PATTERN_PEAK = 0.045
# Before the global scale, synthetic NVFP4 weights are at most about this large, which is well inside e4m3's range.
NVFP4_RMS = 128
# Far enough that scales held in fp16 overflow or vanish, and well inside the range of bf16.
WIDE_EXPONENT = 20
# A bias is half as large as its matmul's output, so that neither hides a fault in the other.
BIAS_RMS = 0.5
# At this share of a limit, a fifth of the values pass it. The product of two larger limits would overflow fp16.
LIMIT_SHARE, LARGEST_REACHED_LIMIT = 0.8, 100


@dataclass(frozen=True, eq=False)
class LayerWeights:
    """The three matrices of every expert, as an adapter's `load` gets them."""

    gate: Matrices
    up: Matrices
    down: Matrices
    top_k: int
    expert_map: Tensor = field(repr=False)
    """int64 [experts of all ranks]. An id of p means the matrices stored at expert_map[p], or -1 if elsewhere."""
    layer: LayerDescription = field(default_factory=LayerDescription)
    """If it is ungated, `gate` has no rows."""
    first_expert: int = 0
    """Under expert parallelism, the id of this rank's first expert."""

    def place_of(self, expert: int) -> int:
        """Where the matrices for this id are stored, or -1 if it is to be skipped."""
        return int(self.expert_map[expert]) if 0 <= expert < len(self.expert_map) else -1

    @property
    def experts(self) -> int:
        return len(self.gate.data)

    @property
    def hidden(self) -> int:
        return self.gate.columns

    @property
    def intermediate(self) -> int:
        return self.up.rows

    def rolled(self) -> "LayerWeights":
        return replace(self, gate=self.gate.rolled(), up=self.up.rolled(), down=self.down.rolled())


@dataclass(frozen=True, eq=False)
class GemmWeights:
    """One matrix for each expert, as the adapter of a single GEMM gets them."""

    matrices: Matrices

    @property
    def experts(self) -> int:
        return len(self.matrices.data)

    def rolled(self) -> "GemmWeights":
        return GemmWeights(self.matrices.rolled())


def layer_shapes(case: Case) -> dict[str, tuple[int, int]]:
    inward = (case.intermediate, case.hidden)
    return {"gate": inward if case.description.gated else (0, case.hidden), "up": inward, "down": inward[::-1]}


def layer_weights(case: Case, progress: Progress) -> LayerWeights:
    gate, up, down = (make_matrices(case, name, shape, progress) for name, shape in layer_shapes(case).items())
    gate, up, down = with_input_scales(case, gate, up, down)
    expert_map = torch.arange(case.experts)
    if case.expert_map:
        # One cycle through all experts: none stays in place, and the map is not its own inverse.
        cycle = torch.from_numpy(generator(case, "map", case.experts).permutation(case.experts))
        expert_map[cycle] = cycle.roll(1)
    others = (case.first_expert, case.all_experts - case.own_experts.stop)
    expert_map = torch.nn.functional.pad(expert_map, others, value=-1)
    return LayerWeights(gate, up, down, case.top_k, expert_map, case.description, case.first_expert)


def make_matrices(
    case: Case, name: str, shape: tuple[int, int], progress: Progress, gains: Sequence[float] = ()
) -> Matrices:
    """`gains` scale each expert's weights, for an operation that keeps the global scales and takes them out again."""
    matrices = Matrices.allocate(format_of(case, name if name in MATRICES else "up"), case.experts, *shape)
    if case.description.biases:
        matrices = replace(matrices, bias=_biases(case, name, shape[0]))
    if isinstance(matrices.format, Nvfp4) and not gains and shape[0]:
        global_scales = [_global_scale(case, name, shape[1], expert) for expert in range(case.experts)]
        gains = [1 / scale for scale in global_scales]
        held = shared_empty((case.experts,), torch.float32).copy_(torch.tensor(global_scales))
        matrices = replace(matrices, global_scales=held)

    def fill(expert: int) -> int:
        parts = _encoded(case, name, matrices, expert, gains[expert] if gains else 1)
        for rows, encoded in zip(matrices.row_ranges(), parts, strict=True):
            matrices.store(expert, rows, encoded)
        return expert

    for expert in for_experts(case, fill, range(case.experts if shape[0] else 0)):
        progress(f"making {name} weights, expert {expert + 1} of {case.experts}")
    return matrices


def _global_scale(case: Case, name: str, columns: int, expert: int) -> float:
    """Each matrix has its own, so that a kernel which gives up that of gate is wrong."""
    if case.source:
        return real_layer(case.source).global_scale(name, expert)
    spread = generator(case, "global scale", name, expert).uniform(1, 4)
    if case.weights in PATTERNS:
        return spread * PATTERN_PEAK / Nvfp4.largest
    return spread * _random_rms(case, name, columns, expert) / NVFP4_RMS


def _biases(case: Case, name: str, rows: int) -> Tensor:
    biases = shared_empty((case.experts, rows), format_of(case).activation_dtype)
    for expert in range(case.experts if rows else 0):
        if case.source:
            biases[expert] = real_layer(case.source).bias(name, expert)[:rows]
        else:
            size = BIAS_RMS * (1 if name == "down" else _reach(case, name))
            biases[expert] = normal(1, rows, generator(case, "bias", name, rows, expert))[0] * size
    return biases


def _reach(case: Case, name: str) -> float:
    """The root mean square that makes a matmul pass the activation's limit often. Down gives that gain back."""
    layer = case.description
    limits = {"gate": layer.limit, "up": layer.up_limit or layer.limit}
    if name == "down":
        return 1 / math.prod(_reach(case, limit) for limit in limits)
    return LIMIT_SHARE * limits[name] if 0 < limits.get(name, 0) <= LARGEST_REACHED_LIMIT else 1


def _encoded(case: Case, name: str, matrices: Matrices, expert: int, gain: float) -> Iterator[EncodedRows]:
    if case.source:
        yield from real_layer(case.source).encoded(name, matrices, expert)
        return
    if isinstance(matrices.format, Fp8Tensor):
        yield from _with_one_scale(case, name, matrices, expert, gain)
        return
    if case.weights in PATTERNS:
        yield from (
            matrices.format.quantize(values.mul_(gain)) for values in unquantized_rows(case, name, matrices, expert)
        )
        return
    yield from _drawn(case, name, matrices, expert, _random_rms(case, name, matrices.columns, expert) * gain)


def _with_one_scale(case: Case, name: str, matrices: Matrices, expert: int, gain: float) -> Iterator[EncodedRows]:
    """Experts differ enough for another's scale to show, and gate has that of up."""
    owner = "up" if name == "gate" else name
    spread = generator(case, "tensor scale", owner, expert).uniform(1, 4)
    if case.weights not in PATTERNS:
        return _drawn(
            case, name, matrices, expert, _random_rms(case, owner, matrices.columns, expert) * gain * spread / 2.5
        )
    scale = gain * spread * PATTERN_PEAK / Fp8Tensor.largest
    return (
        Fp8Tensor().quantize_with(rows.mul_(gain), scale) for rows in unquantized_rows(case, name, matrices, expert)
    )


def _drawn(case: Case, name: str, matrices: Matrices, expert: int, rms: float) -> Iterator[EncodedRows]:
    rng = generator(case, name, (matrices.rows, matrices.columns), expert)
    for rows in matrices.row_ranges():
        yield matrices.format.draw(rows.stop - rows.start, matrices.columns, rms, case.weights, rng)


def _random_rms(case: Case, name: str, columns: int, expert: int) -> float:
    """Unit inputs give unit outputs, which puts the gate in SiLU's curved range."""
    rms: float = columns**-0.5 * _reach(case, name)
    if case.weights != "wide_scales":
        return rms
    # What up gains, down gives back, so that every expert still counts in the output.
    exponent = float(np.linspace(-WIDE_EXPONENT, WIDE_EXPONENT, case.experts)[expert].round())
    return float(rms * 2.0 ** {"up": exponent, "down": -exponent}.get(name, 0))


def unquantized_rows(case: Case, name: str, matrices: Matrices, expert: int) -> Iterator[Tensor]:
    """The unquantized matrix, a few rows at a time. It is made again whenever needed, and never kept."""
    if case.source:
        yield from real_layer(case.source).values(name, matrices, expert)
        return
    rng = generator(case, case.weights, name, matrices.rows, matrices.columns, expert)
    for rows in matrices.row_ranges():
        count = rows.stop - rows.start
        if case.weights == "random":
            yield normal(count, matrices.columns, rng).div_(100)
        else:
            yield _structured(case.weights, count, matrices.columns, rng)


def _structured(pattern: str, rows: int, columns: int, rng: np.random.Generator) -> Tensor:
    groups = -(-columns // PATTERN_GROUP)
    magnitudes = {
        "uniform_scale": torch.full((groups,), 0.02),
        "alternating_scale": 0.015 * (1 + torch.arange(groups) % 2),
        "ramp_scale": torch.linspace(0.005, 0.04, groups),
    }[pattern]
    # Rows alternate in sign. Each pair's signs are random per group, so that no two matrices are equal.
    first = torch.from_numpy(rng.integers(2, size=(-(-rows // 2), groups), dtype=np.int8)) * 2 - 1
    signs = torch.stack([first, -first], 1).flatten(0, 1)[:rows]
    ramp = torch.linspace(-0.0005, 0.0005, PATTERN_GROUP)
    return ((signs * magnitudes)[..., None] + ramp).flatten(1)[:, :columns].contiguous()
