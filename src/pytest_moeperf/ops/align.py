"""The alignment, `moe_align_block_size`: slots sorted into blocks that each belong to one expert."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..core.arithmetic import Arithmetic
from ..core.errors import whole_number
from ..core.row import Detail, Row
from ..core.units import KERNEL_ERROR
from .base import Cost, Reference, among, generator
from .case import USUAL_BLOCK_SIZE, Case
from .changes import Changes, Order
from .inputs import draw_ids, in_layout, routing_details
from .verdict import Verdict, unwritten_note
from .weightless import Weightless, without_weights

MAX_BLOCK_SIZE = 1024
# Kernels write the padding in vectors of so many.
VECTOR = 4
SKIPPED = -1


@dataclass(frozen=True, eq=False)
class Alignment:
    """Slot t * top_k + j is token t with its j-th expert. What lies past the padded length may be anything."""

    sorted_token_ids: Tensor
    """int32: the slots. A block ends in padding, which is the number of slots."""
    expert_ids: Tensor
    """int32: the expert of each block, after the map. A skipped slot is in a block of -1, or in none."""
    num_tokens_post_padded: Tensor
    """int32 [1]"""


@dataclass(frozen=True, eq=False)
class AlignBatch:
    """The inputs of one call, and the buffers for its output."""

    ids: Tensor
    """int64 [tokens, top_k]. -1 is skipped."""
    num_experts: int
    block_size: int
    expert_map: Tensor | None
    """int32 [num_experts]: each expert's number on this rank, or -1 if its slots are skipped"""
    out: Alignment


def experts_of_slots(batch: AlignBatch) -> Tensor:
    ids = batch.ids.flatten().long().cpu()
    is_expert = among(ids, range(batch.num_experts))
    experts = ids if batch.expert_map is None else batch.expert_map.cpu().long()[ids * is_expert]
    return torch.where(is_expert, experts, SKIPPED)


class AlignReference(Reference):
    batches: Sequence[AlignBatch]

    def judge(self, outputs: Iterable[Alignment], arithmetic: Arithmetic, first: int = 0) -> Verdict:
        for call, (batch, output) in enumerate(zip(self.batches[first:], outputs, strict=False), first):
            if problem := next(_malformed(batch, output), None) or next(_misplaced(batch, output), None):
                return Verdict([f"in call {call}, {problem}"])
        return Verdict()

    def first_exact(self) -> Alignment:
        batch = self.batches[0]
        experts, size = experts_of_slots(batch), batch.block_size
        slots, owners = list[int](), list[int]()
        for expert in experts[experts != SKIPPED].unique().tolist():
            own = (experts == expert).nonzero()[:, 0].tolist()
            slots += own + [len(experts)] * (-len(own) % size)
            owners += [expert] * -(-len(own) // size)
        return Alignment(*(torch.tensor(values, dtype=torch.int32) for values in (slots, owners, [len(slots)])))


def _malformed(batch: AlignBatch, output: Alignment) -> Iterator[str]:
    for name, tensor in vars(output).items():
        if tensor.dtype not in (torch.int32, torch.int64):
            yield f"{name} is {tensor.dtype}, and should be int32"
    if output.num_tokens_post_padded.numel() != 1:
        yield f"the call must return ({', '.join(vars(output))}), the last with one element, or fill batch.out"
    length, size = int(output.num_tokens_post_padded), batch.block_size
    given = f"num_tokens_post_padded is {length}{unwritten_note(output.num_tokens_post_padded)}"
    if length < 0 or length > min(output.sorted_token_ids.numel(), output.expert_ids.numel() * size):
        yield f"{given}, and there are {output.sorted_token_ids.numel()} places and {output.expert_ids.numel()} blocks"
    if length % size:
        yield f"{given}, which is no multiple of the block size, {size}"


def _blocks(batch: AlignBatch, output: Alignment) -> tuple[Tensor, Tensor]:
    """The slots [blocks, block_size] and the experts [blocks] that lie within the padded length."""
    count = int(output.num_tokens_post_padded) // batch.block_size
    slots = output.sorted_token_ids.flatten()[: count * batch.block_size].view(count, batch.block_size)
    return slots, output.expert_ids.flatten()[:count]


def _misplaced(batch: AlignBatch, output: Alignment) -> Iterator[str]:
    """Each check relies on those before it, so only the first problem may be asked for."""
    experts, (slots, owners) = experts_of_slots(batch), _blocks(batch, output)
    padding = len(experts)
    for block, place in ((slots < 0) | (slots > padding)).nonzero()[:1].tolist():
        value = f"{slots[block, place]}{unwritten_note(slots[block, place])}"
        yield f"place {place} of block {block} holds {value}; there are {padding} slots, so the padding is {padding}"
    is_slot = slots < padding
    for block, place in (
        (is_slot & (torch.nn.functional.pad(experts, (0, 1))[slots] != owners[:, None])).nonzero()[:1].tolist()
    ):
        slot, owner = int(slots[block, place]), f"{owners[block]}{unwritten_note(owners[block])}"
        yield f"slot {slot} {_belongs(experts[slot])}, and is in block {block}, whose expert is {owner}"
    times = slots[is_slot].bincount(minlength=padding)
    for (slot,) in (times > 1).nonzero()[:1].tolist():
        yield f"slot {slot} is there {times[slot]} times"
    missing = ((times == 0) & (experts != SKIPPED)).nonzero()[:, 0]
    for slot in missing[:1].tolist():
        yield f"slot {slot} {_belongs(experts[slot])}, and is missing; so are {len(missing) - 1} more of the {padding}"
    for block, place in (is_slot[:, 1:] & ~is_slot[:, :-1]).nonzero()[:1].tolist():
        yield f"block {block} has padding at place {place}, before a slot; Marlin takes a block's first places"
    for (block,) in (~is_slot.any(1) & (owners != SKIPPED)).nonzero()[:1].tolist():
        yield f"block {block} is all padding, and has the expert {owners[block]}{unwritten_note(owners[block])}"
    loads, blocks = (ids[ids != SKIPPED].bincount(minlength=batch.num_experts) for ids in (experts, owners))
    for (expert,) in (blocks != -(-loads // batch.block_size)).nonzero()[:1].tolist():
        yield f"expert {expert} has {blocks[expert]} blocks of {batch.block_size} for its {loads[expert]} slots"


def _belongs(expert: Tensor) -> str:
    return "is skipped" if expert == SKIPPED else f"is of expert {expert}"


@dataclass(frozen=True)
class Align(Weightless[AlignBatch]):
    name = "align"
    reference = AlignReference
    takes_ids = True
    has_format = False
    operand = "ids"

    block_size: int = USUAL_BLOCK_SIZE

    def __post_init__(self) -> None:
        whole_number("block_size", self.block_size, 1, MAX_BLOCK_SIZE)

    def variations(self) -> dict[str, object]:
        return {f"b{self.block_size}": self.block_size != USUAL_BLOCK_SIZE}

    def normalized(self, case: Case) -> Case:
        """One rank of several has its own experts, and skips the ids of the others."""
        own = without_weights(case, case.model.experts, min(case.top_k, case.model.experts))
        return replace(own, routing="skipped") if case.model.ep > 1 else own

    def batches(self, case: Case) -> list[AlignBatch]:
        slots, size = case.tokens * case.top_k, self.block_size
        # As in vLLM and SGLang, there is room for the most that any routing needs. Skipped slots count as an expert.
        places = -(-(slots + min(slots, case.experts + 1) * (size - 1)) // VECTOR) * VECTOR
        expert_map, batches = _draw_map(case) if case.expert_map else None, []
        for draw in range(case.plan.draws):
            ids = draw_ids(case, draw)
            ids = in_layout(torch.where(ids == case.experts, SKIPPED, ids), case.layout)
            out = Alignment(*(torch.empty(count, dtype=torch.int32) for count in (places, -(-places // size), 1)))
            batches.append(AlignBatch(ids, case.experts, size, expert_map, out))
        return batches

    def nan_batch(self, case: Case) -> AlignBatch:
        """Ids have no NaN. A larger batch leaves its counts behind all the same."""
        return self.larger_batch(case)

    def cost(self, case: Case, batches: Sequence[AlignBatch]) -> Cost:
        slots = batches[0].ids.numel()
        return Cost(bytes=8 * slots, flops=slots, reach=0)

    def working_bytes(self, case: Case) -> int:
        places = case.tokens * case.top_k + (case.experts + 1) * self.block_size
        return 24 * case.tokens * case.experts + (64 + 24 * case.plan.draws) * places

    def details(self, case: Case, batches: Sequence[AlignBatch]) -> dict[str, Detail]:
        return routing_details(case) | {"block": self.block_size}

    def columns(self, row: Row) -> dict[str, str | None]:
        return super().columns(row) | dict.fromkeys(("format", KERNEL_ERROR, "declared arithmetic"))

    def changes(self, batch: AlignBatch) -> Changes:
        return {"ids": [Order(batch.ids)]}

    def comparable(self, batch: AlignBatch, output: Alignment) -> Tensor:
        """For each slot, the sum of the experts in whose blocks it lies, counted from 1."""
        experts = torch.zeros(batch.ids.numel() + 1, dtype=torch.float64)
        if not next(_malformed(batch, output), None):
            slots, owners = _blocks(batch, output)
            weights = (owners + 1.0).double().repeat_interleave(batch.block_size)
            experts.index_add_(0, slots.flatten().clamp(0, len(experts) - 1), weights)
        return experts[:-1]


def _draw_map(case: Case) -> Tensor:
    """About half of the experts are this rank's, in no order. A misread id reaches the first or last, so those are."""
    rng = generator(case, "map", case.experts)
    is_own = rng.permutation(case.experts) % 2 == 0
    is_own[[0, -1]] = True
    places = np.full(case.experts, SKIPPED, np.int32)
    places[is_own] = rng.permutation(int(is_own.sum()))
    return torch.from_numpy(places)
