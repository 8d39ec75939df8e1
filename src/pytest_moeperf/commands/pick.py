"""`moeperf pick`: which kernel, format and thread count should run a model here. docs/pick.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cache, partial

from .. import machine
from ..errors import BadInput, KernelFailure, headline
from ..kernels.spec import KernelSpec
from ..memory import BUDGETS
from ..models.model import Model
from ..ops import Case
from ..ops.forward import model_notes
from ..runner.admission import why_not_projected, why_not_run
from ..runner.faults import BUILT_IN, read_faults
from ..runner.job import Job, fitting_together
from ..runner.plan import Planner
from ..runner.pool import WorkerPool
from ..runner.race import Lap, Placing, final, race, sharing_the_cache
from ..runner.timing import Limits
from ..runner.trial import Trial
from ..units import show_size
from .pick_cases import Slice, all_experts_of, format_error, screen_of, slice_of

BUDGET = BUDGETS["standard"]
SCREEN, SURVEY = Limits(0.02, 3, disable_gc=True), Limits(0.25, 12, disable_gc=True, patience=1)
# Each stage may use this share of the time that is left when it starts.
SCREEN_SHARE, SURVEY_SHARE, FINAL_SHARE = 0.45, 0.75, 0.6
LEAST_FINAL_SECONDS, FINALISTS = 12, 4
# On the screen's small layer, a kernel must be this many times slower than a rival to be dropped.
FAR_BEHIND = 1.5
# Sizes and errors within this factor count as equal.
ALIKE = 1.07
# A server also decodes for several users at once, which is where some faults lie.
SMALL_BATCHES = (4, 16)


class Outcome(StrEnum):
    """Candidates are listed in this order."""

    RIGHT = auto()
    WRONG = auto()
    DROPPED = auto()
    """It was right on the screen, but far behind a rival that is no larger and no less exact."""
    UNMEASURED = auto()
    UNAVAILABLE = auto()


@dataclass(frozen=True)
class Wishes:
    max_error: float
    memory: int | None
    prompt: int
    formats: tuple[str, ...]


@dataclass(eq=False)
class Candidate:
    kernel: str
    format: str
    threads: int
    model_bytes: int
    fits: bool
    verdict: Outcome = Outcome.UNMEASURED
    reason: str | None = None
    decode_tokens_per_s: float | None = None
    decode_interval: tuple[float, float] | None = None
    prefill_tokens_per_s: float | None = None
    prefill_interval: tuple[float, float] | None = None
    format_error: float | None = None
    kernel_error: float | None = None
    unbeaten: bool = False
    """No other is as good in both speeds, size and error, and clearly better in one."""
    tied: bool = False
    """Its decode cannot be told from that of the recommended one."""

    @property
    def error(self) -> float:
        return math.hypot(self.format_error or 0, self.kernel_error or 0)

    def is_as_small_and_exact_as(self, other: "Candidate") -> bool:
        return self.model_bytes <= ALIKE * other.model_bytes and self.error <= ALIKE * other.error


@dataclass
class Picked:
    model: str
    moe_layers: int
    prompt_tokens: int
    memory_bytes: int
    max_error: float
    candidates: list[Candidate] = field(default_factory=list)
    recommended: Candidate | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 0 if self.recommended else 1 if all(each.verdict is Outcome.WRONG for each in self.candidates) else 2


def pick(model: Model, specs: Sequence[KernelSpec], wishes: Wishes, pool: WorkerPool) -> Picked:
    return _Picker(model, specs, wishes, pool).run()


class _Picker:
    def __init__(self, model: Model, specs: Sequence[KernelSpec], wishes: Wishes, pool: WorkerPool) -> None:
        self._model, self._wishes, self._pool = model, wishes, pool
        self._threads = max(spec.process.threads.count for spec in specs)
        self._planner = Planner([spec for spec in specs if not spec.adapter.interpreted()], wishes.formats, BUDGET)
        memory = wishes.memory or machine.available_memory()
        self._found = Picked(str(model), model.facts.moe_layers or 1, wishes.prompt, memory, wishes.max_error)
        self._specs: dict[Candidate, KernelSpec] = {}
        self._laps: dict[Candidate, list[Lap]] = {}
        self._dropped_by: dict[Candidate, list[Candidate]] = {}
        self._confirmed: set[Candidate] = set()
        self._format_error = cache(partial(format_error, model))

    def run(self) -> Picked:
        found = self._found
        found.notes += model_notes(self._model)
        if not self._model.facts.moe_layers:
            found.notes.append("The count of layers is not known, so sizes and speeds are those of one layer.")
        waiting = self._admitted()
        # What cannot be chosen is measured last, if at all.
        waiting.sort(key=lambda each: (not self._is_eligible(each), each.model_bytes))
        screened = self._screen(waiting)
        while screened:
            self._survey(screened)
            self._confirmed_leader()
            screened = {each: [] for each in self._take_back()}
        self._recommend()
        order = list(Outcome)
        found.candidates.sort(key=lambda each: (order.index(each.verdict), -(each.decode_tokens_per_s or 0)))
        return found

    def _admitted(self) -> list[Candidate]:
        if not (jobs := list(self._planner.unsized_jobs(Case(model=self._model), with_kernel=True))):
            raise BadInput("none of the chosen kernels runs a whole layer in these formats")
        for job in jobs:
            assert job.spec is not None
            size, threads = job.weight_bytes * self._found.moe_layers, job.spec.process.threads.count
            candidate = Candidate(_title(job.spec), job.case.format, threads, size, size <= self._found.memory_bytes)
            self._specs[candidate] = job.spec
            self._found.candidates.append(candidate)
            self._pool.progress(f"asking {candidate.kernel}")
            try:
                self._admit(candidate)
            except KernelFailure as failure:
                candidate.verdict, candidate.reason = Outcome.UNAVAILABLE, headline(failure)
        self._pool.vacate()
        return [each for each in self._found.candidates if each.verdict is Outcome.UNMEASURED]

    def _admit(self, candidate: Candidate) -> None:
        job = self._jobs(candidate, self._slice(candidate))[-1]
        if refusal := why_not_run(job, BUDGET, self._pool):
            candidate.verdict, candidate.reason = Outcome.UNAVAILABLE, refusal.reason
            return
        candidate.format_error = self._format_error(candidate.format)
        whole = Trial(self._specs[candidate], Case(model=self._model, format=candidate.format, draws=1), self._pool)
        sizes = (1, *SMALL_BATCHES, self._wishes.prompt)
        if faults := [fault for tokens in sizes for fault in whole.known_faults(_faults(), tokens, possible=True)]:
            candidate.verdict, candidate.reason = Outcome.WRONG, f"known fault: {faults[0].description}"

    def _screen(self, waiting: list[Candidate]) -> dict[Candidate, list[Lap]]:
        """Returns those that are worth measuring, the most promising first, with their laps if they had any."""
        slices = {each: screen_of(self._model, each.format, self._wishes.prompt) for each in waiting}
        jobs = {each: self._jobs(each, slices[each]) for each in waiting}
        jobs = {each: own for each, own in jobs.items() if not why_not_run(own[-1], BUDGET, self._pool)}
        self._pool.progress.subject = "screening"
        laps = self._noted(race(jobs, self._pool, BUDGET, SCREEN, SCREEN_SHARE * self._pool.progress.seconds_left))

        def beats(rival: Candidate, other: Candidate, factor: float) -> bool:
            behind = all(own.seconds > factor * its.seconds for own, its in zip(laps[other], laps[rival], strict=True))
            return (
                behind
                and rival.is_as_small_and_exact_as(other)
                and self._is_eligible(rival) >= self._is_eligible(other)
            )

        for each in laps:
            if rivals := [rival for rival in laps if beats(rival, each, FAR_BEHIND)]:
                each.verdict, each.reason = Outcome.DROPPED, f"far slower than {rivals[0].kernel} on {rivals[0].format}"
                self._dropped_by[each] = rivals
        kept = [each for each in waiting if each.verdict is Outcome.UNMEASURED]

        def promise(each: Candidate) -> tuple[bool, float]:
            """A kernel's rank among those that could take its place. The fastest of each size and error come first."""
            if each not in laps:
                # Decode is bound by reading the weights, so without a lap its size is the best guide.
                smallest = min(other.model_bytes for other in waiting)
                return not self._is_eligible(each), FINALISTS * each.model_bytes / smallest
            rivals = [
                rival for rival in laps if self._is_eligible(rival) and laps[rival][0].seconds < laps[each][0].seconds
            ]
            alike = sum(rival.is_as_small_and_exact_as(each) for rival in rivals)
            return not self._is_eligible(each), min(len(rivals), 2 * FINALISTS + alike)

        kept.sort(key=promise)
        # All are timed against the first, which must be steady. One with extra threads suffers from any load.
        anchor = [each for each in kept if each in laps and (laps[each][0].row.cores_wanted or 0) < each.threads + 0.5]
        return {each: laps.get(each, []) for each in (*anchor[:1], *kept)}

    def _survey(self, screened: dict[Candidate, list[Lap]]) -> None:
        jobs = {each: self._jobs(each, self._slice(each)) for each in (*self._laps, *screened)}
        anchor = next(iter(jobs.values()))[-1]
        for each in screened:
            # A race would pair them all the same, since all are timed against the first.
            pair = sharing_the_cache([anchor, jobs[each][-1]])
            if pair[1].memory > pair[0].memory and fitting_together(pair, BUDGET) < len(pair):
                each.reason = f"it does not fit in {show_size(BUDGET)} beside a rival"
                del jobs[each]

        def cost(each: Candidate) -> float:
            """Seconds, roughly: for starting, for making and judging the weights, and for twenty calls of prefill."""
            case = jobs[each][-1].case
            flops = 6 * case.hidden * case.intermediate * case.top_k * case.tokens
            rate = screened[each][-1].row.tflops * 1e12 if screened.get(each) else 2e10
            return 1 + 1e-7 * case.experts * case.hidden * case.intermediate + 20 * flops / rate

        self._pool.progress.subject = "measuring"
        seconds = SURVEY_SHARE * self._pool.progress.seconds_left
        self._laps = self._noted(race(jobs, self._pool, BUDGET, SURVEY, seconds, cost, known=self._laps))
        for each, laps in list(self._laps.items()):
            if refusal := why_not_projected(replace(laps[0].row, stands_for=[self._model.experts], scale=2)):
                each.reason = refusal.reason.partition(",")[0]
                del self._laps[each]
            else:
                each.verdict = Outcome.RIGHT

    def _take_back(self) -> list[Candidate]:
        """Those that were dropped only for rivals which then proved wrong."""
        back = [each for each, rivals in self._dropped_by.items() if all(r.verdict is Outcome.WRONG for r in rivals)]
        for each in back:
            each.verdict, each.reason = Outcome.UNMEASURED, None
            del self._dropped_by[each]
        return back

    def _confirmed_leader(self) -> Candidate | None:
        """The fastest that may be chosen, and that is also right with all of the model's experts."""
        laps = self._laps
        while leader := min(filter(self._is_eligible, laps), key=lambda each: laps[each][0].seconds, default=None):
            if leader in self._confirmed:
                return leader
            self._pool.progress.subject = "confirming"
            try:
                for tokens in (1, *SMALL_BATCHES, self._wishes.prompt):
                    trial = Trial(self._specs[leader], all_experts_of(self._model, leader.format, tokens), self._pool)
                    # Admission has looked up the faults at the model's widths. Any here are those of the narrow ones.
                    if not trial.why_not_run(BUDGET) and not trial.known_faults(_faults(), possible=True):
                        trial.check()
                self._confirmed.add(leader)
            except KernelFailure as failure:
                self._reject(leader, failure)
            self._pool.vacate()
        return None

    def _reject(self, each: Candidate, failure: KernelFailure) -> None:
        each.verdict, each.reason = Outcome.WRONG, headline(failure).partition(": ")[2]
        each.tied, each.kernel_error = False, None
        self._laps.pop(each, None)

    def _recommend(self) -> None:
        laps, found = self._laps, self._found
        eligible = sorted(filter(self._is_eligible, laps), key=lambda each: laps[each][0].seconds)
        close = [each for each in eligible if not laps[each][0].is_behind(laps[eligible[0]][0], 1.1)]
        for each in close:
            each.tied = not laps[each][0].is_behind(laps[close[0]][0])
        if len(close) > 1 and (seconds := FINAL_SHARE * self._pool.progress.seconds_left) > LEAST_FINAL_SECONDS:
            self._pool.progress.subject = "deciding"
            finalists = {each: self._jobs(each, self._slice(each))[0] for each in close[:FINALISTS]}
            self._settle(final(finalists, self._pool, BUDGET, seconds, least_heats=1), laps[close[0]][0])
            for each in close[FINALISTS:]:
                each.tied &= not any(laps[each][0].is_behind(laps[rival][0]) for rival in finalists if rival in laps)
        found.recommended = self._confirmed_leader()
        for each in laps:
            self._fill_in(each)
            each.tied &= each is not found.recommended

    def _settle(self, placings: dict[Candidate, Placing | KernelFailure], best: Lap) -> None:
        for each, placing in placings.items():
            if isinstance(placing, KernelFailure):
                self._reject(each, placing)
            else:
                margin = math.hypot(best.margin, math.log(placing.change.high / placing.change.ratio))
                lap = replace(self._laps[each][0], seconds=best.seconds * placing.change.ratio)
                self._laps[each][0], each.tied = replace(lap, margin=min(lap.margin, margin)), placing.tied

    def _fill_in(self, each: Candidate) -> None:
        (decode, prefill), sizes, layers = self._laps[each], self._slice(each), self._found.moe_layers
        each.decode_tokens_per_s, each.decode_interval = _rate(sizes.decode_share / layers, decode)
        each.prefill_tokens_per_s, each.prefill_interval = _rate(sizes.prefill_tokens / layers, prefill)
        each.unbeaten = not any(self._beats(rival, each) for rival in self._laps)

    def _beats(self, rival: Candidate, other: Candidate) -> bool:
        pairs = list(zip(self._laps[rival], self._laps[other], strict=True))
        better = any(own.is_behind(its) for its, own in pairs) or not other.is_as_small_and_exact_as(rival)
        return (
            better and rival.is_as_small_and_exact_as(other) and all(its.seconds <= own.seconds for its, own in pairs)
        )

    def _is_eligible(self, each: Candidate) -> bool:
        """If nothing fits this machine, and no memory was named, size does not count."""
        usable = (
            other for other in self._found.candidates if other.verdict not in (Outcome.WRONG, Outcome.UNAVAILABLE)
        )
        counts = self._wishes.memory or any(other.fits and other.error <= self._wishes.max_error for other in usable)
        return each.error <= self._wishes.max_error and (each.fits or not counts)

    def _noted(self, results: dict[Candidate, list[Lap] | KernelFailure]) -> dict[Candidate, list[Lap]]:
        for each, result in results.items():
            if isinstance(result, KernelFailure):
                self._reject(each, result)
            else:
                each.kernel_error = max(lap.row.rel_error for lap in result)
        return {each: result for each, result in results.items() if isinstance(result, list)}

    def _slice(self, each: Candidate) -> Slice:
        return slice_of(self._model, each.format, self._wishes.prompt, self._threads)

    def _jobs(self, each: Candidate, sizes: Slice) -> list[Job]:
        """Both have the same copies of the layer, so that one load serves them."""
        decode = self._planner.size(Job(replace(sizes.decode, fixed_size=True), self._specs[each]), timed=True)
        return [decode, Job(replace(decode.case, tokens=sizes.prefill.tokens).planned(draws=1), decode.spec)]


def _title(spec: KernelSpec) -> str:
    """The threads have a column of their own."""
    return replace(spec, setting=tuple(spec.tunable_values.items())).title


def _rate(tokens: float, lap: Lap) -> tuple[float, tuple[float, float]]:
    rate = tokens / lap.seconds
    return rate, (rate / math.exp(lap.margin), rate * math.exp(lap.margin))


_faults = cache(partial(read_faults, BUILT_IN))
