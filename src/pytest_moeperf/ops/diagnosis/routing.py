"""The usual mistakes around the experts: which token goes to which, and with what weight."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .calls import Call, Subject, places_of
from .evidence import Evidence, Suspect
from .misreadings import Change, Misreading, misreadings
from .parts import Stack

Mistake = Callable[[Call], Call]
MIXINGS: dict[str, Change] = {
    "routing weights are ignored": torch.ones_like,
    "routing weights are replaced by their mean": lambda mix: torch.full_like(mix, 1 / mix.shape[1]),
    "routing weights are applied twice": torch.square,
    "routing weights are normalized": lambda mix: mix / mix.sum(1, keepdim=True),
    "routing weights go through a softmax": lambda mix: mix.softmax(1),
    "routing weights go through a sigmoid": torch.sigmoid,
    "routing weights lose their sign": torch.abs,
    "routing weights are clamped at 1": lambda mix: mix.clamp(max=1),
    "routing weights are clamped to the range from 0 to 1": lambda mix: mix.clamp(0, 1),
    "routing weights are in reverse order": lambda mix: mix.flip(1),
    "routing weights are sorted, and the ids are not": lambda mix: mix.sort(1, descending=True).values,
    "routing weights are read transposed": lambda mix: mix.reshape(mix.shape[::-1]).T,
    "each expert gets the routing weight of the next": lambda mix: mix.roll(-1, 1),
    "each expert gets the routing weight of the one before": lambda mix: mix.roll(1, 1),
    "all experts get the first routing weight": lambda mix: mix[:, :1].expand_as(mix),
    "all experts get the last routing weight": lambda mix: mix[:, -1:].expand_as(mix),
    "all tokens get the routing weights of the first": lambda mix: mix[:1].expand_as(mix),
    "routing weights are indexed by token, not by slot": lambda mix: mix.flatten()[: len(mix), None].expand_as(mix),
}


def routing_suspects(evidence: Evidence, subject: Subject, batches: Sequence[object]) -> Iterator[Suspect]:
    correct = evidence.correct

    def misread_batches(change: Callable[[object], object]) -> list[Call]:
        return [subject.call(change(batch)) for batch in batches]

    for cause, change in subject.mistakes.items():
        yield Suspect(cause, correct, partial(misread_batches, change))
    mistakes = [*_experts(subject.expert_map, correct.last.experts), *_quantized_inputs(evidence.calls[0])]
    mistakes += _row_strides(evidence.calls[0].x.shape[1], correct.stacks[correct.names[0]].stored.rows)
    if subject.is_routed:
        mistakes += _slots(subject.expert_map, evidence.calls[0].judged is None)
    yield from (in_every_call(evidence, cause, mistake) for cause, mistake in mistakes)
    if len(correct.names) > 1:
        is_on_input = correct.layer.weights_on_input
        other_end = replace(correct, layer=replace(correct.layer, weights_on_input=not is_on_input))
        yield Suspect(f"routing weights are applied to the {'output' if is_on_input else 'input'}", other_end)
        yield Suspect("routing weights are applied in both GEMMs", replace(correct, mixes_twice=True))


def in_every_call(evidence: Evidence, cause: str, mistake: Mistake) -> Suspect:
    return Suspect(cause, evidence.correct, lambda: [mistake(call) for call in evidence.calls])


def _experts(expert_map: Tensor, experts: int) -> Iterator[tuple[str, Mistake]]:
    def placing(place: Callable[[Call], Tensor]) -> Mistake:
        return lambda call: replace(call, places=place(call))

    def mapped_by(other_map: Tensor) -> Mistake:
        return placing(lambda call: places_of(call.ids, other_map))

    def skipped_as(place: Change) -> Mistake:
        return placing(lambda call: torch.where(call.places < 0, place(call.ids), call.places))

    def served_as(places: Tensor) -> Mistake:
        return placing(lambda call: torch.where(call.places < 0, -1, places[call.places]))

    own = expert_map[expert_map >= 0]
    # A user's map may leave out an expert, or name one twice.
    if own.sort().values.equal(torch.arange(experts)):
        yield "the expert map is not followed", served_as(own.argsort())
        yield "the expert map is applied backwards", served_as(own.argsort()[own.argsort()])
        yield "the expert map is applied twice", served_as(own)
    if len(expert_map) > experts and len(own):
        yield "ids are taken for local ones, without the rank's offset", mapped_by(own)
    yield "ids to skip are clamped to the nearest expert", skipped_as(lambda ids: ids.clamp(0, experts - 1))
    yield "ids to skip run as expert 0", skipped_as(torch.zeros_like)
    yield "ids to skip run as the last expert", skipped_as(lambda ids: torch.full_like(ids, experts - 1))
    yield "ids to skip wrap around", skipped_as(lambda ids: ids % experts)
    yield "an id of -1 runs as the last expert", skipped_as(lambda ids: torch.where(ids == -1, experts - 1, -1))
    yield "an id past the last expert runs as that", skipped_as(lambda ids: torch.where(ids < 0, -1, experts - 1))
    yield "an id of -1 runs as expert 0", skipped_as(lambda ids: torch.where(ids < 0, 0, -1))
    for bits in range((len(expert_map) - 1).bit_length() - 1, 4, -1):
        yield f"ids are cut to {bits} bits", mapped_by(expert_map[torch.arange(len(expert_map)) % (1 << bits)])


def _row_strides(width: int, outputs: int) -> Iterator[tuple[str, Mistake]]:
    def with_stride(stride: int, call: Call) -> Call:
        starts = torch.arange(len(call.x)) * stride % call.x.numel()
        return replace(call, x=call.x.flatten().repeat(2).unfold(0, width, 1)[starts])

    def transposed(call: Call) -> Call:
        return replace(call, x=call.x.reshape(width, -1).T)

    padded = {-(-width // tile) * tile for tile in (64, 128, 256, 512)}
    for stride in sorted(
        {outputs, width // 2, 2 * width, *padded, *(width + more for more in (1, 8, 16, 32))} - {width}
    ):
        yield f"x is read with a row stride of {stride}, not {width}", partial(with_stride, stride)
    yield "x is read transposed", transposed


def _slots(expert_map: Tensor, sums: bool) -> Iterator[tuple[str, Mistake]]:
    def mixing(change: Change, call: Call) -> Call:
        return replace(call, mix=change(call.mix))

    def with_ids(call: Call, ids: Tensor) -> Call:
        return replace(call, places=places_of(ids, expert_map))

    def in_order(call: Call, order: Tensor, *fields: str) -> Call:
        return replace(call, **{name: getattr(call, name).flatten()[order].view(call.ids.shape) for name in fields})

    def numbers(call: Call) -> Tensor:
        return torch.arange(call.ids.numel()).view(call.ids.shape)

    def dense(values: Tensor) -> Tensor:
        has_room = values.untyped_storage().nbytes() >= values.storage_offset() * values.itemsize + values.nbytes
        return values.as_strided(values.shape, (values.shape[1], 1)) if has_room else values

    yield from ((cause, partial(mixing, change)) for cause, change in MIXINGS.items())
    whole = ("tokens", "places", "mix")
    mistakes: dict[str, Mistake] = {
        "routing weights are indexed by the place after sorting by expert, not by the slot": (
            lambda call: in_order(call, call.order.argsort(), "mix")
        ),
        "routing weights are sorted by expert once too often": lambda call: in_order(call, call.order, "mix"),
        "a token's ids are sorted, and its routing weights are not": lambda call: with_ids(call, call.ids.sort(1)[0]),
        "all slots get the token's first expert": lambda call: with_ids(call, call.ids[:, :1].expand_as(call.ids)),
        "all tokens get the experts of the first": lambda call: with_ids(call, call.ids[:1].expand_as(call.ids)),
        "ids are read transposed": lambda call: with_ids(call, call.ids.reshape(call.ids.shape[::-1]).T),
        "a slot's token is taken to be slot % tokens, not slot / top_k": (
            lambda call: replace(call, tokens=numbers(call) % len(call.x))
        ),
        "all slots read the first token": lambda call: replace(call, tokens=torch.zeros_like(call.tokens)),
        "outputs stay sorted by expert": lambda call: in_order(call, call.order, *whole),
        "outputs are sorted by expert again, instead of back": lambda call: in_order(
            call, call.order[call.order], *whole
        ),
        "outputs are laid out as [top_k, tokens]": lambda call: in_order(call, numbers(call).T.flatten(), *whole),
        "the strides of x are ignored": lambda call: replace(call, x=dense(call.x)),
        "the strides of the ids are ignored": lambda call: with_ids(call, dense(call.ids)),
        "the strides of the routing weights are ignored": lambda call: replace(call, mix=dense(call.mix)),
    }
    yield from mistakes.items()
    if sums:
        yield from _repeats()


def _repeats() -> Iterator[tuple[str, Mistake]]:
    def twin(call: Call, last: bool) -> Tensor:
        """For each slot, the token's first or last slot with the same expert."""
        same = (call.ids[:, :, None] == call.ids[:, None]).byte()
        return same.shape[2] - 1 - same.flip(2).argmax(2) if last else same.argmax(2)

    def once(last: bool, call: Call) -> Call:
        return replace(call, mix=call.mix * (twin(call, last) == torch.arange(call.ids.shape[1])))

    def with_one_weight(last: bool, call: Call) -> Call:
        return replace(call, mix=call.mix.gather(1, twin(call, last)))

    for last, word in ((False, "first"), (True, "last")):
        yield "an expert that a token has twice counts once", partial(once, last)
        yield (
            f"an expert that a token has twice gets the {word} routing weight both times",
            partial(with_one_weight, last),
        )


def _quantized_inputs(sample: Call) -> Iterator[tuple[str, Mistake]]:
    """An input that comes quantized can be misread in all the ways that weights can."""

    def misreading(misread: Misreading, call: Call) -> Call:
        assert call.quantized_x is not None
        stack = Stack(call.quantized_x)
        groups, counts = (values.tolist() for values in call.ids.unique(return_counts=True))
        rows = [misread(stack, group).matrix()[:count] for group, count in zip(groups, counts, strict=True)]
        return replace(call, x=torch.cat(rows))

    if sample.quantized_x is not None:
        for cause, misread in misreadings(Stack(sample.quantized_x)):
            yield f"x: {cause}", partial(misreading, misread)
