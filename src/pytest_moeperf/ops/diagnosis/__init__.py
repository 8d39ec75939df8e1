"""Where a wrong result comes from. A cause is named only if it reproduces what the kernel gave."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from ...core.errors import KernelFailure, NotEmulated
from ..base import Wrong, operation_of
from ..case import Case
from ..rows import RowReference
from .calls import Rows, Subject
from .evidence import WRONG_MULTIPLE, Evidence, Suspect, without_unwritten
from .fitting import SLIGHT, fitted_cause, tokens_to_fit
from .overflows import overflow_cause
from .plain import Plain
from .probing import Prober
from .recipes import as_quantized, likeliest_recipe
from .routing import routing_suspects
from .slots import slot_cause
from .suspects import expert_suspects, layer_suspects

# Hundreds of suspects are each run on a row with up to this many weights, which must take seconds.
MOST_WEIGHTS = 1 << 26
# A row with more gets only the quick suspects. Its matrices are held in float32, which limits it to this many.
LARGEST_ROW = 3 << 27
# A fit takes hundreds of steps on hundreds of rows.
MOST_PROBED = 1 << 24
# With this many tokens, an expert has a few whole tiles of rows and a partial one.
TELLING_TOKENS = 203


def explain(case: Case, weights: object, subject: Subject, wrong: Wrong) -> str | None:
    # An empty call has nothing to tell.
    made = [(batch, output) for batch, output in zip(wrong.batches, wrong.outputs, strict=False) if len(output)]
    if not made or _row_size(subject, made[0][0]) > LARGEST_ROW:
        return None
    wrong = replace(wrong, batches=[batch for batch, _ in made], outputs=[output for _, output in made])
    reference = _reference(case, weights, wrong)
    evidence = _evidence(reference, subject, wrong)
    if len(evidence.wrong) and _is_correct_again(wrong, evidence):
        return "the same calls are correct when made again, so the fault needs an earlier call, or is a race"
    if not evidence.got.any():
        return _cause_of_no_output(case, weights, subject, wrong)
    recipe = likeliest_recipe(evidence, reference, wrong.arithmetic)
    if recipe and not reference.judge(wrong.outputs, recipe).problems:
        return f"the kernel has {recipe}, and is correct for that. If it is meant to, its arithmetic is {recipe!r}"
    if len(evidence.wrong) and (cause := _other_layer(case, evidence) or _cause(subject, wrong, evidence)):
        return cause
    if len(evidence.wrong) or evidence.got.isfinite().all():
        return _cause_within_the_noise(reference, subject, wrong, evidence)
    if wrong.run and subject.is_routed and evidence.got.isfinite().all(1).float().mean() < 0.25:
        # Only rows that stay finite can show where the limit is.
        wrong = _again(wrong, _fading(wrong.batches))
        evidence = _evidence(_reference(case, weights, wrong), subject, wrong)
    return overflow_cause(evidence, wrong.arithmetic)


def _row_size(subject: Subject, batch: object) -> int:
    """The weights behind one row of the output."""
    return _slots(subject, batch) * sum(stored.rows * stored.columns for stored in subject.matrices.values())


def _slots(subject: Subject, batch: object) -> int:
    return Rows.of([subject.call(batch)]).places.shape[1]


def _reference(case: Case, weights: object, wrong: Wrong) -> RowReference:
    reference = wrong.reference or operation_of(case).reference(case, weights, wrong.batches, lambda _: None)
    assert isinstance(reference, RowReference)
    return reference


def _evidence(reference: RowReference, subject: Subject, wrong: Wrong) -> Evidence:
    return Evidence(
        Plain.of(subject.matrices, subject.layer, _slots(subject, wrong.batches[0])),
        calls=[subject.call(batch) for batch in wrong.batches],
        got=without_unwritten(torch.cat([*wrong.outputs])),
        expected=reference.expected(wrong.arithmetic).exact,
        noise=reference.noise(wrong.arithmetic).float().clamp(min=subject.noise),
    )


def _again(wrong: Wrong, batches: list[Any]) -> Wrong:
    assert wrong.run is not None
    return replace(wrong, batches=batches, outputs=wrong.run(batches), reference=None)


def _is_correct_again(wrong: Wrong, evidence: Evidence) -> bool:
    """Stale data may happen to look like any other mistake."""
    if wrong.run is None:
        return False
    with suppress(KernelFailure, NotEmulated):
        again = replace(evidence, got=without_unwritten(torch.cat(wrong.run(wrong.batches))))
        return bool((again.errors <= again.noise * WRONG_MULTIPLE)[evidence.wrong].all())
    return False


def _fading(batches: Sequence[Any]) -> list[Any]:
    """From token to token the inputs get smaller."""
    counts = [len(batch.x) for batch in batches]
    factors = torch.logspace(0, -5, sum(counts), base=2)[:, None].split(counts)
    return [replace(batch, x=(batch.x * own).to(batch.x.dtype)) for batch, own in zip(batches, factors, strict=True)]


def _other_layer(case: Case, evidence: Evidence) -> str | None:
    if not (case.neighbour or case.reloaded):
        return None
    other = Plain.of({name: stack.stored.rolled() for name, stack in evidence.correct.stacks.items()}, case.description)
    cause = f"the weights are those of {'another layer' if case.neighbour else 'a layer that was loaded before'}"
    return evidence.verified([Suspect(cause, other)])[0]


def _cause_of_no_output(case: Case, weights: object, subject: Subject, wrong: Wrong) -> str | None:
    """A small call may lie wholly in a dropped tail, and only a larger one shows where that begins."""
    if wrong.run is None:
        return "the output is all zeros"
    larger = replace(case, tokens=max(case.tokens, TELLING_TOKENS), routing="uniform", rows=()).planned(draws=1)
    operation = operation_of(larger)
    if operation.why_unsupported(larger):
        return None
    wrong = _again(wrong, operation.batches(larger))
    evidence = _evidence(_reference(larger, weights, wrong), subject, wrong)
    if evidence.got.any():
        cause = _cause(subject, wrong, evidence) if len(evidence.wrong) else None
        return cause and f"as a call with {larger.tokens} tokens shows, {cause}"
    return "the kernel adds to the output without clearing it, or never writes it" if wrong.outputs[0].any() else None


def _cause_within_the_noise(reference: RowReference, subject: Subject, wrong: Wrong, evidence: Evidence) -> str | None:
    if not wrong.arithmetic.is_coarse or wrong.arithmetic.needs_peaks:
        return None
    finer = as_quantized(evidence, reference, wrong.arithmetic)
    # An error far above the noise has had its search.
    if not len(finer.wrong) or finer.errors[finer.wrong].median() > SLIGHT * evidence.noise.median():
        return None
    return _cause(subject, replace(wrong, run=None), finer)


def _cause(subject: Subject, wrong: Wrong, evidence: Evidence) -> str | None:
    """The cheap and exact ways come first, and those that need more calls of the kernel last."""
    correct, row_size = evidence.correct, _row_size(subject, wrong.batches[0])
    in_experts = layer_suspects(correct) if row_size > MOST_WEIGHTS else expert_suspects(correct, wrong.arithmetic)
    suspects = chain(routing_suspects(evidence, subject, wrong.batches), in_experts)
    throughout, in_places = evidence.verified(suspects)
    if cause := throughout or slot_cause(evidence, subject.is_routed):
        return cause
    if in_places:
        return f"{evidence.scope() or 'in some rows only, '}{in_places}"
    if wrong.run is None or row_size > MOST_PROBED:
        return None
    # A routing weight of zero on the input would not hide an expert that has biases.
    if subject.layer.weights_on_input and subject.layer.biases:
        return None
    prober = Prober(subject, wrong, evidence)
    if (probe := prober.worst_expert()) is None:
        places = evidence.rows.places[evidence.wrong].sort(1).values
        has_twin = ((places.diff(dim=1) == 0) & (places[:, 1:] >= 0)).any(1)
        return "an expert that a token has twice goes wrong, and is correct by itself" if has_twin.all() else None
    if not (probe.got.any() and probe.got.isfinite().all()):
        return None
    expert, scope = int(probe.calls[0].ids[0, 0]), evidence.scope()
    # In a layer, a mistake in only some experts is hidden among the correct ones of each token.
    if len(evidence.right) and (cause := probe.verified(expert_suspects(probe.correct, wrong.arithmetic))[0]):
        return f"{scope or f'in some experts, such as {expert}, '}{cause}"
    cause = fitted_cause(prober.probe(expert, tokens_to_fit(probe.correct)))
    return cause and scope + cause
