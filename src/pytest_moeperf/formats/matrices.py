"""One matrix for each expert, in a weight format."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core.shared_memory import shared_empty
from .base import ROWS_AT_ONCE, EncodedRows, Format


@dataclass(frozen=True, eq=False)
class Matrices:
    """`data`, `scales` and `offsets` have the expert first, then the format's layout of one matrix."""

    format: Format
    rows: int
    columns: int
    data: Tensor = field(repr=False)
    scales: Tensor | None = field(default=None, repr=False)
    offsets: Tensor | None = field(default=None, repr=False)
    bias: Tensor | None = field(default=None, repr=False)
    """[experts, rows], in the dtype of the activations."""
    global_scales: Tensor | None = field(default=None, repr=False)
    """float32 [experts], by which NVFP4's matrices are multiplied. A grouped GEMM has them in its alpha instead."""
    input_scales: Tensor | None = field(default=None, repr=False)
    """float32 [experts]: the static scale of the matmul's input, by which that is divided before it is quantized."""

    @classmethod
    def allocate(cls, weight_format: Format, experts: int, rows: int, columns: int) -> "Matrices":
        tensors = [
            shared_empty((experts, *(shape[::-1] if weight_format.transposed else shape)), dtype)
            for shape, dtype in weight_format.layout(rows, columns)
        ]
        return cls(weight_format, rows, columns, *tensors)

    def decode(self, expert: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """One expert's matrix, [rows, columns]."""
        decoded = torch.empty(self.rows, self.columns, dtype=dtype)
        for rows in self.row_ranges():
            decoded[rows] = self.globally_scaled(self.format.decode(self.encoded_rows(expert, rows)), expert)
        return decoded

    def globally_scaled(self, decoded: Tensor, expert: int) -> Tensor:
        return decoded if self.global_scales is None else decoded * self.global_scales[expert]

    def rolled(self) -> "Matrices":
        """A copy in which each expert has the matrix of the one before it."""
        tensors = {name: value.roll(1, 0) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def row_ranges(self) -> Iterator[slice]:
        # Narrow matrices take more rows at once, or the work would be all overhead.
        step = ROWS_AT_ONCE * max(1, 4096 // self.columns)
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def encoded_rows(self, expert: int, rows: slice) -> EncodedRows:
        """Views of some rows, with N outermost whatever the storage order."""

        def view(tensor: Tensor, step: int) -> Tensor:
            matrix = tensor[expert].T if self.format.transposed else tensor[expert]
            return matrix[rows.start // step : -(-rows.stop // step)]

        per_group = (
            view(tensor, self.format.row_group) for tensor in (self.scales, self.offsets) if tensor is not None
        )
        return EncodedRows(view(self.data, 1), *per_group)

    def store(self, expert: int, rows: slice, encoded: EncodedRows) -> None:
        for target, source in zip(self.encoded_rows(expert, rows), encoded, strict=True):
            if target is not None and source is not None:
                target.copy_(source)
