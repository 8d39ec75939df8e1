"""The usual ways to misread one stored matrix: its codes, its layout, its scales."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats.fp4 import MAGNITUDES
from .parts import BLOCKS, Parts, Stack, nibble_distance

Misreading = Callable[[Stack, int], Parts]
Change = Callable[[Tensor], Tensor]
E4M3 = torch.float8_e4m3fn
OTHER_EXPERTS: dict[str, Callable[[int, int], int]] = {
    "expert 0": lambda place, experts: 0 * place,
    "the next expert": lambda place, experts: (place + 1) % experts,
    "the previous expert": lambda place, experts: (place - 1) % experts,
}


class _Levels(NamedTuple):
    d: Tensor
    steps: Tensor
    dmin: Tensor = torch.zeros(())
    minimums: Tensor = torch.zeros(())


_FromLevels = Callable[[_Levels], Tensor]


def misreadings(stack: Stack) -> Iterator[tuple[str, Misreading]]:
    """Those that this matrix's format allows."""
    sample = stack.parts(0)
    for other, choose in OTHER_EXPERTS.items():
        yield f"the weights are those of {other}", partial(_of_other_expert, choose, ())
    for cause, change in (*_layouts(stack), *_codes(stack)):
        yield cause, partial(_changed, change, ("values",))
    if sample.scales is None:
        return
    # Each nibble of a byte has its own line of code.
    if nibbles := nibble_distance(stack.stored.format):
        for cause, change in _codes(stack):
            for which, bit in (("low", 0), ("high", nibbles)):
                in_one = partial(_in_one_nibble, change, nibbles, bit)
                yield f"in the {which} nibbles, {cause}", partial(_changed, in_one, ("values",))
    for other, choose in OTHER_EXPERTS.items():
        yield f"the codes, but not the scales, are those of {other}", partial(_of_other_expert, choose, ("values",))
    for cause, change in _TRANSPOSINGS:
        yield f"the dequantized matrix {cause}", partial(_dequantized, change)
    fields: dict[str, tuple[str, ...]] = {"scales": ("scales",)}
    if sample.offsets is not None:
        fields |= {"offsets": ("offsets",), "scales and offsets": ("scales", "offsets")}
        yield "the offsets (minimums) are left out", partial(_changed, torch.zeros_like, ("offsets",))
        yield "the offsets (minimums) have the wrong sign", partial(_changed, torch.neg, ("offsets",))
        yield "the offsets are added before the scales multiply", _with_scaled_offsets
    for what, names in fields.items():
        for other, choose in OTHER_EXPERTS.items():
            yield f"the {what} are those of {other}", partial(_of_other_expert, choose, names)
        yield from ((f"the {what} {cause}", partial(_changed, change, names)) for cause, change in scale_indexings())
    for cause, change in _scale_values(stack):
        yield cause, partial(_changed, change, ("scales",))
    if sample.block == (1, stack.stored.columns):
        yield "the rows' scales are applied along K", _scaled_along_k
    if sample.block_scales is not None:
        yield from _two_levels(sample.block_offsets is not None)
    if stack.stored.global_scales is not None:
        for other, choose in OTHER_EXPERTS.items():
            yield f"the global scale is that of {other}", partial(_of_other_expert, choose, ("global_scale",))
        for cause, power in (("is left out", 0), ("is applied twice", 2), ("divides instead of multiplying", -1)):
            yield f"the global scale {cause}", partial(_changed, partial(pow, exp=power), ("global_scale",))


def lowest_code(stack: Stack) -> int | None:
    """For signed integer codes, the one that has no positive twin."""
    values = stack.parts(0).values
    lowest = float(values.min())
    return int(lowest) if lowest in (-4, -8, -16, -32, -128) and values.equal(values.round()) else None


def scale_indexings() -> Iterator[tuple[str, Change]]:
    """Wrong ways to find a weight's scale. Each gives, from a scale's row and group, where the kernel reads it."""
    # The arguments are the row, the group, and how many there are of both.
    places: list[tuple[str, Callable[[Tensor, Tensor, int, int], Tensor]]] = [
        ("of the first group serve the whole row", lambda n, k, rows, groups: n * groups),
        ("of the last group serve the whole row", lambda n, k, rows, groups: n * groups + groups - 1),
        ("of the first row serve all rows: their row stride is ignored", lambda n, k, rows, groups: k),
        ("are all taken to be the first one", lambda n, k, rows, groups: 0 * k),
        ("are read with a row stride of 1", lambda n, k, rows, groups: n + k),
        ("are read with a row stride that is one too short", lambda n, k, rows, groups: n * (groups - 1) + k),
        ("are read with a row stride that is one too long", lambda n, k, rows, groups: n * (groups + 1) + k),
        ("are read with the number of rows as their row stride", lambda n, k, rows, groups: n * rows + k),
        ("are read transposed", lambda n, k, rows, groups: k * rows + n),
        ("are read transposed", lambda n, k, rows, groups: (n * groups + k) % rows * groups + (n * groups + k) // rows),
        ("are read transposed", lambda n, k, rows, groups: k * groups + n),
        ("are read transposed", lambda n, k, rows, groups: k % rows * groups + n % groups),
        ("are indexed as if groups were twice as long", lambda n, k, rows, groups: n * groups + k // 2),
        ("are indexed as if groups were twice as long", lambda n, k, rows, groups: n * (groups // 2) + k // 2),
        ("are indexed as if groups were four times as long", lambda n, k, rows, groups: n * groups + k // 4),
        ("of every second group serve the next one too", lambda n, k, rows, groups: n * groups + k // 2 * 2),
        ("of neighbouring groups are swapped", lambda n, k, rows, groups: n * groups + (k ^ 1).clamp(max=groups - 1)),
        ("of neighbouring rows are swapped", lambda n, k, rows, groups: (n ^ 1) * groups + k),
        ("of a row are in reverse order", lambda n, k, rows, groups: n * groups + groups - 1 - k),
    ]
    yield from ((cause, partial(_gathered, place)) for cause, place in places)
    for step, word in ((1, "next"), (-1, "previous")):
        for dim, what in enumerate(("row", "group")):
            yield f"are those of the {word} {what}", partial(torch.roll, shifts=-step, dims=dim)
            yield f"are those of the {word} {what}", partial(_shifted, step, dim)
        yield f"are those of the {word} group", partial(_shifted_in_memory, step)


_TRANSPOSINGS: list[tuple[str, Change]] = [
    ("is read transposed", lambda values: values.transpose(0, 1).reshape(values.shape)),
    ("is read transposed", lambda values: values.reshape(-1, len(values), *values.shape[2:]).transpose(0, 1)),
]


def _layouts(stack: Stack) -> Iterator[tuple[str, Change]]:
    weight_format = stack.stored.format
    for cause, change in _TRANSPOSINGS:
        yield f"the matrix {cause}", change
        for packed in {weight_format.values_per_element, 2 if weight_format.values_per_element > 1 else 1} - {1}:
            yield f"the matrix {cause}", partial(_by_words, change, packed)
    yield "the row stride is N, not K", partial(_gathered, lambda n, k, rows, columns: n * rows + k)
    yield "all rows are the first one: the row stride is ignored", lambda values: values[:1].expand_as(values)
    for step in (1, -1):
        yield "the columns are off by one", partial(torch.roll, shifts=step, dims=1)
        yield "the rows are off by one", partial(torch.roll, shifts=step, dims=0)
    nibbles = nibble_distance(weight_format)
    orders: dict[str, Change] = {"neighbouring columns are swapped": lambda k: k ^ 1}
    if nibbles:
        swapped = "neighbouring columns" if nibbles == 1 else f"columns {nibbles} apart"
        orders = {} if nibbles == 1 else orders
        orders |= {
            f"{swapped} are swapped, as by swapped nibbles": lambda k: k ^ nibbles,
            "the low nibble of each byte is read for both": lambda k: k & ~nibbles,
            "the high nibble of each byte is read for both": lambda k: k | nibbles,
            "the eight nibbles of a word are in reverse order": lambda k: k ^ 7,
            "the bytes of a word are in reverse order": lambda k: k ^ 6,
        }
    yield from ((cause, partial(_in_order, order)) for cause, order in orders.items())
    for width in (8, 16, 32, 64, 128, 256, 0) if nibbles else ():
        within = f"each {width} columns" if width else "a row"
        yield f"within {within}, interleaved nibbles are unpacked as two halves", partial(_regrouped, width, (-1, 2))
        yield f"within {within}, two halves of nibbles are unpacked as interleaved", partial(_regrouped, width, (2, -1))


def _codes(stack: Stack) -> Iterator[tuple[str, Change]]:
    weight_format, sample = stack.stored.format, stack.parts(0)
    if sample.scales is None:
        if weight_format.data_dtype in (torch.bfloat16, torch.float16):
            yield _as_other_half("weights", weight_format.data_dtype)
        return
    yield "the codes lose their sign", torch.abs
    if weight_format.data_dtype == E4M3:
        yield "e4m3 codes are decoded as e5m2", partial(_reinterpreted, E4M3, torch.float8_e5m2)
        yield "e4m3 codes are read as int8", partial(_reinterpreted, E4M3, torch.int8)
        if weight_format.name != "mxfp8":
            yield "the codes are halved, as by an exponent bias of 8 (e4m3fnuz)", lambda values: values / 2
            yield "the codes are doubled, as by an exponent bias of 6", lambda values: values * 2
        yield "the codes are clamped at 240, the top of e4m3fnuz", lambda values: values.clamp(-240, 240)
        yield from _subnormals(2**-6)
    elif "fp4" in weight_format.name:
        yield "E2M1 codes are read as a sign and an integer", lambda values: _e2m1_code(values) % 8 * values.sign()
        yield "E2M1 codes are read as int4", lambda values: _e2m1_code(values) - 8
        yield "E2M1 codes are read as int4", lambda values: (_e2m1_code(values) + 8) % 16 - 8
        yield from _subnormals(1)
    elif weight_format.name.startswith("iq4"):
        yield "the codes are used without their table", lambda values: values.unique(return_inverse=True)[1] - 8.0
    else:
        yield from _integer_codes(stack)


def _integer_codes(stack: Stack) -> Iterator[tuple[str, Change]]:
    values = stack.parts(0).values
    half = 1 << max(int(values.max()).bit_length() - bool(values.min() >= 0), 0)
    yield "the codes are 1 too high, as by a zero point that is 1 too low", lambda values: values + 1
    yield "the codes are 1 too low, as by a zero point that is 1 too high", lambda values: values - 1
    yield "the codes are 0.5 too high, as by a zero point in the middle", lambda values: values + 0.5
    yield f"a zero point of {half} is subtracted once too often", lambda values: values - half
    if values.min() >= 0:
        yield "unsigned codes are read as signed", lambda values: (values + half) % (2 * half) - half
        yield "the codes lose their high bit", lambda values: values % half
        return
    yield f"the zero point of {half} is not subtracted", lambda values: values + half
    yield "signed codes are read as unsigned", lambda values: values % (2 * half)
    flipped = f"two's complement and a zero point of {half} are mixed up, which flips the top bit of the codes"
    yield flipped, lambda values: values % (2 * half) - half
    if half in (16, 32):
        yield "the codes lose the bits above their low nibble", lambda values: values % 16 - half
    for fate, value in (("has the wrong sign", half), (f"is read as {1 - half}", 1 - half), ("is read as 0", 0)):
        yield f"the lowest code, {-half}, {fate}", partial(_replaced, -half, value)


def _subnormals(least_normal: float) -> Iterator[tuple[str, Change]]:
    def as_normal(values: Tensor) -> Tensor:
        return torch.where(values.abs() < least_normal, ((values.abs() + least_normal) / 2).copysign(values), values)

    yield "subnormal codes are flushed to zero", lambda values: values * (values.abs() >= least_normal)
    yield "zero and subnormal codes are decoded as normal numbers", as_normal


def _scale_values(stack: Stack) -> Iterator[tuple[str, Change]]:
    weight_format = stack.stored.format
    yield "the scales are left out", torch.ones_like
    yield "the scales are applied twice", torch.square
    yield "the scales divide instead of multiplying", torch.reciprocal
    yield "the scales lose their sign", torch.abs
    yield "a scale of zero is taken for 1", partial(_replaced, 0, 1)
    yield "the scales are converted to fp16, whose range is too small", lambda scales: scales.half().float()
    if weight_format.name in ("nvfp4", "mxfp4", "mxfp8"):
        yield "the scales are read as if swizzled in tiles of 128 x 4", partial(_gathered, _swizzled)
        yield "the scales are swizzled in tiles of 128 x 4, and read as if they were not", _left_swizzled
    if "mxfp" in weight_format.name:
        yield "the scales are doubled, as by an exponent bias of 126", lambda scales: scales * 2
        yield "the scales are halved, as by an exponent bias of 128", lambda scales: scales / 2
        yield "the scales' exponent bytes are used as numbers", lambda scales: scales.log2() + 127
    else:
        for rounding in (torch.floor, torch.round, torch.ceil):
            yield "the scales are rounded to powers of two", partial(_to_power_of_two, rounding)
    dtype = torch.float16 if weight_format.name in BLOCKS else weight_format.scale_dtype
    if dtype in (torch.bfloat16, torch.float16):
        yield _as_other_half("scales", dtype)
    if dtype == E4M3:
        yield "e4m3 scales are decoded as e5m2", partial(_reinterpreted, E4M3, torch.float8_e5m2)
        yield "e4m3 scales are read as integers", partial(_reinterpreted, E4M3, torch.uint8)
        yield "e4m3 scales are decoded as E8M0", lambda scales: (_reinterpreted(E4M3, torch.uint8, scales) - 127).exp2()


def _two_levels(has_offsets: bool) -> Iterator[tuple[str, Misreading]]:
    """For GGUF's blocks of 256, in which a group's scale is `d` times an integer, and its offset `-dmin` times one."""

    def misread(scales: _FromLevels, offsets: _FromLevels | None, stack: Stack, place: int) -> Parts:
        parts = stack.parts(place)
        assert parts.scales is not None
        assert parts.block_scales is not None
        levels = _Levels(parts.block_scales, (parts.scales / parts.block_scales).nan_to_num(0).round())
        if parts.offsets is not None and parts.block_offsets is not None:
            minimums = (-parts.offsets / parts.block_offsets).nan_to_num(0).round()
            levels = levels._replace(dmin=parts.block_offsets, minimums=minimums)
        return replace(parts, scales=scales(levels), offsets=-offsets(levels) if offsets else parts.offsets)

    mistakes: dict[str, tuple[_FromLevels, _FromLevels | None]] = {
        "the scales of sub-blocks are left out": (lambda b: b.d, None),
        "the block's scale d is left out": (lambda b: b.steps, None),
        "the signed scales of sub-blocks are read as unsigned": (lambda b: b.d * (b.steps % 256), None),
        "32 is not subtracted from the scales of sub-blocks": (lambda b: b.d * (b.steps + 32), None),
    }
    if has_offsets:
        mistakes |= {
            "d and dmin are swapped": (lambda b: b.dmin * b.steps, lambda b: b.d * b.minimums),
            "the minimums are multiplied by d, not by dmin": (lambda b: b.d * b.steps, lambda b: b.d * b.minimums),
            "scales and minimums of sub-blocks are swapped": (lambda b: b.d * b.minimums, lambda b: b.dmin * b.steps),
        }
    else:
        mistakes["the scales of sub-blocks lose their high bits"] = (lambda b: b.d * (b.steps % 16 - 32), None)
    yield from ((cause, partial(misread, *both)) for cause, both in mistakes.items())


def _changed(change: Callable[[Any], Any], fields: tuple[str, ...], stack: Stack, place: int) -> Parts:
    parts = stack.parts(place)
    return replace(parts, **{name: change(getattr(parts, name)) for name in fields})


def _dequantized(change: Change, stack: Stack, place: int) -> Parts:
    return Parts(change(stack.matrix(place)))


def _of_other_expert(choose: Callable[[int, int], int], fields: tuple[str, ...], stack: Stack, place: int) -> Parts:
    """Without fields, it is all of them."""
    other = stack.parts(choose(place, stack.experts))
    return replace(stack.parts(place), **{name: getattr(other, name) for name in fields}) if fields else other


def _scaled_along_k(stack: Stack, place: int) -> Parts:
    parts = stack.parts(place)
    assert parts.scales is not None
    return Parts(parts.values * parts.scales[torch.arange(stack.stored.columns) % stack.stored.rows, 0])


def _with_scaled_offsets(stack: Stack, place: int) -> Parts:
    parts = stack.parts(place)
    assert parts.offsets is not None
    assert parts.scales is not None
    return replace(parts, offsets=parts.offsets * parts.scales)


def _gathered(place: Callable[[Tensor, Tensor, int, int], Tensor], values: Tensor) -> Tensor:
    rows, columns = values.shape
    places = place(torch.arange(rows)[:, None], torch.arange(columns)[None], rows, columns)
    return values.flatten()[places % values.numel()].expand_as(values)


def _swizzled(n: Tensor, k: Tensor, rows: int, groups: int) -> Tensor:
    """Where Blackwell's block-scaled matmul has a scale."""
    return (n // 128 * -(-groups // 4) + k // 4) * 512 + n % 32 * 16 + n % 128 // 32 * 4 + k % 4


def _left_swizzled(scales: Tensor) -> Tensor:
    places = _gathered(_swizzled, torch.arange(scales.numel()).view(scales.shape))
    return scales.flatten()[places.flatten().argsort()].view(scales.shape)


def _shifted(step: int, dim: int, scales: Tensor) -> Tensor:
    return scales.index_select(dim, (torch.arange(scales.shape[dim]) + step).clamp(0, scales.shape[dim] - 1))


def _shifted_in_memory(step: int, scales: Tensor) -> Tensor:
    return scales.flatten().roll(-step).view(scales.shape)


def _in_one_nibble(change: Change, distance: int, bit: int, values: Tensor) -> Tensor:
    return torch.where(torch.arange(values.shape[1]) & distance == bit, change(values), values)


def _by_words(change: Change, packed: int, values: Tensor) -> Tensor:
    return change(values.unflatten(1, (-1, packed))).flatten(1)


def _in_order(order: Change, values: Tensor) -> Tensor:
    return values.index_select(1, order(torch.arange(values.shape[1])).clamp(max=values.shape[1] - 1))


def _regrouped(width: int, shape: tuple[int, int], values: Tensor) -> Tensor:
    width = width or values.shape[1]
    if values.shape[1] % width:
        return values
    return torch.unflatten(values.unflatten(1, (-1, width)), 2, shape).mT.flatten(1)


def _replaced(old: float, new: float, values: Tensor) -> Tensor:
    return torch.where(values == old, new, values)


def _reinterpreted(stored: torch.dtype, read: torch.dtype, values: Tensor) -> Tensor:
    return values.to(stored).view(read).float()


def _as_other_half(what: str, stored: torch.dtype) -> tuple[str, Change]:
    if stored == torch.bfloat16:
        return f"bf16 {what} are read as fp16", partial(_reinterpreted, stored, torch.float16)
    return f"fp16 {what} are read as bf16", partial(_reinterpreted, stored, torch.bfloat16)


def _to_power_of_two(rounding: Change, scales: Tensor) -> Tensor:
    return rounding(scales.abs().log2()).exp2().copysign(scales)


def _e2m1_code(values: Tensor) -> Tensor:
    return torch.bucketize(values.abs().contiguous(), torch.tensor(MAGNITUDES)) + 8.0 * values.signbit()
