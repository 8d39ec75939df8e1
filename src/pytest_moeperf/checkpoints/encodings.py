"""How safetensors checkpoints spell one matrix. To add a spelling, add a function and its suffix."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.errors import BadInput
from ..formats import nibbles
from .reader import refuse_unknown
from .stored import SYMMETRIC_ZERO, E2m1, Floats, Scaled, Stored, int4, rescaled
from .tensors import Tensors

READS = "it must be bf16, fp16, fp32, fp8 or int8 with scales, MXFP4, NVFP4, or 4-bit GPTQ, AWQ or compressed-tensors"
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# From the lowest up, the nibbles of an AWQ word hold columns 0, 2, 4, 6, 1, 3, 5, 7. These are the nibbles by column.
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
SCALES = (".weight_scale_inv", ".weight_scale", "_scale_inv", "_scale", "_weight_scale", ".scale")
GLOBAL_SCALES = (".weight_scale_2", "_weight_scale_2", ".weight_global_scale")
ZEROS = ".weight_zero_point"
BYTES = (torch.int8, torch.uint8)
POWERS = (torch.uint8, torch.float8_e8m0fnu)
# This is the side of DeepSeek's FP8 blocks, which other checkpoints have taken over.
USUAL_BLOCK = 128


@dataclass(frozen=True)
class Spelling:
    """The tensors of one matrix of one expert, which share the start of their names."""

    tensors: Tensors
    stem: str
    """`{}` stands for the expert's number. Without it, each tensor holds all the experts."""
    expert: int
    rows: int
    columns: int
    zero_offset: int
    """What GPTQ's stored zeros lack."""
    transposed: bool = False
    """The codes and their blocks of scales have K as the outer dimension."""
    used: set[str] = field(default_factory=set)
    """The suffixes that have been read."""

    def name(self, suffix: str) -> str:
        return self.stem.replace("{}", str(self.expert)) + suffix

    def has(self, suffix: str) -> bool:
        return self.name(suffix) in self.tensors.shards

    def read(self, suffix: str, *shape: int | None, dtypes: tuple[torch.dtype, ...] = ()) -> Tensor:
        """None in the shape stands for any size."""
        tensor = self.tensors.read(self.name(suffix), None if "{}" in self.stem else self.expert)
        self.used.add(suffix)
        if dtypes and tensor.dtype not in dtypes:
            raise BadInput(f"{self.name(suffix)} is {self.tensors[self.name(suffix)].get_dtype()}; {READS}")
        if shape and (
            len(shape) != tensor.dim() or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
        ):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise BadInput(
                f"{self.name(suffix)} is {[*tensor.shape]} for an expert, but the config makes it [{wanted}]; "
                "they do not belong together, or the tensor has a layout that is not understood"
            )
        return tensor

    def codes(self, suffix: str, width: int, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if self.transposed:
            return self.read(suffix, width, self.rows, dtypes=dtypes).T
        return self.read(suffix, self.rows, width, dtypes=dtypes)

    def scales(self, codes: str, dtypes: tuple[torch.dtype, ...]) -> tuple[str, Tensor]:
        """The suffix and the two-dimensional values of the scales that go with these codes."""
        if not (scales_key := next(filter(self.has, SCALES), None)):
            raise BadInput(f"{self.name(codes)} is {self.tensors[self.name(codes)].get_dtype()}, but has no scales")
        scales = self.read(scales_key, dtypes=dtypes)
        scales = _powers(scales) if scales.dtype in POWERS else scales
        if scales.dim() < 2 or scales.shape == (self.rows, 1):
            return scales_key, scales.reshape(-1, 1)
        return scales_key, scales.flatten(1).T if self.transposed else scales.flatten(1)

    def group(self, suffix: str, groups: int, width: int) -> int:
        """The size of the groups into which so many scales cut a width. Only blocks of 128 may leave a short one."""
        if groups > 1 and groups == -(-width // USUAL_BLOCK):
            return USUAL_BLOCK
        if not groups or width % groups:
            raise BadInput(f"{self.name(suffix)} has {groups} scales for a width of {width}, which they do not divide")
        return width // groups


def _plain(matrix: Spelling, suffix: str) -> Stored:
    rows, columns = matrix.rows, matrix.columns
    if (stored := matrix.read(suffix)).dtype in BYTES and stored.numel() * 2 == rows * columns:
        return (_modelopt_int4 if suffix and len(stored) < rows else _packed_fp4)(matrix, suffix)
    data = matrix.codes(suffix, columns, (*FLOATS, torch.float8_e4m3fn, torch.int8))
    if data.dtype in FLOATS:
        return Floats(data)
    # Symmetric files may store zero points that say nothing.
    if matrix.has(ZEROS) and matrix.read(ZEROS).float().any():
        refuse_unknown([matrix.name(ZEROS)])
    scales_key, scales = matrix.scales(suffix, (*FLOATS, *POWERS))
    row_group, group = matrix.group(scales_key, len(scales), rows), matrix.group(scales_key, scales.shape[1], columns)
    return Scaled(data, scales.float().repeat_interleave(row_group, 0)[:rows], group, row_group)


def _packed_fp4(matrix: Spelling, suffix: str) -> Stored:
    """With powers of two for scales it is MXFP4, as in DeepSeek-V4. With e4m3 it is NVFP4."""
    data = matrix.codes(suffix, matrix.columns // 2, BYTES).view(torch.uint8)
    scales_key, scales = matrix.scales(suffix, (*POWERS, torch.float8_e4m3fn))
    is_nvfp4 = scales.dtype == torch.float8_e4m3fn
    # With fp8 activations, ModelOpt gives NVFP4 groups of 32 too.
    group = 16 if is_nvfp4 and scales.shape[1] * 32 != matrix.columns else 32
    if [*scales.shape] != (wanted := [matrix.rows, matrix.columns // group]):
        raise BadInput(f"{matrix.name(scales_key)} is {[*scales.shape]} for an expert, but FP4 makes it {wanted}")
    if not is_nvfp4:
        return E2m1(data, scales, group)
    if not (outer := next(filter(matrix.has, GLOBAL_SCALES), None)):
        raise BadInput(f"{matrix.name(suffix)} is NVFP4, but has neither weight_scale_2 nor weight_global_scale")
    factors = matrix.read(outer, dtypes=FLOATS).float()
    if factors.numel() not in (1, 2) or not (factors.isfinite() & (factors > 0)).all():
        raise BadInput(f"{matrix.name(outer)} must be a positive number for each matrix")
    # compressed-tensors divides by its global scale, where ModelOpt multiplies.
    return rescaled(E2m1(data, scales, group), 1 / factors if outer == ".weight_global_scale" else factors)


def _modelopt_int4(matrix: Spelling, suffix: str) -> Stored:
    """A byte holds the signed codes of two rows. Its `weight_scale_2` is for kernels that go on to fp8."""
    pairs = matrix.read(suffix, matrix.rows // 2, matrix.columns)
    data = nibbles.pack(nibbles.unpack(pairs.T).T ^ SYMMETRIC_ZERO).view(torch.int32)
    scales = matrix.read(".weight_scale", matrix.rows, None, dtypes=FLOATS)
    matrix.used.add(".weight_scale_2")
    return int4(data, scales, None, None, matrix.group(".weight_scale", scales.shape[1], matrix.columns))


def _mxfp4(matrix: Spelling, suffix: str) -> Stored:
    groups = (matrix.rows, matrix.columns // 32)
    data = matrix.read(suffix, *groups, 16, dtypes=(torch.uint8,))
    return E2m1(data.flatten(1), _powers(matrix.read("_scales", *groups, dtypes=(torch.uint8,))), 32)


def _compressed_tensors(matrix: Spelling, suffix: str) -> Stored:
    if matrix.read(suffix).dtype == torch.uint8:
        return _packed_fp4(matrix, suffix)
    rows, columns, words = matrix.rows, matrix.columns, (torch.int32,)
    data = matrix.read(suffix, rows, columns // 8, dtypes=words)
    scales, zeros = matrix.read(".weight_scale", rows, None, dtypes=FLOATS), None
    if matrix.has(ZEROS):
        packed = matrix.read(ZEROS, -(-rows // 8), scales.shape[1], dtypes=words)
        zeros = nibbles.unpack(packed.T).T[:rows]
    group = matrix.group(".weight_scale", scales.shape[1], columns)
    return int4(data, scales, zeros, _groups(matrix, ".weight_g_idx", scales), group)


def _gptq_or_awq(matrix: Spelling, suffix: str) -> Stored:
    rows, columns, words = matrix.rows, matrix.columns, (torch.int32,)
    scales = matrix.read(".scales", None, rows, dtypes=FLOATS).T
    zeros = nibbles.unpack(matrix.read(".qzeros", scales.shape[1], rows // 8, dtypes=words))
    if matrix.read(suffix, None, None).shape[0] == columns:
        codes = nibbles.unpack(matrix.read(suffix, columns, rows // 8, dtypes=words))
        codes, zeros = (packed.unflatten(1, (-1, 8))[..., AWQ_NIBBLES].flatten(1) for packed in (codes, zeros))
        data = nibbles.pack(codes.T).view(torch.int32)
    else:
        data = matrix.read(suffix, columns // 8, rows, dtypes=words).T
        # Equal zeros mean a symmetric matrix, and tools write either 7 or 8 for it, whichever version they name.
        is_symmetric = (zeros == SYMMETRIC_ZERO).all() or (zeros == SYMMETRIC_ZERO - 1).all()
        zeros = torch.full_like(zeros, SYMMETRIC_ZERO) if is_symmetric else (zeros + matrix.zero_offset) & 15
    group = matrix.group(".scales", scales.shape[1], columns)
    return int4(data, scales, zeros.T, _groups(matrix, ".g_idx", scales), group)


def _groups(matrix: Spelling, suffix: str, scales: Tensor) -> Tensor | None:
    if not matrix.has(suffix):
        return None
    groups = matrix.read(suffix, matrix.columns).long()
    if groups.min() < 0 or groups.max() >= scales.shape[1]:
        raise BadInput(f"{matrix.name(suffix)} names a group that is not among the {scales.shape[1]} that have scales")
    return groups


def _powers(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


ENCODINGS: dict[str, Callable[[Spelling, str], Stored]] = {
    ".weight": _plain,
    ".weight_packed": _compressed_tensors,
    ".qweight": _gptq_or_awq,
    "_blocks": _mxfp4,
    "": _plain,
}
"""By the suffix of the tensor that holds the codes."""
