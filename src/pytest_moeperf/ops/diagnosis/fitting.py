"""Finding what a kernel misreads where no usual mistake gives its output.

Something about one expert, such as its scales or a whole matrix, is left free and is fitted to the probed outputs. The
fit must predict tokens that it has not seen. The kinds with the fewest unknowns are tried first.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from .evidence import NOISE_MULTIPLE, Evidence, rms
from .parts import Parts
from .plain import GEMM, Plain, listed
from .regions import describe, is_scaled_by_column, place_of

# The fit of a whole matrix grows with the cube of the width. Up to this width it takes seconds.
WIDEST = 1024
# A fit needs several tokens for each unknown in a row, or it learns the tokens. A few more are held out to test it.
TOKENS_PER_WIDTH, HELD_OUT = 4, 64
# The other kinds have few unknowns. They get this many tokens for each in a row, and no fewer than the second number.
TOKENS_PER_GROUP, FEW_TOKENS = 32, 256
# A fit of the wrong kind soon stalls. Once a round of steps gains under 10%, further ones would explain little.
STEPS, ROUND, STALLED = 96, 8, 0.9
# A fit must leave at most this share of the error, or else only the kernel's noise.
LEFT_OVER = 0.15
# An error is slight up to this many times the noise.
SLIGHT = 6
# The activation is fitted on a grid with this many points along gate and along up.
GRID = 13
Matrices = dict[str, Tensor]


@dataclass(frozen=True)
class Kind:
    """A way in which a matrix may be wrong."""

    unknowns: Callable[[Parts], Sequence[int]]
    """Their shape."""
    change: Callable[[Parts, Tensor], Tensor]
    """What they add to the matrix."""
    is_shared: bool = False
    """All the wrong matrices have the same unknowns."""


def tokens_to_fit(correct: Plain) -> int:
    width = max(stack.stored.columns for stack in correct.stacks.values())
    return HELD_OUT + max(TOKENS_PER_WIDTH * width * (width <= WIDEST), FEW_TOKENS)


def fitted_cause(probe: Evidence) -> str | None:
    fit, names = _Fit(probe), probe.correct.names
    if not probe.got.isfinite().all() or fit.error < 2 * fit.noise:
        return None
    is_narrow = all(stack.stored.columns <= WIDEST for stack in probe.correct.stacks.values())
    last = fit.last() if is_narrow else {}
    # The last matrix has so many unknowns that it can come near to a mistake elsewhere, though not down to the noise.
    if last and fit.explains(fit.reading(last), left_over=0):
        return fit.in_words(last)
    for kind in _kinds(list(fit.parts.values())):
        if cause := fit.cause_of_kind(kind):
            return cause
    if last and fit.explains(fit.reading(last)):
        return fit.in_words(last)
    if GEMM in names:
        return None
    if probe.correct.layer.biases and (wrong_biases := fit.wrong_biases()):
        return f"the biases of {listed(wrong_biases)} are misread"
    if fit.explains(fit.activation()):
        return f"the activation is not {probe.correct.layer.activation}, though the matrices are read correctly"
    # The slowest fit is spared for an error that is only coarser rounding.
    is_worth_it = is_narrow and fit.error > SLIGHT * fit.noise
    return (fit.inward_cause() if is_worth_it else None) or fit.wrong_channels()


def _kinds(samples: list[Parts]) -> Iterator[Kind]:
    def scale_of(parts: Parts) -> Tensor:
        assert parts.scales is not None
        return parts.scales * parts.global_scale

    def by_block(parts: Parts, unknowns: Tensor) -> Tensor:
        return parts.spread(unknowns * rms(scale_of(parts)))

    def offsets(parts: Parts, unknowns: Tensor) -> Tensor:
        return by_block(parts, unknowns) * float(parts.values.std())

    def scales_and_offsets(parts: Parts, unknowns: Tensor) -> Tensor:
        return by_block(parts, unknowns[0]) * (parts.values - parts.values.mean()) + offsets(parts, unknowns[1])

    def scaled(parts: Parts, unknowns: Tensor) -> Tensor:
        return parts.matrix() * unknowns

    yield Kind(lambda parts: (1,), scaled, is_shared=True)
    yield Kind(lambda parts: (parts.values.shape[1],), scaled)
    if any(parts.scales is None for parts in samples):
        yield Kind(lambda parts: (len(parts.values), 1), scaled)
        return
    levels = torch.cat([parts.values.unique() for parts in samples]).unique()
    codes = {parts: torch.bucketize(parts.values.contiguous(), levels) for parts in samples}

    def table(parts: Parts, unknowns: Tensor) -> Tensor:
        shifts = unknowns.index_select(0, codes[parts].flatten()).view(parts.values.shape)
        return shifts * parts.spread(scale_of(parts) * rms(levels))

    def scales_by_row(parts: Parts, unknowns: Tensor) -> Tensor:
        return replace(parts, block=(1, parts.block[1])).spread(unknowns * rms(scale_of(parts))) * parts.values

    by_code = Kind(lambda parts: levels.shape, table, is_shared=True)
    by_scale = Kind(lambda parts: (len(parts.values), scale_of(parts).shape[1]), scales_by_row)
    by_offset = Kind(lambda parts: scale_of(parts).shape, offsets)
    if any(parts.offsets is not None for parts in samples):
        # An offset is about the same multiple of its scale everywhere, so a wrong one looks much like wrong codes.
        yield from (by_offset, by_code, by_scale, Kind(lambda parts: (2, *scale_of(parts).shape), scales_and_offsets))
    else:
        yield from (by_code, by_scale, by_offset)


class _Fit:
    def __init__(self, probe: Evidence) -> None:
        self._plain, self._place = probe.correct, int(probe.rows.places[0, 0])
        self._x, self._got = probe.rows.x[HELD_OUT:], probe.got[HELD_OUT:]
        self._unseen_x, self._unseen_got = probe.rows.x[:HELD_OUT], probe.got[:HELD_OUT]
        self.parts = {name: stack.parts(self._place) for name, stack in self._plain.stacks.items()}
        self._correct = {name: stack.matrix(self._place) for name, stack in self._plain.stacks.items()}
        self.noise, self.error = float(probe.noise[0]), self._left_over(self._plain)

    def reading(self, matrices: Matrices) -> Plain:
        return self._plain.misreading([*matrices], lambda name, _: matrices[name])

    def explains(self, plain: Plain, left_over: float = LEFT_OVER) -> bool:
        return self._left_over(plain) < self._limit(left_over)

    def _limit(self, left_over: float = LEFT_OVER) -> float:
        # Where the output is far too small, even zeros would leave little of the error.
        return min(max(left_over * min(self.error, 1), NOISE_MULTIPLE * self.noise), self.error / 2)

    def last(self) -> Matrices:
        """The output is linear in the last matrix, so this fit is exact."""
        name, inputs = self._plain.names[-1], self._plain.last_input(self._place, self._x).double()
        missing = self._got - self._plain.expert(self._place, self._x)
        change = torch.linalg.lstsq(inputs, missing.double(), driver="gelsd").solution
        return {name: self._correct[name] + change.T.float()}

    def cause_of_kind(self, kind: Kind) -> str | None:
        """With the fewest matrices that will do."""
        *smaller, every = self._plain.subsets
        in_all = self._of_kind(kind, every)
        # Where each matrix has its own unknowns, fewer matrices cannot fit better.
        if not in_all and not kind.is_shared:
            return None
        good_enough = 2 * self._left_over(self.reading(in_all)) if in_all else math.inf
        fits = filter(None, (self._of_kind(kind, names) for names in smaller))
        fitted = next((fit for fit in fits if self._left_over(self.reading(fit)) < good_enough), in_all)
        return self.in_words(fitted) if fitted else None

    def activation(self) -> Plain:
        x, correct = self._x[:FEW_TOKENS], self._plain.activate
        usual = [rms(x @ self._correct[name].T) for name in self._plain.names[:-1]]
        size = rms(self._plain.last_input(self._place, x))

        def plain(table: Tensor) -> Plain:
            def activate(gate: Tensor, up: Tensor) -> Tensor:
                # The grid is squeezed so that it covers all values, and the change grows with both, as a product does.
                values = torch.stack([gate / usual[0], up / usual[-1]], -1)[None]
                growth = 1 + values.abs()
                change = grid_sample(table, values / growth, align_corners=True)[0, 0] * growth[0].prod(-1)
                return correct(gate, up) + size * change

            return replace(self._plain, activate=activate)

        return plain(*self._minimize([(1, 1, GRID, GRID)], plain, FEW_TOKENS, is_inward=True))

    def wrong_biases(self) -> tuple[str, ...] | None:
        def plain(names: Sequence[str], *changes: Tensor) -> Plain:
            by_name = dict(zip(names, changes, strict=True))
            return replace(self._plain, bias=lambda name, place: self._plain.bias(name, place) + by_name.get(name, 0))

        for names in self._plain.subsets:
            shapes = [(len(self._correct[name]),) for name in names]
            changes = self._minimize(shapes, partial(plain, names), FEW_TOKENS, is_inward="down" not in names)
            if self.explains(plain(names, *changes)):
                return names
        return None

    def inward_cause(self) -> str | None:
        whole = Kind(lambda parts: parts.values.shape, lambda parts, unknowns: unknowns * rms(parts.matrix()))
        fits = [fitted for name in self._plain.names[:-1] if (fitted := self._of_kind(whole, [name]))]
        return self.in_words(fits[0]) if len(fits) == 1 else None

    def wrong_channels(self) -> str | None:
        """However a few intermediate channels go wrong, the error is a sum of their columns of down."""
        down = self._correct["down"]
        (hidden, width), errors = down.shape, self._unseen_got - self._plain.expert(self._place, self._unseen_x)
        sizes = [size for size in (1, 8, 16, 32, 64, 128, 256) if 2 * size <= min(hidden, width)]
        for size in sizes:
            starts = [width - size, *range(0, width - size, size if size >= 32 else width)]
            for start in starts:
                directions = torch.linalg.qr(down[:, start : start + size]).Q
                if rms(errors - errors @ directions @ directions.T) < self._limit() * rms(self._unseen_got):
                    return f"only intermediate channels {start} to {start + size - 1} are wrong, before down reads them"
        return None

    def in_words(self, fitted: Matrices) -> str:
        if [*fitted] in (["down"], ["up"]) and (channels := self._channels(fitted)):
            return channels
        words = {name: describe(self.parts[name], used) or "misread" for name, used in fitted.items()}
        by_words = {cause: [name for name in words if words[name] == cause] for cause in words.values()}
        return "; ".join(f"{listed(names)}, {cause}" for cause, names in by_words.items())

    def _channels(self, fitted: Matrices) -> str | None:
        """To scale a column of down is to scale that row of up, so the output cannot tell which it was."""
        ((name, used),) = fitted.items()
        correct, used = (self._correct[name], used) if name == "down" else (self._correct[name].T, used.T)
        if not is_scaled_by_column(correct, used):
            return None
        factors = (used * correct).sum(0) / correct.square().sum(0)
        if not (place := place_of(used - correct, 1)):
            if factors.std() < 0.1 * (factors.mean() - 1).abs():
                return f"the expert's output is {float(factors.mean()):.3g} times what it should be"
            return "each intermediate channel is off by a factor, as by wrong scales of up"
        is_lost = used[:, place[1]].norm() < 0.2 * correct[:, place[1]].norm()
        fate = "left out" if is_lost else "scaled, in down's inputs or in up's outputs"
        return f"intermediate channels {place[0]} are {fate}"

    def _of_kind(self, kind: Kind, names: Sequence[str]) -> Matrices | None:
        """The fitted matrices, if they explain the output."""

        def matrices(*unknowns: Tensor) -> Matrices:
            own = unknowns * len(names) if kind.is_shared else unknowns
            pairs = zip(names, own, strict=True)
            return {name: self._correct[name] + kind.change(self.parts[name], values) for name, values in pairs}

        shapes = [kind.unknowns(self.parts[name]) for name in (names[:1] if kind.is_shared else names)]
        per_row = max(math.prod(shape) // len(self._correct[name]) for name, shape in zip(names, shapes, strict=False))
        tokens = HELD_OUT if kind.is_shared else max(TOKENS_PER_GROUP * per_row, FEW_TOKENS)
        is_inward = self._plain.names[-1] not in names
        best = self._minimize(shapes, lambda *unknowns: self.reading(matrices(*unknowns)), tokens, is_inward=is_inward)
        fitted = matrices(*best)
        return fitted if self.explains(self.reading(fitted)) else None

    def _minimize(
        self, shapes: Sequence[Sequence[int]], plain: Callable[..., Plain], tokens: int, *, is_inward: bool
    ) -> list[Tensor]:
        """`is_inward` says that the unknowns all lie before down."""
        unknowns = [torch.zeros(*shape, requires_grad=True) for shape in shapes]
        x, got = self._x[:tokens], self._got[:tokens]

        def errors(model: Plain) -> Tensor:
            difference = model.expert(self._place, x) - got
            return difference @ self._undoing_down if is_inward else difference

        size = rms(errors(self._plain))

        def loss() -> Tensor:
            search.zero_grad()
            error = (errors(plain(*unknowns)) / size).square().sum()
            error.backward()
            return error

        search = torch.optim.LBFGS(unknowns, max_iter=ROUND, history_size=12, line_search_fn="strong_wolfe")
        before = math.inf
        for _ in range(STEPS // ROUND):
            # A step returns the loss that it started from.
            if not (now := search.step(loss).item()) < STALLED * before:
                break
            before = now
        return [values.detach() for values in unknowns]

    @cached_property
    def _undoing_down(self) -> Tensor:
        """It weighs errors as they were before down, whose uneven gains would slow a fit."""
        directions, gains, _ = torch.linalg.svd(self._correct["down"], full_matrices=False)
        weighing: Tensor = directions / gains.clamp(min=float(gains.max()) / 8 or 1)
        return weighing

    def _left_over(self, plain: Plain) -> float:
        return rms(plain.expert(self._place, self._unseen_x) - self._unseen_got) / (rms(self._unseen_got) or 1)
