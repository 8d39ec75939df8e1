"""A user's weights as the suite's `Matrices`. They stay where they are, and are read a few rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from ..core.arithmetic import BLOCK_SCALED
from ..core.errors import BadInput, one_of
from ..formats import FORMATS, nibbles
from ..formats.base import EncodedRows, Format
from ..formats.fp8 import Fp8Block, Mxfp8
from ..formats.gguf import Gguf
from ..formats.int4 import Int4
from ..formats.matrices import Matrices
from ..ops.expert_threads import MOST_AT_ONCE
from ..ops.rounding import DTYPE_NAMES
from .arguments import FLOATS, INTEGERS, described, dtype_name, tensor_of
from .scale_layouts import E2M1, E4M3, E8M0, PACKINGS, ScaleLayout, scale_layouts

# These formats differ from another only in what the tensors themselves tell.
SAME_AS = {"int4_fp16": "int4", "gptq": "int4", "int8_k_fp16": "int8_k"}
Scales = tuple[Tensor | None, Tensor | None]
"""An expert's scales and offsets."""


class _Fp8Rows(Fp8Block):
    """For blocks of another height, or ones that gate and up share, each row gets its scales."""

    row_group = 1


@dataclass(frozen=True, eq=False)
class GivenMatrices(Matrices):
    """`data` is a view of the user's tensor, on its device."""

    scales_of: Callable[[int], Scales] = field(default=lambda expert: (None, None), repr=False)

    def encoded_rows(self, expert: int, rows: slice) -> EncodedRows:
        data, step = self.data[expert, rows].cpu().contiguous(), self.format.row_group
        if self.format.data_dtype == torch.int8 and data.dtype != torch.int8:
            # Unsigned codes have a zero point of 128.
            data = (data.view(torch.uint8) ^ 0x80).view(torch.int8)
        elif isinstance(self.format, Int4) and data.dtype == torch.int8:
            # Signed bytes hold signed nibbles, and the format's have a zero point of 8.
            data = data.view(torch.uint8) ^ 0x88
        elif self.format.values_per_element > 1:
            data = data.view(torch.uint8)
        own = slice(rows.start // step, -(-rows.stop // step))
        return EncodedRows(data, *(values if values is None else values[own] for values in self.scales_of(expert)))


@dataclass(frozen=True, eq=False)
class Given:
    """The tensors of one [experts, N, K] argument."""

    name: str
    data: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    swizzled: bool = False
    parts: int = 1
    """The matrices that lie in its rows, which are two for gate and up."""
    is_transposed: bool = False
    is_single: bool = False
    """The user gave one matrix, and we put a dimension of 1 before it."""

    @classmethod
    def of(cls, name: str, data: object, scales: object, zero_points: object, swizzled: bool) -> "Given":
        codes = tensor_of(name, data, PACKINGS)
        # transformers holds MXFP4 as blocks of 16 bytes.
        codes = codes.flatten(2) if codes.dim() == 4 and codes.dtype not in FLOATS else codes
        if codes.dim() != 3 or not codes.numel():
            raise BadInput(f"{name} is {[*codes.shape]}, and must have a matrix for each expert: [experts, N, K]")
        if isinstance(scales, int | float):
            scales = torch.tensor(float(scales))
        factors = None if scales is None else tensor_of(f"{name}_scale", scales)
        factors = None if factors is None else _by_expert(factors, len(codes))
        zeros = None if zero_points is None else tensor_of(f"{name}_zp", zero_points, INTEGERS)
        return cls(name, codes, factors, zeros, swizzled)

    @property
    def transposed(self) -> "Given":
        def flipped(tensor: Tensor | None) -> Tensor | None:
            return tensor.mT if tensor is not None and tensor.dim() == 3 and not self.swizzled else tensor

        scales, zero_points = flipped(self.scales), flipped(self.zero_points)
        return replace(self, data=self.data.mT, scales=scales, zero_points=zero_points, is_transposed=True)

    def shown(self, shape: Sequence[int]) -> list[int]:
        """As the user knows it."""
        return [*shape[self.is_single :]]

    @property
    def described(self) -> str:
        return f"{self.name} in {dtype_name(self.data.dtype)} {self.shown(self.data.shape)}"

    def widths(self, columns: int, format: str | None) -> list[int]:
        """The sizes that its last dimension may have, for rows of so many weights."""
        if isinstance(named := FORMATS.get(format or ""), Gguf):
            return [] if named.why_unsupported(1, columns) else [named.matrix_bytes(1, columns)]
        return [columns // packed for packed in PACKINGS[self.data.dtype] if columns % packed == 0]

    def bits(self, columns: int) -> int:
        return 8 * self.data.shape[2] * self.data.itemsize // columns


def _by_expert(scales: Tensor, experts: int) -> Tensor:
    if scales.dtype == torch.int32 and scales.dim():
        # Kernels take bytes of scales four at a time.
        scales = scales.contiguous().view(torch.uint8)
    if scales.numel() == 1:
        return scales.reshape(1).expand(experts)
    # A quantizer that is given all the experts at once may return their scales one below the other.
    is_joined = scales.dim() <= 2 and len(scales) > 2 * experts and len(scales) % experts == 0
    return scales.unflatten(0, (experts, -1)) if is_joined else scales


@dataclass(frozen=True, eq=False)
class Reading:
    """What a `Given` turned out to be."""

    given: Given
    columns: int
    format: Format
    layout: ScaleLayout | None = None

    def __str__(self) -> str:
        scales = f", with scales {self.layout.meaning}" if self.layout else ""
        if self.format.name.startswith("int") and self.given.zero_points is None:
            scales += " and no zero points"
        return f"{self.format.name}{scales}{', held transposed' if self.given.is_transposed else ''}"

    def matrices(self, rows: slice = slice(None)) -> Matrices:
        data = self.given.data.view(torch.uint8) if self.given.data.dtype == E2M1 else self.given.data
        matrices = GivenMatrices(self.format, data[:, rows].shape[1], self.columns, data[:, rows])
        if self.layout is None:
            return matrices
        start, _, step = rows.indices(data.shape[1])
        if isinstance(self.format, Fp8Block) and (self.layout.rows, start % 128, step) != (128, 0, 1):
            matrices = replace(matrices, format=_Fp8Rows(self.format.group))
        scales_of = partial(self._scales, self.layout, rows, matrices.format.row_group)
        return replace(matrices, scales_of=lru_cache(MOST_AT_ONCE)(scales_of))

    def _scales(self, layout: ScaleLayout, rows: slice, row_group: int, expert: int) -> Scales:
        given, count = self.given, self.given.data.shape[1]
        assert given.scales is not None
        stored = given.scales[expert].cpu()
        if stored.itemsize == 1:
            stored = stored.view(E4M3 if layout.format == "nvfp4" else E8M0)
        scales = layout.by_row(layout.unswizzled(stored.float()) if given.swizzled else stored.float(), count)
        if given.zero_points is not None:
            offsets = -scales * self._signed_zero_points(given.zero_points[expert].cpu(), count)
            return scales[rows], offsets[rows]
        scales = scales[rows][::row_group]
        return self.format.store_scales(scales) if isinstance(self.format, Mxfp8) else scales, None

    def _signed_zero_points(self, stored: Tensor, rows: int) -> Tensor:
        bits, stored = self.given.bits(self.columns), stored.reshape(len(stored), -1)
        if len(stored) < rows:
            by_group = stored.T.flatten().clone().view(torch.uint8).view(stored.shape[1], -1)
            stored = (nibbles.unpack(by_group) if bits == 4 else by_group).T[:rows]
        return stored.float() - (0 if stored.dtype == torch.int8 else 1 << (bits - 1))


def read_together(givens: Sequence[Given], columns: Sequence[int], formats: Sequence[str | None]) -> list[Reading]:
    """They are in one format, unless each has its own named. One that is not named is inferred."""
    options = [_readings(*arguments) for arguments in zip(givens, columns, formats, strict=True)]
    if all(formats):
        return [readings[0] for readings in options]
    for first in options[0]:
        alike = [next((own for own in readings if _is_alike(own, first)), None) for readings in options]
        if all(alike):
            return [reading for reading in alike if reading]
    kinds = " and ".join(f"{own[0].given.name} is {own[0].format.name}" for own in options)
    raise BadInput(f"by their dtypes and scales, {kinds}; they must be in one format")


def _is_alike(reading: Reading, other: Reading) -> bool:
    return reading.format.name == other.format.name


def _refuse_ambiguous(given: Given, scales: Tensor, layouts: Sequence[ScaleLayout]) -> None:
    """Other layouts that fit one shape give the same weights."""
    names = [layout.format for layout in layouts]
    if "mxfp4" not in names or len(set(names)) == 1 or given.name == "x":
        return
    # Any scale that is no power of two rules MXFP4 out.
    if scales.dtype == E4M3 or (given.data.itemsize == 1 and (scales[0].cpu().float().frexp().mantissa == 0.5).all()):
        raise BadInput(f"{given.described} may be {' or '.join(map(repr, names))}; say which with format=")


def _readings(given: Given, columns: int, format: str | None) -> list[Reading]:
    name, data = given.name, given.data
    if format is not None:
        one_of("format", str(format), FORMATS)
    is_gguf = isinstance(FORMATS.get(format or ""), Gguf)
    if is_gguf or data.dtype in FLOATS:
        if given.scales is not None or given.zero_points is not None or given.swizzled:
            kind = format if is_gguf else dtype_name(data.dtype)
            raise BadInput(f"{name} is {kind}, which has no scales to give or to swizzle, and no zero points")
        own = format if is_gguf and data.dtype == torch.uint8 else DTYPE_NAMES.get(data.dtype)
        if own is None or format not in (None, own):
            raise BadInput(f"{name} is {described(data)}, which is not {format}")
        return [Reading(given, columns, FORMATS[own])]
    if given.scales is None:
        raise BadInput(f"{given.described} needs {name}_scale")
    tensors = f"{given.described} with {name}_scale in {dtype_name(given.scales.dtype)}"
    sizes = (data.shape[1], columns, given.parts)
    layouts = list(scale_layouts(data.dtype, given.bits(columns), given.scales.dtype, *sizes))
    if not layouts:
        raise BadInput(f"no format has {tensors}")
    if format is not None:
        possible = ", ".join(dict.fromkeys(layout.format for layout in layouts))
        layouts = [layout for layout in layouts if layout.format == SAME_AS.get(format, format)]
        if not layouts:
            raise BadInput(f"{tensors} is not {format}; by the dtypes it can be {possible}")
    has_experts = given.scales.shape[:1] == data.shape[:1]
    fitting = [layout for layout in layouts if has_experts and layout.fits(given.scales, given.swizzled)]
    if not fitting:
        raise BadInput(_shapes_that_fit(given, given.scales, layouts))
    _refuse_ambiguous(given, given.scales, fitting)
    _check_zero_points(given, fitting[0], given.bits(columns))
    return [Reading(given, columns, _format_of(layout, given.scales), layout) for layout in fitting]


def _format_of(layout: ScaleLayout, scales: Tensor) -> Format:
    in_fp16 = FORMATS.get(f"{layout.format}_fp16") if scales.dtype == torch.float16 else None
    return replace(in_fp16 or FORMATS[layout.format], group=layout.group)


def _shapes_that_fit(given: Given, scales: Tensor, layouts: Sequence[ScaleLayout]) -> str:
    name, meanings = given.name, {}
    for layout in reversed([layout for layout in layouts if layout.has_groups or not given.swizzled]):
        shape = given.shown((len(given.data), *(layout.padded_shape if given.swizzled else layout.shape)))
        meanings[str(shape)] = f"{layout.format}, {layout.meaning}"
    lines = [f"{name}_scale is {given.shown(scales.shape)}. For {given.described}, these would fit:"]
    lines += [f"  {shape}: {meaning}" for shape, meaning in reversed(meanings.items())]
    if scales.dim() == 3 and str(given.shown(scales.mT.shape)) in meanings:
        lines.append(f"If the scales are held transposed, give {name}_scale.mT.")
    if not given.swizzled and any(layout.format in BLOCK_SCALED for layout in layouts):
        lines.append(f"Scales that are padded to tiles of 128 x 4 need {'x_' if name == 'x' else ''}swizzled=True.")
    return "\n".join(lines)


def _check_zero_points(given: Given, layout: ScaleLayout, bits: int) -> None:
    if (zero_points := given.zero_points) is None:
        return
    if not layout.format.startswith("int") or layout.rows > 1:
        raise BadInput(f"{given.name}_zp is for integer weights with scales in each row, and these are {layout.format}")
    (rows, groups), per_element = layout.shape, 8 * zero_points.itemsize // bits
    plain, packed = [len(given.data), rows, groups], [len(given.data), -(-rows // per_element), groups]
    if [*zero_points.shape] not in (plain, packed):
        raise BadInput(f"{given.name}_zp is {described(zero_points)}, and must be {plain}, or {packed} packed along N")
