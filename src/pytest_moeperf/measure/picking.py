"""Timing a request on each kernel in each storage. Each format of a storage is a job, and storages share those."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from ..core.errors import Interrupted
from ..core.outcome import Ground, Outcome, could_not_run
from ..core.text import counted
from ..kernels.spec import KernelSpec
from ..models.model import Model
from ..ops import Case
from ..ops.base import formats_of
from ..runs.candidates import Candidate, Picked, Standing, inconclusive
from ..stats.evidence import LOOKS
from ..stats.rules import Again, Once, Rule
from .admission import Refusal
from .checks import check
from .job import Job
from .measurement import Measurement, admitted, measure
from .pick_cases import all_experts_of, format_error
from .pool import WorkerPool
from .results import Result, admit, classify
from .settings import Settings
from .storages import Storage
from .timing import SURVEY

# On a busy machine an answer with wide intervals is worth more than none.
LIMITS = replace(SURVEY, keeps_starved=True, checking=0.5)
# Decode may use this share of the time that is left, and the choices' further turns the second.
DECODE_SHARE, FINAL_SHARE = 0.55, 0.1
# The choices must be checked with all the model's experts however late it is, so this share is kept for that.
CHECK_SHARE = 0.1
# A server also decodes for several users at once, which is where some faults lie.
SMALL_BATCHES = (4, 16)
# So many candidates get their prefill timed before the others are looked at again.
AT_ONCE = 10
# A quiet machine's intervals are about half of this.
WIDE_MARGIN = 0.15
DECODE, PREFILL = 0, 1
FEW_EXPERTS = "Prefill ran on {} experts, so with more threads a kernel that gives each whole experts is rated too low."
UNSTEADY = (
    "Intervals are wide, since the same calls took uneven times, as they do on a shared machine. "
    "Only the rivals for a choice are timed again, so compare others with --kernel and --format."
)
_Times = dict[int, np.ndarray]
"""For each job that has been timed, the seconds of one token in one layer, and the two ends of their interval."""


@dataclass(frozen=True, eq=False)
class _Offer:
    candidate: Candidate
    layers: dict[int, float]
    """For the number of each of its jobs, the layers that the job stands for."""
    stretch: tuple[float, float] | None
    """The whole model's time over its experts', in decode and in prefill."""

    def in_all_layers(self, times: _Times) -> np.ndarray | None:
        if not self.layers.keys() <= times.keys():
            return None
        return np.asarray(sum(count * times[number] for number, count in self.layers.items()))


class Picker:
    def __init__(
        self,
        found: Picked,
        model: Model,
        offers: Sequence[tuple[KernelSpec, Storage]],
        settings: Settings,
        pool: WorkerPool,
    ) -> None:
        self._found, self._model, self._planner, self._pool = found, model, settings.planner, pool
        self._settings = settings
        jobs = {Job(Case(model=model, format=name), spec): None for spec, storage in offers for name in storage.layers}
        # Decode is bound by reading, so the smallest are the most promising. Those of one format share their weights.
        self._jobs = sorted(jobs, key=lambda job: (job.weight_bytes, job.case.format))
        self._offers = [self._offer(spec, storage) for spec, storage in offers]
        self._token_counts = (1, *SMALL_BATCHES, found.prompt_tokens)
        self._measured: list[Measurement] = []
        self._failures: dict[int, Result] = {}
        self._partly_checked: dict[int, str] = {}
        self._checked: set[int] = set()
        self._ties: list[list[Candidate]] = []
        self._seconds_for_checks = CHECK_SHARE * pool.progress.seconds_left
        self._format_error = cache(partial(format_error, model))
        found.candidates = [offer.candidate for offer in self._offers]

    def run(self, must_fit: bool) -> None:
        try:
            self._admit()
            self._survey()
            self._decide(must_fit)
        except KeyboardInterrupt:
            self._found.interrupted = True
            self._found.recommended = self._found.near_lossless = self._found.smallest = None
        timed = (each.timing for phase in self._measured for each in phase.results if each.timing)
        margins = [each.margin for each in self._found.candidates if each.request_seconds]
        if any(timing.row.was_starved for timing in timed):
            self._found.notes.append("Other programs took the kernels' cores, so speeds are low and intervals wide.")
        elif margins and np.median(margins) > WIDE_MARGIN:
            self._found.notes.append(UNSTEADY)

    def problems(self) -> dict[str, Outcome]:
        """Why a better candidate than the choices may exist."""
        problems = could_not_run([reason for reason in map(self._why_unchecked, self._offers) if reason])
        if any(failure.outcome is Outcome.STOPPED for failure in self._failures.values()):
            problems["The machine stopped a candidate, which may have been the best."] = Outcome.STOPPED
        if pairs := inconclusive(self._ties):
            choice, rival = max(pairs, key=lambda pair: pair[0].highest_ratio_to(pair[1]))
            rivals = counted(len({rival for _, rival in pairs}), "rival")
            line = (
                f"The choice is inconclusive against {rivals}: {choice.kernel} on {choice.format} may take up to "
                f"{choice.highest_ratio_to(rival):.2f} times as long as {rival.kernel} on {rival.format}. "
                "A longer --time or a quieter machine would settle it."
            )
            problems[line] = Outcome.UNCLEAR
        return problems

    def attempts(self) -> Iterable[tuple[str, str | None]]:
        """For `never_ran`."""
        for offer in self._offers:
            each, refusals = offer.candidate, [f.refusal for n in offer.layers if (f := self._failures.get(n))]
            if not any(refusal and refusal.ground is Ground.NO_HARDWARE for refusal in refusals):
                unrun = each.verdict in (Standing.UNAVAILABLE, Standing.UNMEASURED)
                name = self._jobs[min(offer.layers)].spec.name
                yield name, (each.reason or "its turn did not come") if unrun else None

    def _why_unchecked(self, offer: _Offer) -> str | None:
        candidate = offer.candidate
        if candidate.verdict is Standing.UNMEASURED:
            return f"--time ran out before {candidate.kernel} on {candidate.format} was measured"
        if failures := [self._failures[number] for number in offer.layers if number in self._failures]:
            # One that is wrong or does not apply in some format is out of the running anyway.
            return failures[0].reason if {failure.outcome for failure in failures} == {Outcome.UNCHECKED} else None
        return next(filter(None, map(self._partly_checked.get, offer.layers)), None)

    def _offer(self, spec: KernelSpec, storage: Storage) -> _Offer:
        model, facts = self._model, self._model.facts
        layers = {self._jobs.index(Job(Case(model=model, format=name), spec)): n for name, n in storage.layers.items()}
        size = round(sum(count * self._jobs[number].weight_bytes for number, count in layers.items()))
        # The threads have a column of their own, so they are left out of its name.
        title = replace(spec, setting=tuple(spec.tunable_values.items())).title
        each = Candidate(title, storage.name, spec.process.threads.count, size, size <= self._found.memory_bytes)
        each.runtime = (spec.adapter.runtime or title) if spec.adapter.served else f"{title} (no server runs it here)"
        each.on_card = self._jobs[min(layers)].device.is_card
        if storage.other_weights is None:
            return _Offer(each, layers, None)
        # The other weights are taken to go as fast as the experts: byte for byte in decode, and else weight for weight.
        matrices = 2 + self._jobs[0].case.description.gated
        used = sum(layers.values()) * model.top_k * matrices * model.hidden * model.intermediate
        read = (storage.other_weights + facts.output_weights) / used
        read = storage.other_bytes / (size * model.top_k / model.experts) if storage.other_bytes else read
        return _Offer(each, layers, (1 + read, 1 + storage.other_weights / used))

    def _admit(self) -> None:
        stand_in, prompt = self._planner.smallest_stand_in, self._found.prompt_tokens
        decode = [stand_in(_with_tokens(job, 1).planned(draws=2)) for job in self._jobs]
        prefill = [stand_in(_with_tokens(job, prompt)) for job in self._jobs]
        if prefill[0].case.experts < min(self._planner.threads, self._model.experts, prompt * self._model.top_k):
            self._found.notes.append(FEW_EXPERTS.format(prefill[0].case.experts))
        self._measured = [admitted(jobs, self._settings, self._pool).among([]) for jobs in (decode, prefill)]
        for phase in self._measured:
            self._note(enumerate(phase.results))
        for number in set(range(len(self._jobs))) - self._failures.keys():
            for reason in filter(None, (each.why_not_quantized() for each in formats_of(self._jobs[number].case))):
                refusal = Refusal(Ground.UNAVAILABLE, f"its error is not known, since {reason}")
                self._note([(number, classify(self._jobs[number], refusal, self._settings, self._pool))])
            for tokens in self._token_counts:
                expected = classify(_with_tokens(self._jobs[number], tokens), None, self._settings, self._pool)
                if expected.possible_fault:
                    self._note([(number, replace(expected, outcome=Outcome.WRONG, reason=expected.possible_fault))])
        stored = self._model.facts.exact_formats
        for offer in (offer for offer in self._offers if offer.candidate.verdict is Standing.UNMEASURED):
            each, counts = offer.candidate, {self._jobs[n].case.format: count for n, count in offer.layers.items()}
            squares = sum(count * self._format_error(name) ** 2 for name, count in counts.items() if name not in stored)
            each.format_error = math.sqrt(squares / sum(counts.values()))
            if card := self._pool.usable_library(self._jobs[min(offer.layers)]).card:
                each.fits = each.model_bytes <= card.free_memory

    @property
    def _seconds_left(self) -> float:
        return self._pool.progress.seconds_left - self._seconds_for_checks

    def _has_time_for(self, phase: int) -> bool:
        """Whether a repetition like the last one would end in time. Prefill takes at least as long as decode."""
        repetitions = self._measured[phase].evidence.repetitions or self._measured[DECODE].evidence.repetitions
        return self._seconds_left > (repetitions[-1].seconds if repetitions else 0)

    def _survey(self) -> None:
        """Time that prefill leaves goes back to decode. Past the time, it goes on only until it has an answer."""
        while unmeasured := self._with(Standing.UNMEASURED):
            waiting = [offer for offer in unmeasured if not offer.candidate.decode_tokens_per_s]
            if waiting and (self._has_time_for(DECODE) or not self._with(Standing.RIGHT)):
                self._measure(DECODE, waiting, Once(DECODE_SHARE * self._seconds_left))
            self._prefill()
            if self._with(Standing.UNMEASURED) == unmeasured:
                return

    def _prefill(self) -> None:
        """Prefill is timed for the quickest in decode first, so that it can be left out for the clear losers."""
        tried: set[_Offer] = set()
        while self._has_time_for(PREFILL) or not self._with(Standing.RIGHT):
            waiting = [o for o in self._with(Standing.UNMEASURED) if o.candidate.decode_tokens_per_s and o not in tried]
            if not waiting:
                return
            waiting.sort(key=lambda offer: -(offer.candidate.decode_tokens_per_s or 0))
            group = waiting[: AT_ONCE if self._has_time_for(PREFILL) else 1]
            tried.update(group)
            self._measure(PREFILL, group, Once(self._seconds_left))

    def _decide(self, must_fit: bool) -> None:
        """Those that tie for a choice are timed again, and then those against which a choice is still inconclusive."""
        self._time_again({each for tied in self._found.choose(must_fit) for each in tied[: AT_ONCE // 2]}, 3)
        self._choose(must_fit)
        for count in LOOKS[:3]:
            self._time_again({candidate for pair in inconclusive(self._ties) for candidate in pair}, count)
            self._choose(must_fit)

    def _time_again(self, candidates: set[Candidate], count: int) -> None:
        offers = [offer for offer in self._offers if offer.candidate in candidates]
        for phase in (DECODE, PREFILL):
            if offers and self._has_time_for(phase):
                self._measure(phase, offers, Again(count, FINAL_SHARE * self._seconds_left))

    def _choose(self, must_fit: bool) -> None:
        """Each choice must also be right with all the model's experts."""
        while True:
            # One that was dropped for a rival which then proved wrong is in the running again.
            self._survey()
            self._ties = self._found.choose(must_fit)
            chosen = [tied[0] for tied in self._ties if tied]
            numbers = {number for offer in self._offers if offer.candidate in chosen for number in offer.layers}
            if not (unchecked := sorted(numbers - self._checked)):
                return
            self._checked |= numbers
            self._note((number, self._with_all_experts(number)) for number in unchecked)

    def _measure(self, phase: int, offers: Iterable[_Offer], rule: Rule) -> None:
        """They take turns with the fastest so far. What is finished is kept, even if it is then interrupted."""
        self._pool.progress.subject, so_far = ("decode", "prefill")[phase], self._measured[phase]
        timed = [number for number in so_far.evidence.fastest_first() if number not in self._failures]
        numbers = [*timed[:1], *sorted({number for offer in offers for number in offer.layers})]
        try:
            so_far = measure(so_far.among(numbers), rule, LIMITS, self._settings, self._pool)
        except Interrupted as interruption:
            so_far = interruption.finished
            raise
        finally:
            self._measured[phase] = so_far.among([*timed, *so_far.evidence.running])
            self._note(enumerate(so_far.results))

    def _with_all_experts(self, number: int) -> Result:
        """The experts are narrow, unless the kernel refuses those or has a fault on them that the model's lack."""
        results = []
        for tokens in self._token_counts:
            whole = _with_tokens(self._jobs[number], tokens).planned(layers=1)
            for job in (Job(all_experts_of(whole.case), whole.spec), whole):
                result = admit(job, self._settings, self._pool)
                if result.outcome is Outcome.UNMEASURED and not result.faults:
                    result = classify(job, check(job, self._pool), self._settings, self._pool)
                    break
            results.append(result)
        blocked = [result for result in results if result.outcome is Outcome.UNCHECKED]
        if not (ran := [each for each in results if not each.refusal]):
            refused = (blocked or results)[0]
            return replace(refused, reason=f"with all the model's experts, {refused.reason}")
        if blocked:
            self._partly_checked[number] = f"with all the model's experts, {blocked[0].reason}"
        return next((each for each in ran if each.outcome is not Outcome.RIGHT), ran[0])

    def _note(self, results: Iterable[tuple[int, Result]]) -> None:
        """Bring every candidate up to date."""
        for number, result in results:
            if result.outcome not in (Outcome.RIGHT, Outcome.UNMEASURED):
                self._failures.setdefault(number, result)
        decode, prefill = map(_token_seconds, self._measured)
        for offer in self._offers:
            self._fill_in(offer, decode, prefill)
        right = [offer.candidate for offer in self._with(Standing.RIGHT)]
        for offer in self._with(Standing.UNMEASURED):
            each, (_, most) = offer.candidate, offer.candidate.decode_interval or (0, math.inf)
            least = self._found.generated_tokens * (offer.stretch or (1, 1))[DECODE] / most
            for rival in right:
                is_alike = rival.is_as_small_and_exact_as(each) and rival.fits >= each.fits
                if is_alike and (rival.request_interval or (0, 0))[1] < least:
                    each.verdict, each.reason = Standing.DROPPED, f"far slower than {rival.kernel} on {rival.format}"

    def _fill_in(self, offer: _Offer, decode: _Times, prefill: _Times) -> None:
        each, (slower, slower_prefill) = offer.candidate, offer.stretch or (1, 1)
        each.forget_times()
        if failure := next(filter(None, map(self._failures.get, offer.layers)), None):
            is_wrong = failure.outcome in (Outcome.WRONG, Outcome.KNOWN_FAULT)
            each.verdict, each.reason = Standing.WRONG if is_wrong else Standing.UNAVAILABLE, failure.reason
            return
        if (generated := offer.in_all_layers(decode)) is None:
            return
        timings = (phase.results[number].timing for phase in self._measured for number in offer.layers)
        each.kernel_error = max(timing.row.rel_error for timing in timings if timing)
        rate, most, least = (1 / generated).tolist()
        each.decode_tokens_per_s, each.decode_interval = rate, (least, most)
        each.whole_decode_tokens_per_s = rate / slower if offer.stretch else None
        if (read := offer.in_all_layers(prefill)) is None:
            return
        rate, most, least = (1 / read).tolist()
        each.prefill_tokens_per_s, each.prefill_interval = rate, (least, most)
        each.whole_prefill_tokens_per_s = rate / slower_prefill if offer.stretch else None
        request = self._found.generated_tokens * slower * generated + self._found.prompt_tokens * slower_prefill * read
        each.request_seconds, least, most = request.tolist()
        each.verdict, each.request_interval = Standing.RIGHT, (least, most)

    def _with(self, verdict: Standing) -> list[_Offer]:
        return [offer for offer in self._offers if offer.candidate.verdict is verdict]


def _token_seconds(phase: Measurement) -> _Times:
    return {n: np.array(each) / phase.results[n].job.case.tokens for n, each in phase.all_seconds().items()}


def _with_tokens(job: Job, tokens: int) -> Job:
    return Job(replace(job.case, tokens=tokens), job.spec).planned(draws=1)
