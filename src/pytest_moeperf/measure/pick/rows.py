"""The rows of `pick`'s table. Each is a function of the results, and is made again when those change."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace

from ...core.outcome import Outcome
from ...runs.candidates import Candidate, Question, Standing
from .offers import Offer
from .results import PickResults


def rows_of(offers: Sequence[Offer], results: PickResults, question: Question) -> dict[Offer, Candidate]:
    rows = {offer: _row(offer, results, question) for offer in offers}
    finished = [row for row in rows.values() if row.verdict is Standing.CORRECT]
    return {offer: _dropped_if_beaten(offer, row, finished, question) for offer, row in rows.items()}


def _row(offer: Offer, results: PickResults, question: Question) -> Candidate:
    row = Candidate(
        kernel=offer.title,
        format=offer.storage.name,
        threads=offer.spec.process.threads.count,
        model_bytes=offer.model_bytes,
        fits=offer.model_bytes <= results.free_gpu_memory.get(offer.first_job, question.memory_bytes),
        runtime=offer.runtime,
        checkpoint=offer.serving.checkpoint if offer.serving else None,
        commands=[shlex.join(words) for words in offer.serving.commands] if offer.serving else [],
        on_card=offer.first_job.device.is_gpu,
    )
    failures = results.failures_of(offer)
    if failures:
        is_wrong = failures[0].outcome in (Outcome.WRONG, Outcome.KNOWN_FAULT)
        return replace(row, verdict=Standing.WRONG if is_wrong else Standing.UNAVAILABLE, reason=failures[0].reason)

    row = replace(row, format_error=_format_error(offer, results))
    decode = results.decode.in_all_layers(offer)
    if decode is None:
        return row
    rate, highest, lowest = (1 / decode).tolist()
    row = replace(
        row,
        kernel_error=_kernel_error(offer, results),
        decode_tokens_per_s=rate,
        decode_interval=(lowest, highest),
        whole_decode_tokens_per_s=rate / offer.decode_factor if offer.knows_whole_model else None,
    )

    prefill = results.prefill.in_all_layers(offer)
    if prefill is None:
        return row
    rate, highest, lowest = (1 / prefill).tolist()
    generating = question.generated_tokens * offer.decode_factor * decode
    reading = question.prompt_tokens * offer.prefill_factor * prefill
    seconds, shortest, longest = (generating + reading).tolist()
    return replace(
        row,
        verdict=Standing.CORRECT,
        prefill_tokens_per_s=rate,
        prefill_interval=(lowest, highest),
        whole_prefill_tokens_per_s=rate / offer.prefill_factor if offer.knows_whole_model else None,
        request_seconds=seconds,
        request_interval=(shortest, longest),
    )


def _format_error(offer: Offer, results: PickResults) -> float | None:
    """The root mean square over the layers."""
    layers, errors = offer.storage.layers, results.format_errors
    if not all(name in errors for name in layers):
        return None
    return math.sqrt(sum(count * errors[name] ** 2 for name, count in layers.items()) / sum(layers.values()))


def _kernel_error(offer: Offer, results: PickResults) -> float:
    timings = (phase.results[job].timing for phase in (results.decode, results.prefill) for job in offer.layers)
    return max(timing.row.rel_error for timing in timings if timing)


def _dropped_if_beaten(offer: Offer, row: Candidate, finished: Sequence[Candidate], question: Question) -> Candidate:
    """Prefill need not be timed where decode alone takes longer than the request of a rival that is as good."""
    if row.verdict is not Standing.UNMEASURED or row.decode_interval is None:
        return row
    shortest_decode = question.generated_tokens * offer.decode_factor / row.decode_interval[1]
    for rival in finished:
        is_as_good = rival.is_as_small_and_exact_as(row) and (rival.fits or not row.fits)
        if is_as_good and rival.request_interval and rival.request_interval[1] < shortest_decode:
            return replace(row, verdict=Standing.DROPPED, reason=f"far slower than {rival.kernel} on {rival.format}")
    return row
