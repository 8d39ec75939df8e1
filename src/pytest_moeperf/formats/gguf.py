"""llama.cpp's block formats. A block holds its own scales, so `data` is just bytes: uint8 [N, bytes in a row].

The `gguf` package decodes them, so the reference owes nothing to a library under test. It cannot quantize most of
them. Real weights get ggml's quantizer, which searches for good scales. Patterns, whose bytes must be the same on every
machine, and real weights where there is no ggml, get plain rounding.
"""

import math
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from ..core.errors import BadInput
from .base import RUN, EncodedRows, Format, draw_scales, random_bytes
from .fp4 import Mxfp4
from .ggml_build import FOLDER_VARIABLE, quantizer
from .nibbles import unpack


class Gguf(Format):
    data_dtype = torch.uint8
    probe_step = 256
    styles: ClassVar[tuple[str, ...]] = ("drawn", "zero_scales", "signed_scales", "extreme_codes")

    type_id: ClassVar[int]
    """Its number in GGUF files, and in ggml."""
    block: ClassVar[int] = 256
    block_bytes: ClassVar[int]
    scale_at: ClassVar[int] = 0
    """Where a block's own scale lies. Any bytes at all are valid in the other places."""
    unit_rms: ClassVar[float]
    """Root mean square of the weights of random bytes, when the block's scale is 1."""
    extremes: ClassVar[tuple[float, float]]
    """The values of the least and the greatest code."""
    needs_importance: ClassVar[bool] = False

    def quantize_blocks(self, values: Tensor) -> list[Tensor]:
        """From [blocks, weights], the fields of each block in order."""
        raise BadInput(self.why_not_quantized() or self.name)

    def quantize_real(self, values: Tensor) -> EncodedRows:
        if not (quantize := quantizer()):
            return self.quantize(values)
        (rows, columns), values = values.shape, values.float().contiguous()
        data = torch.empty(self.layout(rows, columns)[0][0], dtype=torch.uint8)
        # Without an importance for each column, it refuses the smallest types, or spoils them.
        even = torch.ones(columns) if self.needs_importance else torch.empty(0)
        quantize(self.type_id, values.data_ptr(), data.data_ptr(), 0, rows, columns, even.data_ptr() or None)
        return EncodedRows(data)

    def scale_bytes(self, scales: Tensor) -> Tensor:
        return _half(scales).view(torch.uint8)

    def draw(self, rows: int, columns: int, rms: float, style: str, rng: np.random.Generator) -> EncodedRows:
        count = rows * columns // self.block
        scales = draw_scales((count, 1), style, rng) * rms
        if style == "extreme_codes":
            runs = torch.from_numpy(rng.choice(np.array(self.extremes, np.float32), (count, self.block // RUN)))
            values = runs.repeat_interleave(RUN, 1) * scales / max(map(abs, self.extremes))
            return self.quantize(values.view(rows, columns))
        self.put_scales(blocks := random_bytes(count, self.block_bytes, rng), scales / self.unit_rms)
        return EncodedRows(blocks.view(rows, -1))

    def put_scales(self, blocks: Tensor, scales: Tensor) -> None:
        stored = self.scale_bytes(scales)
        blocks[:, self.scale_at : self.scale_at + stored.shape[1]] = stored

    def quantize(self, values: Tensor) -> EncodedRows:
        fields = self.quantize_blocks(values.float().reshape(-1, self.block))
        return EncodedRows(torch.cat([field.view(torch.uint8) for field in fields], 1).view(len(values), -1))

    def decode(self, encoded: EncodedRows) -> Tensor:
        return decode_blocks(encoded.data, self.type_id)

    def layout(self, rows: int, columns: int) -> list[tuple[tuple[int, int], torch.dtype]]:
        return [((rows, columns // self.block * self.block_bytes), torch.uint8)]

    def why_unsupported(self, rows: int, columns: int) -> str | None:
        if columns % self.block:
            return f"{self.name} weights need widths in multiples of {self.block}, not {columns}"
        return None


class Q4_0(Gguf):
    name, type_id, block, block_bytes, unit_rms, extremes = "q4_0", 2, 32, 18, 4.64, (-8, 7)

    def quantize_blocks(self, values: Tensor) -> list[Tensor]:
        scale = _half(_peak(values) / -8)
        return [scale, _packed(_rounded(values, scale, -8, 7) + 8, 4, 16)]


class Q8_0(Gguf):
    name, type_id, block, block_bytes, unit_rms, extremes = "q8_0", 8, 32, 34, 73.9, (-127, 127)

    def quantize_blocks(self, values: Tensor) -> list[Tensor]:
        scale = _half(_peak(values).abs() / 127)
        return [scale, _rounded(values, scale, -127, 127).to(torch.int8)]


class GgufMxfp4(Gguf):
    name, type_id, block, block_bytes, unit_rms, extremes = "gguf_mxfp4", 39, 32, 17, 2.93, (-6, 6)
    styles = ("drawn", "zero_scales", "wide_scales", "extreme_codes")

    def scale_bytes(self, scales: Tensor) -> Tensor:
        return scales.log2().ceil_().clamp_(-126, 127).add_(127).to(torch.uint8)

    def quantize_blocks(self, values: Tensor) -> list[Tensor]:
        exponent = self.scale_bytes(_peak(values).abs() / 6)
        codes = unpack(Mxfp4().encode(values * torch.exp2(127 - exponent.float())))
        return [exponent, _packed(codes, 4, 16)]


class _WithMinimum(Gguf):
    """weight = scale * step * code - scale of minimums * minimum, with a 6-bit step and minimum for each 32."""

    top: ClassVar[int]
    extremes = (-1, 1)

    def scale_bytes(self, scales: Tensor) -> Tensor:
        # The second scale makes the mean weight zero.
        return super().scale_bytes(torch.cat([scales, scales * self.top / 2], 1))

    def head_and_codes(self, values: Tensor) -> tuple[list[Tensor], Tensor]:
        parts = values.view(len(values), 8, 32)
        low = -parts.amin(2).clamp(max=0)
        low_scale = _half(low.amax(1, keepdim=True) / 63)
        minimums = _rounded(low, low_scale, 0, 63)
        raised = parts + (minimums * low_scale)[..., None]
        wanted = raised.amax(2).clamp(min=0) / self.top
        scale = _half(wanted.amax(1, keepdim=True) / 63)
        steps = _rounded(wanted, scale, 0, 63)
        codes = _rounded(raised, (steps * scale)[..., None], 0, self.top).flatten(1)
        # The first four of each kind have a byte each, whose spare bits hold the tops of the other four.
        firsts = [(values[:, :4] | (values[:, 4:] >> 4 << 6)).to(torch.uint8) for values in (steps, minimums)]
        rest = _packed(torch.cat([steps[:, 4:], minimums[:, 4:]], 1), 4, 4)
        return [scale, low_scale, *firsts, rest], codes


class Q4_K(_WithMinimum):
    name, type_id, block_bytes, unit_rms, top = "q4_k", 12, 144, 258, 15

    def quantize_blocks(self, values: Tensor) -> list[Tensor]:
        head, codes = self.head_and_codes(values)
        return [*head, _packed(codes, 4, 32)]


class Q5_K(_WithMinimum):
    name, type_id, block_bytes, unit_rms, top = "q5_k", 13, 176, 527, 31

    def quantize_blocks(self, values: Tensor) -> list[Tensor]:
        head, codes = self.head_and_codes(values)
        return [*head, _packed(codes >> 4, 1, 32), _packed(codes, 4, 32)]


class Q6_K(Gguf):
    """weight = scale * step * code, with a signed byte as the step of each 16."""

    name, type_id, block_bytes, scale_at, unit_rms, extremes = "q6_k", 14, 210, 208, 1365, (-32, 31)

    def quantize_blocks(self, values: Tensor) -> list[Tensor]:
        parts = values.view(len(values), 16, 16)
        scale, steps = _two_levels(_peak(parts)[..., 0] / -32, 128)
        codes = _rounded(parts, (steps * scale)[..., None], -32, 31).flatten(1) + 32
        return [_packed(codes, 4, 64), _packed(codes >> 4, 2, 32), steps.to(torch.int8), scale]


class Iq4Xs(Gguf):
    """A code picks one of 16 uneven levels, and each 32 have a signed 6-bit step."""

    name, type_id, block_bytes, unit_rms, extremes = "iq4_xs", 23, 136, 1243, (-127, 113)

    def quantize_blocks(self, values: Tensor) -> list[Tensor]:
        from gguf.quants import IQ4_NL

        parts, levels = values.view(len(values), 8, 32), torch.tensor(IQ4_NL.kvalues, dtype=torch.float32)
        scale, steps = _two_levels(_peak(parts)[..., 0] / -127, 32)
        units = (parts / (steps * scale)[..., None]).nan_to_num_(0)
        codes = torch.bucketize(units, (levels[1:] + levels[:-1]) / 2).flatten(1)
        return [scale, _packed((steps + 32) >> 4, 2, 1), _packed(steps + 32, 4, 1), _packed(codes, 4, 16)]


class _Rarer(Gguf):
    """Only ggml quantizes these."""

    styles: ClassVar[tuple[str, ...]] = ("drawn", "zero_scales", "signed_scales")
    centre: ClassVar[float] = 0
    """For a block with a second scale, the multiple of the first that makes the mean weight zero."""

    def scale_bytes(self, scales: Tensor) -> Tensor:
        return super().scale_bytes(torch.cat([scales, scales * self.centre], 1) if self.centre else scales)

    def quantize(self, values: Tensor) -> EncodedRows:
        return self.quantize_real(values) if quantizer() else super().quantize(values)

    def why_not_quantized(self) -> str | None:
        return None if quantizer() else f"only ggml quantizes {self.name}; name a build of it in {FOLDER_VARIABLE}"


class Iq1M(_Rarer):
    name, type_id, block_bytes, unit_rms = "iq1_m", 29, 56, 7.19
    needs_importance = True

    def put_scales(self, blocks: Tensor, scales: Tensor) -> None:
        """The scale is spread over the top nibbles of the last four 16-bit words."""
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | unpack(self.scale_bytes(scales)) << 4


def _rarer(name: str, type_id: int, block: int, block_bytes: int, unit_rms: float, **more: float) -> Gguf:
    facts = {"name": name, "type_id": type_id, "block": block, "block_bytes": block_bytes, "unit_rms": unit_rms}
    # Pickle finds a class by its name in this module.
    kind = globals()[name] = type(name, (_Rarer,), {"__module__": __name__, **facts, **more})
    return cast(Gguf, kind())


def decode_blocks(data: Tensor, type_id: int) -> Tensor:
    # Workers import this module, and their interpreter need not have the package.
    import gguf

    # It takes 16 rows at a time, and short ones are mostly overhead. Blocks are independent, so rows are joined.
    joined = data.numpy().reshape(math.gcd(len(data), 64), -1)
    return torch.from_numpy(gguf.dequantize(joined, gguf.GGMLQuantizationType(type_id))).view(len(data), -1)


def _half(scales: Tensor) -> Tensor:
    return scales.to(torch.float16)


def _peak(values: Tensor) -> Tensor:
    """The value of greatest magnitude along the last axis, with its sign."""
    return values.gather(-1, values.abs().argmax(-1, keepdim=True))


def _rounded(values: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    return (values / scales.float()).nan_to_num_(0).round_().clamp_(low, high).to(torch.int32)


def _two_levels(wanted: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """A block's scale, and the signed steps whose products with it come nearest to the wanted scales."""
    scale = _half(_peak(wanted) / -most)
    return scale, _rounded(wanted, scale, -most, most - 1)


def _packed(codes: Tensor, bits: int, run: int) -> Tensor:
    """The low bits of each code. A run of codes fills the low end of as many bytes, and the next runs lie above it."""
    planes = codes.reshape(len(codes), -1, 8 // bits, run) & ((1 << bits) - 1)
    return (planes << torch.arange(0, 8, bits)[:, None]).sum(2).flatten(1).to(torch.uint8)


GGUF = (Q4_0(), Q8_0(), Q4_K(), Q5_K(), Q6_K(), Iq4Xs(), GgufMxfp4())
# llama.cpp falls back on the types with blocks of 32 where a width is no multiple of 256.
RARER_GGUF = (
    _rarer("q2_k", 10, 256, 84, 13.9, scale_at=80, centre=1.5),
    _rarer("q3_k", 11, 256, 110, 43.4, scale_at=108),
    _rarer("q4_1", 3, 32, 20, 4.61, centre=-7.5),
    _rarer("q5_0", 6, 32, 22, 9.25),
    _rarer("q5_1", 7, 32, 24, 9.24, centre=-15.5),
    _rarer("iq4_nl", 20, 32, 18, 67.5),
    _rarer("iq3_s", 21, 256, 110, 140),
    _rarer("iq3_xxs", 18, 256, 98, 142),
    _rarer("iq2_s", 22, 256, 82, 56.5),
    _rarer("iq2_xs", 17, 256, 74, 55.8, needs_importance=True),
    _rarer("iq2_xxs", 16, 256, 66, 53.1, needs_importance=True),
    _rarer("iq1_s", 19, 256, 50, 7.21, needs_importance=True),
    Iq1M(),
)
