"""Making further calls, in which one expert's output can be seen by itself."""

from dataclasses import replace

import torch
from torch import Tensor

from ..base import Wrong
from .calls import Call, Rows, Subject
from .evidence import Evidence, rms, without_unwritten

# Each bound call has buffers in the worker, and a decode kernel is probed with thousands of calls.
CALLS_AT_ONCE, BYTES_AT_ONCE = 64, 64 << 20
# A first look at an expert takes this many tokens, and this many experts get one.
FEW_TOKENS = MOST_EXPERTS = 8


class Prober:
    """Its calls have the size of a failing one, since a kernel chooses its method by that."""

    def __init__(self, subject: Subject, wrong: Wrong, evidence: Evidence) -> None:
        assert wrong.run is not None
        self._subject, self._run, self._evidence = subject, wrong.run, evidence
        number, self._row = evidence.call_of(int(evidence.wrong[0]))
        self._like, self._call = wrong.batches[number], evidence.calls[number]
        self._chance = torch.Generator().manual_seed(0)

    def worst_expert(self) -> Evidence | None:
        """A few rows of the one that is most wrong by itself, among the worst row's experts."""
        ids, places = (self._call.by_row(values)[self._row] for values in (self._call.ids, self._call.places))
        probes = [self.probe(expert, FEW_TOKENS) for expert in ids[places >= 0].unique().tolist()[:MOST_EXPERTS]]
        wrong = [probe for probe in probes if len(probe.wrong) or not probe.got.isfinite().all()]
        return max(wrong, key=lambda probe: rms(probe.errors), default=None)

    def probe(self, expert: int, tokens: int) -> Evidence:
        """At least this many rows, each of which is the expert's output times 1."""
        correct, place = self._evidence.correct, int(self._subject.expert_map[expert])
        at_once = max(min(CALLS_AT_ONCE, BYTES_AT_ONCE // (self._like.x.nbytes + self._like.out.nbytes)), 1)
        inputs: list[Tensor] = []
        outputs: list[Tensor] = []
        while missing := max(tokens - sum(map(len, inputs)), 0):
            count = min(-(-missing // len(inputs[0])), at_once) if inputs else 1
            batches = [self._subject.probe(self._like, expert, self._chance) for _ in range(count)]
            for batch, output in zip(batches, self._run(batches), strict=True):
                rows = Rows.of([self._subject.call(batch)])
                row, slot = ((rows.places == place) & (rows.mix != 0)).nonzero(as_tuple=True)
                inputs.append(rows.x[rows.tokens[row, slot]].float())
                outputs.append(without_unwritten(output)[row] / rows.mix[row, slot, None])
        x, got = (torch.cat(values)[:tokens] for values in (inputs, outputs))
        ids = torch.full((tokens, 1), expert)
        call = Call.of(x, ids, torch.ones(ids.shape), self._subject.expert_map, sums=True)
        noise = torch.full((tokens,), self._subject.noise)
        return replace(self._evidence, calls=[call], got=got, expected=correct.expert(place, x), noise=noise)
