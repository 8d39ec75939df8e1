"""The order in which `pick` times and checks its offers, within its time."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from ...core.errors import Interrupted
from ...runs.candidates import Candidate, Question, Standing, Ties, choose
from ...stats.evidence import LOOKS
from ...stats.rules import Again, Once, Rule
from ..job import Job
from ..measurement import admitted
from ..pool import WorkerPool
from ..ranking import measure_to_choose
from ..settings import Settings
from ..timing import SURVEY
from .cases import format_error, with_tokens
from .checks import check_with_all_experts, why_never_chosen
from .offers import Offer
from .results import Phase, PickResults
from .rows import rows_of

# On a busy machine an answer with wide intervals is worth more than none.
LIMITS = replace(SURVEY, keeps_starved=True, checking=0.5)
# Decode may use this share of the time that is left, and each further timing of the choices the second.
DECODE_SHARE, FINAL_SHARE = 0.55, 0.1
# The choices must be checked with all the model's experts however late it is, so this share is kept for that.
CHECK_SHARE = 0.1
# A server also decodes for several users at once, which is where some faults lie.
SMALL_BATCHES = (4, 16)
# So many candidates get their prefill timed before the others are looked at again.
AT_ONCE = 10
# Those that tie for a choice are timed this often, even if the choice is conclusive.
TIE_REPETITIONS = 3
PhaseName = Literal["decode", "prefill"]


class Picker:
    """Its only state is `results`, from which `rows` follow. Both hold what was finished, if `run` is interrupted."""

    def __init__(self, question: Question, offers: Sequence[Offer], settings: Settings, pool: WorkerPool) -> None:
        self._question, self._offers, self._settings, self._pool = question, offers, settings, pool
        self._token_counts = (1, *SMALL_BATCHES, question.prompt_tokens)
        self._seconds_for_checks = CHECK_SHARE * pool.progress.seconds_left
        self.results = PickResults()
        self.rows = rows_of(offers, self.results, question)

    def run(self) -> Ties:
        self._admit()
        self._survey()
        self._time_again([row for tied in self._ties() for row in tied[: AT_ONCE // 2]], TIE_REPETITIONS)
        self._check_choices()
        for repetitions in LOOKS[:3]:
            self._time_again([row for pair in self._ties().inconclusive() for row in pair], repetitions)
            self._check_choices()
        return self._ties()

    def _admit(self) -> None:
        settings, pool = self._settings, self._pool
        jobs, reduced = _jobs_of(self._offers), settings.planner.smallest_reduced_layer
        decode = self._admitted({job: reduced(with_tokens(job, 1).planned(draws=2)) for job in jobs})
        prefill = self._admitted({job: reduced(with_tokens(job, self._question.prompt_tokens)) for job in jobs})
        self._learn(decode=decode, prefill=prefill)

        objections = {job: why_never_chosen(job, self._token_counts, settings, pool) for job in self._running(jobs)}
        self._learn(ruled_out={job: result for job, result in objections.items() if result})

        model = self._offers[0].model
        formats = dict.fromkeys(job.case.format for job in self._running(jobs))
        errors = {name: 0 if name in model.facts.exact_formats else format_error(model, name) for name in formats}
        gpus = {job: pool.usable_library(job).gpu for job in self._running(jobs)}
        self._learn(format_errors=errors, free_gpu_memory={job: gpu.free_memory for job, gpu in gpus.items() if gpu})

    def _admitted(self, reduced: dict[Job, Job]) -> Phase:
        measurement = admitted(list(reduced.values()), self._settings, self._pool)
        return Phase({job: number for number, job in enumerate(reduced)}, measurement.among([]))

    def _survey(self) -> None:
        """Time that prefill leaves goes back to decode. Past the time, it goes on only until it has an answer."""
        while unmeasured := self._offers_that_are(Standing.UNMEASURED):
            waiting = [offer for offer in unmeasured if not self.rows[offer].decode_tokens_per_s]
            if waiting and self._may_time("decode"):
                self._time("decode", waiting, Once(DECODE_SHARE * self._seconds_left))
            self._survey_prefill()
            if self._offers_that_are(Standing.UNMEASURED) == unmeasured:
                return

    def _survey_prefill(self) -> None:
        """The quickest in decode come first, so that the clear losers can be dropped."""
        tried: set[Offer] = set()
        while self._may_time("prefill"):
            rates = {
                offer: self.rows[offer].decode_tokens_per_s for offer in self._offers_that_are(Standing.UNMEASURED)
            }
            waiting = [offer for offer, rate in rates.items() if rate and offer not in tried]
            if not waiting:
                return
            waiting.sort(key=lambda offer: rates[offer] or 0, reverse=True)
            group = waiting[: AT_ONCE if self._has_time_for("prefill") else 1]
            tried.update(group)
            self._time("prefill", group, Once(self._seconds_left))

    def _time_again(self, rows: Collection[Candidate], repetitions: int) -> None:
        offers = self._offers_of(rows)
        for name in ("decode", "prefill"):
            if offers and self._has_time_for(name):
                self._time(name, offers, Again(repetitions, FINAL_SHARE * self._seconds_left))

    def _check_choices(self) -> None:
        """Each choice must also be correct with all the model's experts."""
        while True:
            # One that was dropped for a rival which then proved wrong is in the running again.
            self._survey()
            jobs = _jobs_of(self._offers_of(self._ties().choices()))
            unchecked = [job for job in jobs if job not in self.results.full_checks]
            if not unchecked:
                return
            for job in unchecked:
                checked = check_with_all_experts(job, self._token_counts, self._settings, self._pool)
                self._learn(full_checks={**self.results.full_checks, job: checked})

    def _time(self, name: PhaseName, offers: Iterable[Offer], rule: Rule) -> None:
        """They are interleaved with the fastest so far."""
        self._pool.progress.subject = name
        phase = self._phase(name)
        timed = self._running(phase.token_seconds)
        so_far = phase.among([*timed[:1], *_jobs_of(offers)])
        try:
            measured = measure_to_choose(so_far, rule, LIMITS, self._settings, self._pool)
        except Interrupted as interruption:
            self._learn(**{name: phase.continued(interruption.finished, timed)})
            raise
        self._learn(**{name: phase.continued(measured, timed)})

    def _learn(self, **changes: Any) -> None:
        self.results = replace(self.results, **changes)
        self.rows = rows_of(self._offers, self.results, self._question)

    def _ties(self) -> Ties:
        return choose(self._question, list(self.rows.values()))

    def _phase(self, name: PhaseName) -> Phase:
        return self.results.decode if name == "decode" else self.results.prefill

    def _running(self, jobs: Iterable[Job]) -> list[Job]:
        return [job for job in jobs if job not in self.results.failures]

    def _offers_of(self, rows: Collection[Candidate]) -> list[Offer]:
        return [offer for offer, row in self.rows.items() if row in rows]

    def _offers_that_are(self, verdict: Standing) -> list[Offer]:
        return [offer for offer, row in self.rows.items() if row.verdict is verdict]

    @property
    def _seconds_left(self) -> float:
        return self._pool.progress.seconds_left - self._seconds_for_checks

    def _has_time_for(self, name: PhaseName) -> bool:
        """Whether a repetition like the last one would end in time. Prefill takes at least as long as decode."""
        return self._seconds_left > (
            self._phase(name).last_repetition_seconds or self.results.decode.last_repetition_seconds
        )

    def _may_time(self, name: PhaseName) -> bool:
        """The time is overrun until one candidate is complete."""
        return self._has_time_for(name) or not self._offers_that_are(Standing.CORRECT)


def _jobs_of(offers: Iterable[Offer]) -> list[Job]:
    """Decode is bound by reading, so the smallest are the most promising. Those of one format share their weights."""
    jobs = dict.fromkeys(job for offer in offers for job in offer.layers)
    return sorted(jobs, key=lambda job: (job.weight_bytes, job.case.format))
