"""A real layer's matrices, in any weight format."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

import torch
from torch import Tensor

from ..errors import BadInput
from ..formats.base import EncodedRows
from ..formats.int4 import Int4
from ..formats.matrices import Matrices
from ..models.config import read_config
from ..models.files import ModelFiles, Source
from ..models.model import Model
from .layout import PACKED, find_layout
from .tensors import Tensors


class RealLayer:
    def __init__(self, files: ModelFiles, layer: int | None) -> None:
        self._files, self._tensors = files, Tensors(files)
        shape = read_config(files.config())
        self._layout = find_layout(self._tensors, shape, layer)
        self.model: Model = replace(shape, name=f"{files.name}_L{self._layout.layer}")

    @cached_property
    def source(self) -> Source:
        sample = self._read(self._layout.places["down"].tensor, 0)[:8].contiguous().view(torch.uint8)
        fingerprint = hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:12]
        return Source(self._files, self._layout.layer, fingerprint, has_router=self._layout.router is not None)

    @cached_property
    def router(self) -> Tensor:
        """float64 [experts, hidden]"""
        assert self._layout.router is not None
        router: Tensor = self._tensors[self._layout.router][:]
        return router.double()

    def values(self, name: str, matrices: Matrices, expert: int) -> Iterator[Tensor]:
        """The matrix as the checkpoint has it, in float32, a few rows at a time."""
        stored, group = self._stored(name, matrices, expert)
        for rows in matrices.row_ranges():
            if stored.scales is None:
                values = stored.data[rows].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            else:
                values = Int4(group).decode(EncodedRows(stored.data[rows], stored.scales[rows]))
            yield values[:, : matrices.columns].contiguous()

    def encoded(self, name: str, matrices: Matrices, expert: int) -> Iterator[EncodedRows]:
        """In the format of `matrices`. int4 codes go in unchanged wherever its groups allow."""
        (stored, group), wanted = self._stored(name, matrices, expert), matrices.format
        if stored.scales is None or not (isinstance(wanted, Int4) and wanted.group and group % wanted.group == 0):
            yield from map(wanted.quantize, self.values(name, matrices, expert))
            return
        for rows in matrices.row_ranges():
            scales = stored.scales[rows].repeat_interleave(group // wanted.group, 1)
            yield EncodedRows(stored.data[rows, : matrices.columns // 8], scales[:, : matrices.columns // wanted.group])

    def _stored(self, name: str, matrices: Matrices, expert: int) -> tuple[EncodedRows, int]:
        """The rows of the first tensor-parallel rank, and the group size of packed weights."""
        place = self._layout.places[name]
        rows = slice(place.first_row, place.first_row + matrices.rows)
        data, packed = self._read(place.tensor, expert), place.tensor.endswith(PACKED)
        data = (data.T if place.transposed else data)[rows]
        scales = self._read(re.sub("packed$", "scale", place.tensor), expert)[rows] if packed else None
        columns = (self.model.intermediate if name == "down" else self.model.hidden) // (8 if packed else 1)
        if data.shape != (matrices.rows, columns) or (
            scales is not None and (scales.dim() != 2 or len(scales) != len(data) or 8 * columns % scales.shape[1])
        ):
            raise BadInput(f"the shape of {place.tensor.format(expert)}, or of its scales, is not the config's")
        if not (data if scales is None else scales).isfinite().all():
            raise BadInput(f"{place.tensor.format(expert)} holds NaN or infinity in expert {expert}")
        return EncodedRows(data, scales), 0 if scales is None else 8 * columns // scales.shape[1]

    def _read(self, name: str, expert: int) -> Tensor:
        tensor: Tensor = self._tensors[name.format(expert)][:] if "{}" in name else self._tensors[name][expert]
        return tensor


@cache
def real_layer(source: Source) -> RealLayer:
    return RealLayer(source.files, source.layer)
