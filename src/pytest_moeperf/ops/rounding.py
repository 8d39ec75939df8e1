"""A kernel's declared arithmetic, carried out in torch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from itertools import accumulate

import torch
from torch import Tensor

from ..core.arithmetic import TF32, Arithmetic
from ..formats.matrices import Matrices
from .quantizing import as_tf32, quantized, saturated

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Root mean square of the relative error of one rounding, in units of the dtype's epsilon.
_ROUNDING_RMS = 0.21
# Relative error of quantizing normal activations once.
_QUANTIZING_RMS = {"int8": 0.009, "fp8": 0.027, "mxfp8": 0.027, "nvfp4": 0.095, "mxfp4": 0.115}
# This one is for both operands. It always errs downwards, so it adds up faster than the others.
_QUANTIZING_RMS[TF32] = 0.0013
# A sweep has dozens of cases on each small layer, and decoding is half of the work. This many weights are kept decoded.
_KEPT_WEIGHTS = 8 << 20
_Held = list[tuple[Tensor, Tensor | None]]


class Emulation:
    def __init__(self, arithmetic: Arithmetic, dtype: torch.dtype) -> None:
        self.arithmetic = arithmetic
        self.dtype = dtype
        self.intermediates = DTYPES[arithmetic.intermediates] if arithmetic.intermediates else dtype

    def round(self, values: Tensor) -> Tensor:
        return values.to(self.intermediates).float()

    def of_matmul(self, name: str) -> "Emulation":
        """For one of a layer's matrices."""
        if name == "down" or not self.arithmetic.quantized_input:
            return self
        return Emulation(self.arithmetic.with_exact_input(), self.dtype)

    def mix(self, routing_weights: Tensor) -> Tensor:
        return routing_weights.to(DTYPES[self.arithmetic.routing_weights or "fp32"]).float()

    def add_rows(self, total: Tensor, places: Tensor, rows: Tensor, loads: Sequence[int]) -> None:
        """The rows are those of several experts, each with its load. A total may be rounded after each expert."""
        if not self.arithmetic.rounded_total:
            total.index_add_(0, places, rows)
            return
        for own_places, own_rows in zip(places.split(list(loads)), self.round(rows).split(list(loads)), strict=True):
            total[own_places] = self.round(total.index_add_(0, own_places, own_rows)[own_places])

    def products(
        self, exact: Tensor, emulated: Tensor, matrices: Matrices, expert: int, peaks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`exact @ W.T` in float64 and `emulated @ W.T` as the kernel would, decoding W once for both.

        A scale per tensor needs `peaks`: the largest magnitude in each row's call, as a column.
        """
        return self.grouped_products(exact, emulated, matrices, {expert: len(exact)}, peaks=peaks)

    def grouped_products(
        self,
        exact: Tensor,
        emulated: Tensor,
        matrices: Matrices,
        loads: Mapping[int, int],
        slices: int = 1,
        peaks: Tensor | None = None,
        saturates: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """The same for the rows of several experts, one after another. `loads` has each expert's number of rows.

        With several slices of K, both use the weights that the kernel holds once it has loaded each slice.
        Unless `saturates` is off, static scales cut `exact` off too.
        """
        inputs = emulated.chunk(slices, 1)
        static_scales = self.static_scales(matrices, loads)
        operands = [self.operand(values, static_scales, peaks) for values in inputs]
        if static_scales is not None and saturates:
            exact = saturated(exact, self.arithmetic, static_scales)
        exact_output = exact.new_empty(len(exact), matrices.rows)
        by_slice = [emulated.new_empty(len(exact), matrices.rows) for _ in inputs]
        for (expert, load), end in zip(loads.items(), accumulate(loads.values()), strict=True):
            rows = slice(end - load, end)
            for columns, held in zip(matrices.row_ranges(), _decoded(matrices, expert, slices), strict=True):
                weights = held[0][0] if slices == 1 else torch.cat([decoded for decoded, _ in held], 1)
                exact_output[rows, columns] = exact[rows] @ weights.double().T
                for output, values, operand, (decoded, offsets) in zip(by_slice, inputs, operands, held, strict=True):
                    output[rows, columns] = self._matmul(values[rows], operand[rows], decoded, offsets)
        return exact_output, reduce(torch.add, map(self.round, by_slice))

    def _matmul(self, values: Tensor, operand: Tensor, decoded: Tensor, offsets: Tensor | None) -> Tensor:
        if self.arithmetic.weights:
            decoded = decoded.to(DTYPES[self.arithmetic.weights]).float()
        if self.arithmetic.activations == TF32:
            decoded = as_tf32(decoded)
        output = self._sum_in_parts(operand, decoded)
        if self.arithmetic.offset_on_exact_input and offsets is not None:
            output += (values - operand).unflatten(1, (offsets.shape[1], -1)).sum(2) @ offsets.T
        return output

    def rounding_noise(self, roundings: int, depth: int) -> float:
        """The relative error to expect of so many roundings, and of float32 sums of `depth` terms in any order."""
        coarsest = max(torch.finfo(dtype).eps for dtype in (self.intermediates, self.dtype))
        return _ROUNDING_RMS * math.sqrt(roundings * coarsest**2 + depth * torch.finfo(torch.float32).eps ** 2)

    def typical_error(self, roundings: int, quantizings: int, depth: int) -> float:
        """The relative error of this arithmetic on normal inputs, known without a reference."""
        further = self.arithmetic.partial_sums / 2 + bool(self.arithmetic.weights) * quantizings
        once = _QUANTIZING_RMS.get(self.arithmetic.activations or "", 0)
        # Codes without their offset are twice as large as the weights.
        quantizing = once * math.sqrt(quantizings) * (2 if self.arithmetic.offset_on_exact_input else 1)
        return math.hypot(self.rounding_noise(roundings + int(further), depth), quantizing)

    def _sum_in_parts(self, operand: Tensor, decoded: Tensor) -> Tensor:
        if self.arithmetic.partial_sums == 1:
            return operand @ decoded.T
        parts = zip(*(matrix.chunk(self.arithmetic.partial_sums, 1) for matrix in (operand, decoded)), strict=True)
        partial_sums: list[Tensor] = [left @ right.T for left, right in parts]
        return reduce(lambda total, part: self.round(total) + self.round(part), partial_sums)

    def operand(self, values: Tensor, static_scales: Tensor | None = None, peaks: Tensor | None = None) -> Tensor:
        """What a matmul makes of its input."""
        if self.arithmetic.quantizes:
            return quantized(values, self.arithmetic, static_scales, peaks)
        if self.arithmetic.activations == TF32:
            return as_tf32(values)
        return values.to(DTYPES[self.arithmetic.activations]).float() if self.arithmetic.activations else values

    def static_scales(self, matrices: Matrices, loads: Mapping[int, int]) -> Tensor | None:
        """One for each row, as a column."""
        if not self.arithmetic.static_scales or matrices.input_scales is None:
            return None
        if self.arithmetic.per_tensor:
            return matrices.input_scales.max().expand(sum(loads.values()), 1)
        return matrices.input_scales[list(loads)].repeat_interleave(torch.tensor(list(loads.values())))[:, None]


def _decoded(matrices: Matrices, expert: int, slices: int) -> Iterable[_Held]:
    """An expert's matrix, a few rows at a time."""
    encoded = (matrices.encoded_rows(expert, rows) for rows in matrices.row_ranges())
    loaded = (matrices.format.loaded_in_slices(chunk, slices) for chunk in encoded)
    parts = ([(matrices.globally_scaled(part, expert), offsets) for part, offsets in sliced] for sliced in loaded)
    if len(matrices.data) * matrices.rows * matrices.columns > _KEPT_WEIGHTS:
        return parts
    if expert not in (kept := _kept(matrices, slices)):
        kept[expert] = list(parts)
    return kept[expert]


# These are the matrices of two layers, since the next one's references are made meanwhile.
@lru_cache(maxsize=6)
def _kept(matrices: Matrices, slices: int) -> dict[int, list[_Held]]:
    return {}


def forget_decoded() -> None:
    _kept.cache_clear()
