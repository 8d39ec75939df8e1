"""Output against reference. Every limit is a fixed multiple of the error of the kernel's emulated arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import FailureKind, KernelFailure
from ..core.row import L1Errors
from ..core.units import show_error
from .changes import same_bits

# Outputs are filled with this before a call. It is a NaN in every float type, and not one that arithmetic makes.
UNWRITTEN = (0xD5, 0x7F)
# A correct kernel rounds in other places than the emulation. It errs as much, but not alike. The worst of many tokens,
# elements or columns strays further than a mean does. These reject every faulty kernel of the tests, and no real one.
TOKEN_MULTIPLE = ELEMENT_MULTIPLE = COLUMN_MULTIPLE = 3.0
OVERALL_MULTIPLE = SYSTEMATIC_MULTIPLE = 2.0
# FP8 and FP4 round so coarsely that a kernel with the same recipe makes mostly the emulation's very errors. Where at
# least this share of those is found in the output, and they are this far above the floor, their size is known well.
REPEATED, ABOVE_THE_FLOOR = 0.5, 5
# The limit over all tokens is then the first multiple, plus the second over the root of their number.
REPEATED_MULTIPLE, REPEATED_CHANCE = 1.05, 1.2
# The largest of a row's errors is about this many times their root mean square.
PEAK = 4.0
# With fewer tokens than this, a column's mean error says no more than its elements do.
COLUMN_TOKENS = 8
# Long outputs are compared in parts that stay in the cache as float64.
ELEMENTS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Expected:
    """The expected output, and the output that the kernel's declared arithmetic gives."""

    exact: Tensor
    """float64 [rows, columns]"""
    emulated: Tensor
    size: Tensor
    """Each row's root mean square, before its terms cancel."""
    floor: float
    """The relative error that rounding alone gives on average."""
    experts: Tensor
    """[rows, any]: the experts behind each row."""
    calls: list[int]
    """Rows in each call."""
    unit: str = "token"
    """What a row is called."""
    keeps_nan: bool = True
    """A NaN in a row's input must reach its output."""
    is_coarse: bool = False
    """The activations are quantized to FP8 or FP4."""

    @property
    def overflows(self) -> bool:
        return not self.emulated[self.size.isfinite()].isfinite().all()

    def from_call(self, first: int) -> "Expected":
        rows = slice(sum(self.calls[:first]), None)
        parts = {name: getattr(self, name)[rows] for name in ("exact", "emulated", "size", "experts")}
        return replace(self, calls=self.calls[first:], **parts)


@dataclass
class Verdict:
    """Whether a kernel's output is correct, which it is if there are no problems, and how far off it is."""

    problems: list[str] = field(default_factory=list)
    rel_error: float = 0.0
    """Relative L2 error against the exact reference, with every token weighted alike."""
    share_of_limit: float = 0.0
    """The largest error, as a share of its limit."""
    telling: bool = True
    """The expected output stands out from the limits, so that a kernel which computed nothing would have failed."""
    l1_errors: L1Errors | None = None
    quantization_error: float | None = None
    """For a checkpoint, the relative L2 error that the format alone makes against the checkpoint's own weights."""
    total_error: float | None = None
    """For a checkpoint, the same with the kernel's error included."""

    def enforce(self, arithmetic: Arithmetic | None) -> "Verdict":
        if self.problems:
            declared = f" (declared arithmetic: {arithmetic})" if arithmetic else ""
            raise KernelFailure("\n  ".join([f"wrong result{declared}", *self.problems]), FailureKind.WRONG_RESULT)
        return self


@dataclass(frozen=True)
class _Measure:
    what: str
    error: float
    limit: float


def judge(output: Tensor, expected: Expected) -> Verdict:
    """Judge `output` against as many of the expected rows as it has."""
    count = len(output)
    exact, size = expected.exact[:count], expected.size[:count]
    if expected.overflows:
        return Verdict(["these inputs overflow the declared arithmetic, so nothing can be judged"])
    if problems := list(_impossible_values(output, exact, size, expected)):
        return Verdict(problems, math.inf, math.inf)
    rows = (size > 0).nonzero()[:, 0]
    if not len(rows):
        return Verdict(telling=not count or not size.isfinite().all())

    # From here on every row has size 1, so a small token counts as much as a large one.
    exact, size = exact[rows], size[rows, None]
    error, emulated = (values[rows].double().sub_(exact).div_(size).float() for values in (output, expected.emulated))
    reference = exact.div_(size).float()
    noise = _noise(emulated, expected.floor)

    measures = list(_measures(error, emulated, reference, noise, rows, expected))
    problems = [
        f"{m.what}: kernel error {show_error(m.error)}, tolerance {show_error(m.limit)}"
        for m in measures
        if m.error > m.limit
    ]
    if problems:
        problems.append(_concentration(error / noise[:, None], rows, expected))
    share, telling = max(m.error / m.limit for m in measures), (_rms(reference, 1) > TOKEN_MULTIPLE * noise).any()
    return Verdict(problems, float(error.norm() / reference.norm().clamp(min=1e-30)), share, bool(telling))


def _noise(emulated_error: Tensor, floor: float) -> Tensor:
    """One row's emulation can be lucky, so it is never credited with less than is typical."""
    own = _rms(emulated_error, 1)
    return own.clamp(min=max(float(own.nanmedian()), floor))


def row_noise(expected: Expected) -> Tensor:
    """The noise that `judge` finds in each row, as a share of the row's output. It is large where terms cancel."""
    noise = _noise((expected.emulated - expected.exact) / expected.size[:, None], expected.floor)
    return (noise * expected.size / _rms(expected.exact, 1)).nan_to_num(0)


@dataclass(frozen=True)
class Tolerances:
    """The limits of `judge` as a few numbers, for a script. Where they differ from its own, they are looser."""

    rows: Tensor
    """For the relative error of each row."""
    overall: float = 0
    """For the root mean square of those errors, each as a share of its tolerance. It is 0 if there are few rows."""
    element: float = 0
    """For the error of any element, as a multiple of the root mean square that its row may err by."""
    gain: float = 0


def tolerances(expected: Expected) -> Tolerances:
    row_limits, rows = TOKEN_MULTIPLE * row_noise(expected), (expected.size > 0).nonzero()[:, 0]
    if not len(rows):
        return Tolerances(row_limits)
    exact, size = expected.exact[rows], expected.size[rows, None]
    emulated, reference = (expected.emulated[rows] - exact) / size, exact / size
    noise = _noise(emulated, expected.floor)
    element = ELEMENT_MULTIPLE * _element_noise(emulated, reference, noise, expected.floor) / noise[:, None]
    natural_gain = float(((emulated * reference).sum(1) / reference.square().sum(1)).nanmean())
    return Tolerances(
        row_limits,
        overall=OVERALL_MULTIPLE / TOKEN_MULTIPLE if len(rows) >= COLUMN_TOKENS else 0,
        element=float(element.max()) / TOKEN_MULTIPLE,
        gain=SYSTEMATIC_MULTIPLE * (abs(natural_gain) + _chance(len(rows)) * float(row_noise(expected)[rows].mean())),
    )


def judge_agreement(first: Tensor, second: Tensor, noise: Tensor) -> Verdict:
    """Two outputs may be as far from each other as either may be from the exact one. Each row has its `noise`."""
    rows = max(ELEMENTS_AT_ONCE // max(first.shape[1], 1), 1)
    difference = torch.cat(list(map(_row_differences, first.split(rows), second.split(rows))))
    limits = TOKEN_MULTIPLE * noise
    share, row = (
        value.item() for value in torch.where(difference == 0, 0, difference / limits).nan_to_num(math.inf).max(0)
    )
    worst, limit = (show_error(float(values[int(row)])) for values in (difference, limits))
    return Verdict(
        [f"token {row} differs by {worst}, tolerance {limit}"] if share > 1 else [], float(difference.mean()), share
    )


def _row_differences(first: Tensor, second: Tensor) -> Tensor:
    first, second = first.double(), second.double()
    size = torch.maximum(_rms(first, 1), _rms(second, 1))
    return torch.where(size == 0, 0, _rms(first - second, 1) / size).nan_to_num(math.inf, math.inf)


def first_different_byte(actual: Tensor, expected: Tensor) -> str | None:
    actual, expected = (tensor.contiguous().view(torch.uint8) for tensor in (actual, expected))
    if same_bits(actual, expected):
        return None
    wrong = actual != expected
    row, column = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
    unwritten = ", and they were never written" if _unwritten(actual[wrong]).all() else ""
    return (
        f"{int(wrong.sum())} of {wrong.numel()} bytes differ{unwritten}; the first is in row {row}, byte {column}: "
        f"{int(actual[row, column]):#04x} for {int(expected[row, column]):#04x}"
    )


def unwritten_elements(output: Tensor) -> Tensor:
    return _unwritten(output.contiguous().view(torch.uint8)).view(*output.shape, output.element_size()).all(2)


def _impossible_values(output: Tensor, exact: Tensor, size: Tensor, expected: Expected) -> Iterator[str]:
    finite = output.isfinite()
    if finite.all() and (size > 0).all() and size.isfinite().all():
        return
    unwritten = unwritten_elements(output)
    defined = size.isfinite()[:, None]
    swallowed = finite.all(1, keepdim=True) & ~defined & finite
    for what, wrong in (
        ("were never written, or were added to instead of overwritten", unwritten & ~finite & defined),
        ("are NaN or infinite", ~finite & ~unwritten & defined),
        ("should be exactly zero", finite & (output != 0) & (size == 0)[:, None]),
        ("are finite although the token's input holds a NaN", swallowed & expected.keeps_nan),
    ):
        if wrong.any():
            rows, columns = wrong.any(1).nonzero()[:, 0], wrong.any(0).nonzero()[:, 0]
            yield (
                f"{int(wrong.sum())} of {exact.numel()} elements {what}: "
                f"in {len(rows)} of {len(exact)} {expected.unit}s, "
                f"first {_name_row(int(rows[0]), expected)}; columns {_ranges(columns)}"
                + "".join(f"; {place}" for place in _crowded(rows, expected))
            )


def _measures(
    error: Tensor, emulated: Tensor, reference: Tensor, noise: Tensor, rows: Tensor, expected: Expected
) -> Iterator[_Measure]:
    count, width = error.shape
    typical = float(noise.median())

    tokens = _rms(error, 1)
    worst = int((tokens / noise).argmax())
    where = _name_row(int(rows[worst]), expected)
    yield _Measure(f"worst {expected.unit}, {where}", float(tokens[worst]), TOKEN_MULTIPLE * float(noise[worst]))

    multiple = OVERALL_MULTIPLE if count >= COLUMN_TOKENS else math.inf
    if _repeats(error, emulated, noise, expected):
        multiple = REPEATED_MULTIPLE + REPEATED_CHANCE / math.sqrt(count)
    if multiple < math.inf:
        yield _Measure(f"all {expected.unit}s", float(_rms(tokens / noise, 0)) * typical, multiple * typical)

    allowed = _element_noise(emulated, reference, noise, expected.floor)
    row, column = divmod(int((error.abs() / allowed).argmax()), width)
    where = f"{_name_row(int(rows[row]), expected)}, column {column}"
    limit = ELEMENT_MULTIPLE * float(allowed[row, column])
    yield _Measure(f"worst element, {where}", abs(float(error[row, column])), limit)

    error, emulated = error / noise[:, None], emulated / noise[:, None]
    if count >= COLUMN_TOKENS:
        allowed = torch.maximum(_rms(emulated, 0), _rms(reference, 0)).clamp(min=1) * (1 + 2 / math.sqrt(count))
        column = int((_rms(error, 0) / allowed).argmax())
        limit = COLUMN_MULTIPLE * float(allowed[column]) * typical
        yield _Measure(f"worst column, {column}", float(_rms(error[:, column], 0)) * typical, limit)

    for what, direction in (("gain", reference / _rms(reference.flatten(), 0)), ("bias", torch.ones(()))):
        seen, natural = float((error * direction).mean()), float((emulated * direction).mean())
        limit = SYSTEMATIC_MULTIPLE * (abs(natural) + _chance(count)) * typical
        yield _Measure(f"systematic {what}, {'up' if seen > 0 else 'down'}wards", abs(seen) * typical, limit)


def _repeats(error: Tensor, emulated: Tensor, noise: Tensor, expected: Expected) -> bool:
    """Whether the kernel makes the emulation's rounding errors, whatever else it does."""
    if not expected.is_coarse or noise.median() < ABOVE_THE_FLOOR * expected.floor:
        return False
    weighted = emulated / noise[:, None] ** 2
    return bool((error * weighted).sum() > REPEATED * (emulated * weighted).sum())


def _element_noise(emulated: Tensor, reference: Tensor, noise: Tensor, floor: float) -> Tensor:
    """Rounding grows with the element, so one far above its row's size is allowed more."""
    return torch.maximum(emulated.abs().amax(1), PEAK * noise)[:, None] + floor * reference.abs()


def _chance(tokens: int) -> float:
    """Chance moves a mean over independent tokens by at most 1 / sqrt(tokens) of the noise."""
    return 0.125 + 1.5 / math.sqrt(tokens)


def _concentration(error: Tensor, rows: Tensor, expected: Expected) -> str:
    """Where the error is, given in units of each row's noise."""
    tokens, columns = _rms(error, 1), _rms(error, 0)
    wrong = tokens > OVERALL_MULTIPLE
    places = []
    if 0 < wrong.sum() < len(wrong):
        places.append(f"{int(wrong.sum())} of {len(wrong)} {expected.unit}s ({_ranges(rows[wrong])})")
        experts = expected.experts[rows]
        suspects = experts[wrong].unique()
        suspects = suspects[~torch.isin(suspects, experts[~wrong])]
        if 0 < len(suspects) <= wrong.sum() / 2 and torch.isin(experts[wrong], suspects).any(1).all():
            places.append(f"the {expected.unit}s of expert {_ranges(suspects)}")
        places += _crowded(rows[wrong], expected)
    standing_out = columns > max(float(columns.median()) * (2 + 5 / math.sqrt(len(tokens))), COLUMN_MULTIPLE)
    # With few tokens, some columns of an output that is wrong throughout stand out by chance.
    if standing_out.any() and columns.median() <= COLUMN_MULTIPLE:
        places.append(f"columns {_ranges(standing_out.nonzero()[:, 0])}")
    return (
        f"concentrated in {'; '.join(places)}" if places else f"spread over all {expected.unit}s, experts and columns"
    )


def _crowded(wrong: Tensor, expected: Expected) -> Iterator[str]:
    """Kernels cut an expert's rows into chunks, so a fault may need an expert with more than some number."""
    by_call = (
        experts.unique(return_inverse=True, return_counts=True) for experts in expected.experts.split(expected.calls)
    )
    loads = torch.cat([counts[places].amax(1) for _, places, counts in by_call if len(counts)])
    least = 1 << max(int(loads[wrong].min()) - 1, 1).bit_length() - 1
    # A few wrong rows would all lie in the busier experts by chance.
    if least > 1 and float((loads > least).float().mean()) ** len(wrong) < 0.01:
        yield f"only experts with over {least} tokens"


def _name_row(row: int, expected: Expected) -> str:
    experts = ", ".join(map(str, expected.experts[row].tolist()))
    call = 0
    while row >= expected.calls[call]:
        row -= expected.calls[call]
        call += 1
    return f"{expected.unit} {row}{f' of call {call}' if len(expected.calls) > 1 else ''} (experts {experts})"


def _ranges(indices: Tensor, most: int = 6) -> str:
    runs = indices.tensor_split((indices.diff() != 1).nonzero()[:, 0] + 1)
    ranges = [f"{int(run[0])}-{int(run[-1])}" if len(run) > 1 else str(int(run[0])) for run in runs[:most]]
    return ", ".join(ranges) + (", ..." if len(runs) > most else "")


def unwritten_note(values: Tensor) -> str:
    """For a message that shows these values."""
    content = values.flatten().contiguous().view(torch.uint8).view(-1, values.itemsize)
    return " (never written)" if _unwritten(content).all(1).any() else ""


def _unwritten(content: Tensor) -> Tensor:
    return (content == UNWRITTEN[0]) | (content == UNWRITTEN[1])


def _rms(values: Tensor, dim: int) -> Tensor:
    return values.square().mean(dim).sqrt()
