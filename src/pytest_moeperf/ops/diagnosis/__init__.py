"""Where a wrong result comes from. A cause is named only if it reproduces what the kernel gave."""

from dataclasses import replace
from itertools import chain

import torch

from ..base import Wrong, operation_of
from ..case import Case
from ..rows import RowReference
from .calls import Subject
from .evidence import Evidence, without_unwritten
from .fitting import fitted_cause, tokens_to_fit
from .plain import Plain
from .probing import Prober
from .routing import routing_suspects
from .slots import slot_cause
from .suspects import expert_suspects

# Hundreds of suspects are each run on a row with up to this many weights, which must take seconds.
MOST_WEIGHTS = 1 << 24
# With this many tokens, an expert has a few whole tiles of rows and a partial one.
TELLING_TOKENS = 203


def explain(case: Case, weights: object, subject: Subject, wrong: Wrong) -> str | None:
    if (evidence := _evidence(case, weights, subject, wrong)) is None:
        return None
    if not evidence.got.any():
        # A small call may lie wholly in a dropped tail, and only a larger one shows where that begins.
        operation, larger = operation_of(case), replace(case, tokens=max(case.tokens, TELLING_TOKENS)).planned(draws=1)
        if operation.why_unsupported(larger):
            return None
        batches = operation.batches(larger)
        wrong = replace(wrong, batches=batches, outputs=wrong.run(batches))
        if (evidence := _evidence(larger, weights, subject, wrong)) is None:
            return None
        if wrong.outputs[0].isnan().all() and not evidence.got.any():
            return "the kernel adds to the output without clearing it, or never writes it"
    return _cause(subject, wrong, evidence) if evidence.got.any() else None


def _evidence(case: Case, weights: object, subject: Subject, wrong: Wrong) -> Evidence | None:
    correct, batches = Plain.of(subject.matrices, subject.layer), wrong.batches[: len(wrong.outputs)]
    if correct.expert_size * subject.call(batches[0]).by_row(torch.zeros(1)).shape[1] > MOST_WEIGHTS:
        return None
    reference = operation_of(case).reference(case, weights, batches, lambda _: None)
    assert isinstance(reference, RowReference)
    evidence = Evidence(
        correct,
        calls=[subject.call(batch) for batch in batches],
        got=without_unwritten(torch.cat([*wrong.outputs])),
        expected=reference.expected(wrong.arithmetic).exact,
        noise=reference.noise(wrong.arithmetic).float().clamp(min=subject.noise),
    )
    return evidence if len(evidence.wrong) else None


def _cause(subject: Subject, wrong: Wrong, evidence: Evidence) -> str | None:
    """The cheap and exact ways come first, and those that need more calls of the kernel last."""
    batches = wrong.batches[: len(wrong.outputs)]
    suspects = chain(routing_suspects(evidence, subject, batches), expert_suspects(evidence.correct, wrong.arithmetic))
    throughout, in_places = evidence.verified(suspects)
    if cause := throughout or slot_cause(evidence, subject.is_routed):
        return cause
    if in_places:
        return f"{evidence.scope() or 'in some rows only, '}{in_places}"
    # A routing weight of zero on the input would not hide an expert that has biases.
    if subject.layer.weights_on_input and subject.layer.biases:
        return None
    prober = Prober(subject, wrong, evidence)
    if (probe := prober.worst_expert()) is None:
        return None
    expert, scope = int(probe.calls[0].ids[0, 0]), evidence.scope()
    # In a layer, a mistake in only some experts is hidden among the correct ones of each token.
    if len(evidence.right) and (cause := probe.verified(expert_suspects(probe.correct, wrong.arithmetic))[0]):
        return f"{scope or f'in some experts, such as {expert}, '}{cause}"
    cause = fitted_cause(prober.probe(expert, tokens_to_fit(probe.correct)))
    return cause and scope + cause
