"""Weight formats, a file for each family."""

from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import BadInput, one_of
from .at_load import Int4Absmax, Int4Minmax, Int4MinmaxGrouped, Int8Absmax
from .base import Format
from .floats import Bf16, Fp16, Fp32
from .fp4 import Mxfp4, Nvfp4
from .fp8 import Fp8Block, Fp8Channel, Fp8Tensor, Mxfp8
from .gguf import GGUF, RARER_GGUF
from .int4 import Gptq, Int4, Int4Fp16
from .int8 import Int8, Int8Grouped, Int8GroupedFp16

FORMATS: dict[str, Format] = {
    weight_format.name: weight_format
    for weight_format in (
        Int4(32),
        Int4Fp16(128),
        Gptq(128),
        Int8(),
        Int8Grouped(128),
        Int8GroupedFp16(128),
        Fp8Block(128),
        Fp8Channel(),
        Fp8Tensor(),
        Mxfp4(32),
        Nvfp4(16),
        Mxfp8(32),
        Int8Absmax(),
        Int4Absmax(),
        Int4Minmax(),
        Int4MinmaxGrouped(64),
        *GGUF,
        *RARER_GGUF,
        Bf16(),
        Fp16(),
        Fp32(),
    )
}


MATRICES = ("gate", "up", "down")


def parts_of(name: str) -> list[str]:
    """The formats of gate, up and down. A mix names all three, as in q4_k+q4_k+q6_k."""
    parts = [one_of("format", part, FORMATS) for part in name.split("+")]
    if len(parts) not in (1, len(MATRICES)):
        raise BadInput(f"a mix names the formats of gate, up and down, as in q4_k+q4_k+q6_k, and {name!r} does not")
    return parts * (len(MATRICES) // len(parts))


def mix_of(parts: Sequence[str]) -> str:
    return "+".join(parts) if len(set(parts)) > 1 else parts[0]


def get_format(name: str, group: int = 0, matrix: str = "up") -> Format:
    usual = FORMATS.get(name) or FORMATS[parts_of(name)[MATRICES.index(matrix)]]
    return replace(usual, group=max(group, 0)) if group else usual
