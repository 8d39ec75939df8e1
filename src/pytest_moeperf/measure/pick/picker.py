"""The order in which `pick` times and checks its offers, within its time."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from ...core.clock import running_time
from ...core.errors import Interrupted
from ...runs.candidates import Candidate, Question, Standing, Ties, choose
from ...stats.evidence import LOOKS
from ...stats.rules import Again, Once
from ..job import Job
from ..measurement import admitted
from ..pool import WorkerPool
from ..ranking import measure_to_choose
from ..settings import Settings
from ..timing import SURVEY
from .cases import format_error, with_tokens
from .checks import check_with_all_experts, why_never_chosen
from .offers import Offer
from .order import most_wanted_first
from .results import Phase, PickResults
from .rows import rows_of

# On a busy machine an answer with wide intervals is worth more than none.
LIMITS = replace(SURVEY, keeps_starved=True, checking=0.5)
# Decode may use this share of the time that is left, and each further timing of the choices the second.
DECODE_SHARE, FINAL_SHARE = 0.3, 0.1
# The choices must be checked with all the model's experts however late it is, so this share is kept for that.
CHECK_SHARE = 0.1
# A server also decodes for several users at once, which is where some faults lie.
SMALL_BATCHES = (4, 16)
# So many candidates get their prefill timed before the others are looked at again.
AT_ONCE = 10
# Those that tie for a choice are timed this often, even if the choice is conclusive.
TIE_REPETITIONS = 3
# A candidate is interleaved at least with the fastest so far.
PAIR = 2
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
        """Time that prefill leaves goes back to decode. Only the first answer is measured however long that takes."""
        while unmeasured := self._waiting_for("decode") + self._waiting_for("prefill"):
            if not self._has_an_answer and not self._waiting_for("prefill"):
                self._time("decode", self._waiting_for("decode")[:1], Once())
            if self._waiting_for("decode") and self._has_time_for("decode"):
                self._time("decode", self._waiting_for("decode"), Once(DECODE_SHARE * self._seconds_left))
            self._survey_prefill()
            if self._offers_that_are(Standing.UNMEASURED) == set(unmeasured):
                return

    def _survey_prefill(self) -> None:
        while waiting := self._waiting_for("prefill"):
            if not self._has_an_answer:
                self._time("prefill", waiting[:1], Once())
            elif self._has_time_for("prefill"):
                self._time("prefill", waiting[:AT_ONCE], Once(self._seconds_left))
            if self._waiting_for("prefill") == waiting:
                return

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

    def _time(self, name: PhaseName, offers: Iterable[Offer], rule: Once | Again) -> None:
        """They are interleaved with the fastest so far. A rule without a time has no deadline."""
        self._pool.progress.subject = name
        phase = self._phase(name)
        timed = self._running(phase.token_seconds)
        so_far = phase.among([*timed[:1], *_jobs_of(offers)])
        limits = LIMITS
        if math.isfinite(rule.seconds):
            # A repetition that the deadline cuts short is lost, so it has no more kernels than are likely to finish.
            most_jobs = min(max(phase.jobs_within(rule.seconds), PAIR), LIMITS.most_jobs)
            limits = replace(LIMITS, most_jobs=most_jobs, deadline=running_time() + self._seconds_left)
        try:
            measured = measure_to_choose(so_far, rule, limits, self._settings, self._pool)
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

    def _offers_that_are(self, verdict: Standing) -> set[Offer]:
        return {offer for offer, row in self.rows.items() if row.verdict is verdict}

    def _waiting_for(self, name: PhaseName) -> list[Offer]:
        unmeasured = (offer for offer, row in self.rows.items() if row.verdict is Standing.UNMEASURED)
        waiting = (offer for offer in unmeasured if bool(self.rows[offer].decode_tokens_per_s) == (name == "prefill"))
        return most_wanted_first(waiting, self.rows, self._question)

    @property
    def _has_an_answer(self) -> bool:
        return bool(self._offers_that_are(Standing.CORRECT))

    @property
    def _seconds_left(self) -> float:
        return self._pool.progress.seconds_left - self._seconds_for_checks

    def _has_time_for(self, name: PhaseName) -> bool:
        return self._phase(name).jobs_within(self._seconds_left) >= PAIR


def _jobs_of(offers: Iterable[Offer]) -> list[Job]:
    return list(dict.fromkeys(job for offer in offers for job in offer.layers))
