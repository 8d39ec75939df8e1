"""The usual mistakes in an expert's own work: its matrices, its activation and its biases."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.nn.functional import hardswish, pad, silu

from ...core.arithmetic import Arithmetic
from ...models.model import ACTIVATION_SETTINGS
from ..forward import ACTIVATIONS, LayerDescription
from .evidence import Suspect
from .misreadings import OTHER_EXPERTS, Change, Misreading, lowest_code, misreadings, scale_indexings
from .plain import GEMM, Plain, in_matrices, listed

TILES = [1 << power for power in range(13)]
Activate = Callable[[Tensor, Tensor], Tensor]
GATED: dict[str, Activate] = {
    "relu": lambda gate, up: gate.relu() * up,
    "relu squared": lambda gate, up: gate.relu().square() * up,
    "hardswish": lambda gate, up: hardswish(gate) * up,
    "quick gelu, with an alpha of 1.702": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * up,
    "sigmoid(gate) * up": lambda gate, up: gate.sigmoid() * up,
    "gate * sigmoid(-gate) * up": lambda gate, up: gate * torch.sigmoid(-gate) * up,
    "gate * up": torch.mul,
    "silu(gate) without up": lambda gate, up: silu(gate),
    "silu(gate) + up": lambda gate, up: silu(gate) + up,
    "silu(gate * up)": lambda gate, up: silu(gate * up),
    "silu(gate) * silu(up)": lambda gate, up: silu(gate) * silu(up),
    "silu(gate) * (up + 1)": lambda gate, up: silu(gate) * (up + 1),
}
UNGATED: dict[str, Activate] = {
    "relu": lambda _, up: up.relu(),
    "silu": lambda _, up: silu(up),
    "a plain square": lambda _, up: up.square(),
    "the identity": lambda _, up: up,
}


def expert_suspects(correct: Plain, arithmetic: Arithmetic) -> Iterator[Suspect]:
    yield from _tails(correct)
    yield from _misread(correct)
    yield from _lowest_codes(correct)
    if arithmetic.quantizes:
        yield from _quantizing(correct, arithmetic)
    yield from layer_suspects(correct)
    if "gate" in correct.names:
        yield from _mixed_up_scales(correct)


def layer_suspects(correct: Plain) -> Iterator[Suspect]:
    """The few that take the matrices as they are decoded, and so are quick on a large layer too."""
    if GEMM not in correct.names:
        yield from (Suspect(cause, replace(correct, activate=wrong)) for cause, wrong in _activations(correct.layer))
    if correct.layer.biases:
        yield from _biases(correct)
    if "gate" in correct.names:
        yield from _mixed_up(correct)


def _misread(correct: Plain) -> Iterator[Suspect]:
    """In a mix of formats, a mistake in one format's code shows in all the matrices of that format."""
    # A row's matrices are kept while each subset of them is tried.
    kept = sum(stack.kept for stack in correct.stacks.values())
    by_format = {stack.stored.format: stack for stack in correct.stacks.values()}
    for weight_format, sample in by_format.items():
        own = {name for name, stack in correct.stacks.items() if stack.stored.format == weight_format}
        for cause, misread in misreadings(sample):
            wrong = lru_cache(kept)(partial(_misread_matrix, correct, misread))
            for names in filter(own.issuperset, correct.subsets):
                yield Suspect(in_matrices(names, cause), correct.misreading(names, wrong))


def _misread_matrix(correct: Plain, misread: Misreading, name: str, place: int) -> Tensor:
    return misread(correct.stacks[name], place).matrix()


def _tails(correct: Plain) -> Iterator[Suspect]:
    """A loop over tiles may lose the partial one at the end, the last or the first, or all but one."""
    losses: list[Callable[[int, int], range]] = [
        lambda width, tile: range(width // tile * tile, width),
        lambda width, tile: range((width - 1) // tile * tile, width),
        lambda width, tile: range(max(width - tile, 0), width),
        lambda width, tile: range(min(tile, width), width),
        lambda width, tile: range(width // 2, width),
        lambda width, tile: range(min(tile, width)),
        lambda width, tile: range((width - 1) // tile * tile),
        lambda width, tile: range(width // 2),
    ]
    seen = set()
    for dim, what in ((1, "inputs"), (0, "outputs")):
        widths = {name: (stack.stored.rows, stack.stored.columns)[dim] for name, stack in correct.stacks.items()}
        for names in correct.subsets:
            # To lose outputs of gate or up is to lose those inputs of down.
            if dim == 0 and correct.names[-1] not in names:
                continue
            for lost in ({name: loss(widths[name], tile) for name in names} for loss in losses for tile in TILES):
                lost = {name: stretch for name, stretch in lost.items() if stretch}
                cause = _losses_in_words(lost, what)
                if lost and cause not in seen and all(len(lost[name]) < widths[name] for name in lost):
                    seen.add(cause)
                    yield Suspect(cause, _losing(correct, lost, dim))


def _losses_in_words(lost: dict[str, range], what: str) -> str:
    causes = []
    for stretch in dict.fromkeys(lost.values()):
        names, span = [name for name in lost if lost[name] == stretch], f"{stretch[0]} to {stretch[-1]} are left out"
        is_intermediate = names == ["down"] if what == "inputs" else "down" not in names and GEMM not in names
        dimension = f"{what} ({'K' if what == 'inputs' else 'N'})"
        causes.append(f"intermediate channels {span}" if is_intermediate else in_matrices(names, f"{dimension} {span}"))
    return "; ".join(causes)


def _losing(correct: Plain, lost: dict[str, range], dim: int) -> Plain:
    def without(name: str, values: Tensor) -> Tensor:
        return values.index_fill(-1, torch.arange(lost[name].start, lost[name].stop), 0)

    if dim == 1:
        return correct.multiplying([*lost], lambda name, place, x: correct.matmul(name, place, without(name, x)))

    def bias(name: str, place: int) -> Tensor | float:
        own = correct.bias(name, place)
        return without(name, own) if name in lost and isinstance(own, Tensor) else own

    losing = correct.multiplying([*lost], lambda name, place, x: without(name, correct.matmul(name, place, x)))
    return replace(losing, bias=bias)


def _lowest_codes(correct: Plain) -> Iterator[Suspect]:
    """x86 multiplies unsigned by signed bytes, so kernels move one operand's sign to the other. -128 stays -128."""
    lowest = {name: lowest_code(stack) for name, stack in correct.stacks.items()}

    def matmul(name: str, place: int, x: Tensor) -> Tensor:
        parts = correct.stacks[name].parts(place)
        only_lowest = replace(parts, values=parts.values * (parts.values == lowest[name]))
        return correct.matmul(name, place, x) - 2 * x.clamp(max=0) @ only_lowest.matrix().T

    for names in correct.subsets:
        if all(lowest[name] for name in names):
            cause = f"the lowest code, {lowest[names[0]]}, times a negative activation has the wrong sign"
            yield Suspect(in_matrices(names, f"{cause}, as when -128 is negated"), correct.multiplying(names, matmul))


def _quantizing(correct: Plain, arithmetic: Arithmetic) -> Iterator[Suspect]:
    """Each mistake takes the activations as [tokens, groups, channels], and gives what the kernel makes of them."""

    def with_scales(change: Change, groups: Tensor) -> Tensor:
        scales = groups.abs().amax(2)
        # The rows that a kernel quantizes together are not known, so each token is taken alone.
        changed = torch.cat([change(row) for row in scales.split(1)])
        return groups * (changed / scales).nan_to_num(0, 0, 0)[..., None]

    def wrapped(groups: Tensor) -> Tensor:
        return torch.where(groups * 128 >= 127.5 * groups.abs().amax(2, keepdim=True), -groups, groups)

    def clipped(groups: Tensor) -> Tensor:
        top = groups.amax(2, keepdim=True).abs()
        return groups.clamp(-top, top)

    def matmul(mistake: Change, name: str, place: int, x: Tensor) -> Tensor:
        group = arithmetic.group_size or x.shape[1]
        groups = pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
        return correct.matmul(name, place, mistake(groups).flatten(1)[:, : x.shape[1]])

    top = 127 if arithmetic.activations == "int8" else 448
    mistakes: list[tuple[str, Change]] = [
        *((f"the activations' scales {cause}", partial(with_scales, change)) for cause, change in scale_indexings()),
        ("the activations' scales are left out", partial(with_scales, lambda scales: torch.full_like(scales, top))),
        ("the activations' scale comes from their maximum, not their largest magnitude", clipped),
        ("the largest activation is quantized to 128, which wraps to -128", wrapped),
    ]
    for cause, mistake in mistakes:
        for names in correct.subsets:
            yield Suspect(in_matrices(names, cause), correct.multiplying(names, partial(matmul, mistake)))


def _activations(layer: LayerDescription) -> Iterator[tuple[str, Activate]]:
    for name, activation in ACTIVATIONS.items():
        is_possible = (layer.gated or not activation.gated) and (layer.limit or not ACTIVATION_SETTINGS[name])
        if is_possible and name != layer.activation:
            yield f"the activation is {name}, not {layer.activation}", replace(layer, activation=name).activate
    for name, activate in (GATED if layer.gated else UNGATED).items():
        yield f"the activation is {name}, not {layer.activation}", activate
    if layer.activation == "swiglu_oai":
        yield "the activation's alpha is ignored", replace(layer, alpha=1).activate
        yield "the activation's alpha is 1.702, not the model's", replace(layer, alpha=1.702).activate
        unclamped, limit = replace(layer, limit=0).activate, layer.limit or torch.inf
        yield (
            "the activation does not add 1 to up",
            lambda g, u: unclamped(g.clamp(max=limit), u.clamp(-limit, limit) - 1),
        )
    if layer.activation == "soft_caps":
        yield "up has the soft cap of gate", replace(layer, up_limit=layer.limit).activate
        yield "the soft caps are swapped", replace(layer, limit=layer.up_limit, up_limit=layer.limit).activate
        yield "up has no soft cap", replace(layer, up_limit=0).activate
        yield "gate has no soft cap", replace(layer, limit=0).activate
    elif layer.limit:
        yield from _clamps(layer)


def _clamps(layer: LayerDescription) -> Iterator[tuple[str, Activate]]:
    limit, free = layer.limit, torch.inf

    def activate(gate_range: tuple[float, float], up_range: tuple[float, float], gate: Tensor, up: Tensor) -> Tensor:
        return replace(layer, limit=0).activate(gate.clamp(*gate_range), up.clamp(*up_range))

    for cause, gate_range, up_range in (
        ("the activation does not clamp", (-free, free), (-free, free)),
        ("gate is not clamped", (-free, free), (-limit, limit)),
        ("up is not clamped", (-free, limit), (-free, free)),
        ("up is clamped only from above", (-free, limit), (-free, limit)),
        ("gate is clamped from below too", (-limit, limit), (-limit, limit)),
        ("gate has the clamp of up, and up that of gate", (-limit, limit), (-free, limit)),
    ):
        yield cause, partial(activate, gate_range, up_range)


def _biases(correct: Plain) -> Iterator[Suspect]:
    def of_other_expert(choose: Callable[[int, int], int], name: str, place: int) -> Tensor | float:
        return correct.bias(name, choose(place, correct.last.experts))

    def only_in(names: Sequence[str], wrong: Callable[[str, int], Tensor | float]) -> Plain:
        return replace(correct, bias=lambda name, place: (wrong if name in names else correct.bias)(name, place))

    def scaled(name: str, place: int) -> Tensor | float:
        parts = correct.stacks[name].parts(place)
        return correct.bias(name, place) * (1 if parts.scales is None else parts.spread(parts.scales)[:, -1])

    mistakes: dict[str, Callable[[str, int], Tensor | float]] = {
        "are left out": lambda name, place: 0,
        "are added before the scales multiply": scaled,
        "are added twice": lambda name, place: 2 * correct.bias(name, place),
        "are subtracted": lambda name, place: -correct.bias(name, place),
        **{f"are those of {other}": partial(of_other_expert, choose) for other, choose in OTHER_EXPERTS.items()},
    }
    for cause, wrong in mistakes.items():
        yield from (
            Suspect(f"the biases of {listed(names)} {cause}", only_in(names, wrong)) for names in correct.subsets
        )
    yield Suspect("down's bias is not multiplied by the routing weight", replace(correct, mixes_bias=False))
    if "gate" in correct.names:
        swapped = only_in(("gate", "up"), lambda name, place: correct.bias("up" if name == "gate" else "gate", place))
        yield Suspect("the biases of gate and up are swapped", swapped)


def _mixed_up(correct: Plain) -> Iterator[Suspect]:
    up = correct.stacks["up"]

    def taken_for_interleaved(run: int, gates: Tensor, ups: Tensor) -> Tensor:
        runs = torch.cat([gates, ups], 1).unflatten(1, (-1, 2, run))
        return correct.activate(runs[:, :, 0].flatten(1), runs[:, :, 1].flatten(1))

    def taken_for_halves(run: int, gates: Tensor, ups: Tensor) -> Tensor:
        both = torch.stack([gates.unflatten(1, (-1, run)), ups.unflatten(1, (-1, run))], 2)
        return correct.activate(*both.flatten(1).chunk(2, 1))

    activations: dict[str, Activate] = {
        "gate and up are swapped": lambda gates, ups: correct.activate(ups, gates),
        "gate is used for up too": lambda gates, ups: correct.activate(gates, gates),
        "up is used for gate too": lambda gates, ups: correct.activate(ups, ups),
    }
    for run in (run for run in TILES[:8] if up.stored.rows % run == 0 and run < up.stored.rows):
        in_runs = f" in runs of {run}" if run > 1 else ""
        activations[f"gate and up are read as if interleaved{in_runs}"] = partial(taken_for_interleaved, run)
        activations[f"gate and up are read without de-interleaving{in_runs}"] = partial(taken_for_halves, run)
    yield from (Suspect(cause, replace(correct, activate=wrong)) for cause, wrong in activations.items())


def _mixed_up_scales(correct: Plain) -> Iterator[Suspect]:
    gate, up = correct.stacks["gate"], correct.stacks["up"]

    def with_field_of_other(field: str, name: str, place: int) -> Tensor:
        own, other = (gate, up) if name == "gate" else (up, gate)
        return replace(own.parts(place), **{field: getattr(other.parts(place), field)}).matrix()

    if gate.stored.format != up.stored.format or gate.parts(0).scales is None:
        return
    for field in ("scales", "global_scale") if gate.stored.global_scales is not None else ("scales",):
        what, wrong = field.replace("_", " "), partial(with_field_of_other, field)
        yield Suspect(f"up uses the {what} of gate", correct.misreading(["up"], wrong))
        yield Suspect(f"gate uses the {what} of up", correct.misreading(["gate"], wrong))
        yield Suspect(f"gate and up use each other's {what}", correct.misreading(["gate", "up"], wrong))
