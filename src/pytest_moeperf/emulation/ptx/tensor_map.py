"""Making a tensor map on the host, as CUDA's driver does. machine/tensor_map.c describes the layout."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from ...core.errors import KernelFailure

MOST_AXES, MAP_BYTES = 5, 128
INTERLEAVE_32B, L2_128B = 2, 2
SWIZZLE_32B, SWIZZLE_128B, SWIZZLE_ATOM_32B, SWIZZLE_ATOM_64B = 1, 3, 4, 6


class _Element(NamedTuple):
    code: int
    bits: int
    is_float: bool = False
    is_tf32: bool = False
    padded_swizzles: tuple[int, ...] = ()
    """A type that is padded in shared memory allows only these."""


# These are in the order of CUtensorMapDataType.
_ELEMENTS = (
    *(_Element(code, bits) for code, bits in enumerate((8, 16, 32, 32, 64, 64))),
    *(_Element(code, bits, is_float=True) for code, bits in ((6, 16), (7, 32), (9, 64), (10, 16), (8, 32))),
    *(_Element(code, 32, is_float=True, is_tf32=True) for code in (7, 8)),
    _Element(11, 4),
    _Element(12, 4, padded_swizzles=(0, SWIZZLE_128B, SWIZZLE_ATOM_32B)),
    _Element(13, 6, padded_swizzles=(0, SWIZZLE_128B, SWIZZLE_ATOM_32B, SWIZZLE_ATOM_64B)),
)


def encode_tiled(
    data_type: int,
    rank: int,
    address: int,
    sizes: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int],
    interleave: int,
    swizzle: int,
    l2_promotion: int,
    oob_fill: int,
) -> bytes:
    """Takes the arguments of `cuTensorMapEncodeTiled` after the first, and returns the map.

    The innermost axis comes first, and has no stride. The other strides are in bytes.
    """
    _require(1 <= rank <= MOST_AXES, f"a rank of 1 to {MOST_AXES}, not {rank}")
    for name, value, count in (
        ("data type", data_type, len(_ELEMENTS)),
        ("interleave", interleave, 3),
        ("swizzle", swizzle, 7),
        ("L2 promotion", l2_promotion, 4),
        ("fill", oob_fill, 2),
    ):
        _require(0 <= value < count, f"its {name} to be 0 to {count - 1}, not {value}")
    element = _ELEMENTS[data_type]
    sizes, strides, box, steps = list(sizes[:rank]), list(strides[: rank - 1]), list(box[:rank]), element_strides[:rank]
    _check_tensor(element, address, sizes, strides, interleave)
    _check_box(element, box, steps, interleave, swizzle)
    _require(element.is_float or not oob_fill, "a float type to fill with NaN")

    mode, atomicity = min(swizzle, SWIZZLE_128B), max(swizzle - SWIZZLE_128B, 0)
    flags = (rank - 1) << 4 | element.code << 7 | interleave << 11 | mode << 13 | oob_fill << 15
    flags |= element.is_tf32 << 16 | l2_promotion << 17 | atomicity << 19
    return struct.pack(
        "<QI4II5IHx5B",
        address,
        flags,
        *_filled([stride // 16 % 2**32 for stride in strides], MOST_AXES - 1),
        sum(stride >> 36 << 4 * axis for axis, stride in enumerate(strides)),
        *_filled([size - 1 for size in sizes], MOST_AXES),
        # Without interleaving, the step along the innermost axis is ignored.
        sum(step - 1 << 3 * axis for axis, step in enumerate(steps) if axis or interleave),
        *_filled([size - 1 for size in box], MOST_AXES),
    ).ljust(MAP_BYTES, b"\0")


def triton_tensor_map(
    address: int,
    swizzle: int,
    element_bytes: int,
    element_type: int,
    box: Sequence[int],
    shape: Sequence[int],
    strides: Sequence[int],
    padding: int = 0,
) -> bytes:
    """Triton's `fill_tma_descriptor_tiled`. Its innermost axis comes last, and its strides are in elements."""
    rank = len(box)
    _require(len(shape) == len(strides) == rank, "a shape, strides and a box of one rank")
    in_bytes = [element_bytes * stride for stride in reversed(strides[:-1])]
    axes = (shape[::-1], in_bytes, box[::-1], [1] * rank)
    return encode_tiled(element_type, rank, address, *axes, 0, swizzle, L2_128B, int(padding == 1))


def _check_tensor(element: _Element, address: int, sizes: list[int], strides: list[int], interleave: int) -> None:
    alignment = 32 if element.padded_swizzles or interleave == INTERLEAVE_32B else 16
    multiple = 128 if element.padded_swizzles else 2 if element.bits == 4 else 1
    _require(not interleave or len(sizes) >= 3, "a rank of at least 3 to interleave")
    _require(address % alignment == 0, f"a tensor that is aligned to {alignment} bytes")
    _require(all(0 < size <= 2**32 for size in sizes), f"sizes of 1 to 2^32, not {sizes}")
    _require(sizes[0] % multiple == 0, f"rows of a multiple of {multiple} packed values, not {sizes[0]}")
    _require(
        all(0 <= stride < 2**40 and stride % alignment == 0 for stride in strides),
        f"strides that are multiples of {alignment} bytes and below 2^40, not {strides}",
    )


def _check_box(element: _Element, box: list[int], steps: Sequence[int], interleave: int, swizzle: int) -> None:
    _require(all(0 < size <= 256 for size in box), f"a box with sides of 1 to 256, not {box}")
    _require(all(0 < step <= 8 for step in steps), f"element strides of 1 to 8, not {list(steps)}")
    if element.padded_swizzles:
        _require(box[0] == 128, f"a box with rows of 128 padded values, not {box[0]}")
        _require(swizzle in element.padded_swizzles, f"another swizzle than {swizzle} for padded values")
        _require(element.bits != 6 or not interleave, "values of 6 bits not to be interleaved")
    if interleave:
        _require(interleave != INTERLEAVE_32B or swizzle == SWIZZLE_32B, "a swizzle of 32 bytes to interleave 32")
        return
    width, span = box[0] * element.bits / 8, 16 << min(swizzle, SWIZZLE_128B)
    _require(width % 16 == 0, f"a box with rows of a multiple of 16 bytes, not {width:g}")
    _require(not swizzle or width <= span, f"a box with rows of at most its swizzle's {span} bytes, not {width:g}")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise KernelFailure(f"cuTensorMapEncodeTiled refuses this tensor map: it needs {what}")


def _filled(values: list[int], count: int) -> list[int]:
    return values + [0] * (count - len(values))
