"""How `tune` finds the best settings, and what its trials say about the others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from ..core.errors import Interrupted
from ..core.outcome import Outcome
from ..core.text import counted, grouped
from ..kernels.spec import KernelSpec
from ..measure.job import Job
from ..measure.measurement import Measurement, admitted
from ..measure.pool import WorkerPool
from ..measure.ranking import measure_to_choose
from ..measure.settings import Settings
from ..measure.timing import BRIEF, SURVEY
from ..ops import Case
from ..runner.accuracy import Swept
from ..runs.tuning import Best
from ..stats.rules import Fastest, Once

# Timing every setting once, and the accuracy sweeps, usually take the rest of the time.
FINALS_SHARE = 0.4


@dataclass(frozen=True)
class Problem:
    """A setting was wrong, or could not be run or judged."""

    title: str
    outcome: Outcome
    reason: str


@dataclass(frozen=True)
class Winner:
    title: str
    row: Best


@dataclass
class Trials:
    """All that has been measured and checked. Everything that `tune` reports follows from it."""

    surveys: dict[int, Measurement] = field(default_factory=dict)
    """By the count of tokens. A survey times every setting once."""
    finals: list[Measurement] = field(default_factory=list)
    sweeps: dict[str, Swept] = field(default_factory=dict)
    """By the setting's title."""
    winners: dict[tuple[int, int], Winner | None] = field(default_factory=dict)
    """By the counts of tokens and of threads."""

    def problems(self) -> Iterator[Problem]:
        for measurement in (*self.surveys.values(), *self.finals):
            for result in measurement.results:
                title = result.job.spec.title
                if result.outcome in (Outcome.WRONG, Outcome.KNOWN_FAULT) or result.possible_fault:
                    yield Problem(title, Outcome.WRONG, result.reason or result.possible_fault or "")
                elif result.outcome not in (Outcome.CORRECT, Outcome.UNMEASURED):
                    yield Problem(title, result.outcome, result.reason)
        for title, swept in self.sweeps.items():
            if swept.outcome is Outcome.WRONG:
                yield Problem(title, Outcome.WRONG, f"{swept.reason}, in {swept.test}")
            elif not _vouches(swept):
                yield Problem(title, swept.outcome, f"the accuracy sweep could not check it: {swept.reason}")

    def unchecked_cases(self) -> list[str]:
        """A reason for each case that applies and could not run."""
        results = (result for measurement in (*self.surveys.values(), *self.finals) for result in measurement.results)
        reasons = {result.job.label: result.reason for result in results if result.outcome is Outcome.UNCHECKED}
        for title, swept in self.sweeps.items():
            if swept.outcome is Outcome.UNCHECKED:
                reasons |= swept.unchecked or {title: f"the accuracy sweep could not check {title}: {swept.reason}"}
        return list(reasons.values())

    def excluded(self) -> set[str]:
        """The settings that may not be chosen for any count of tokens."""
        wrong = {problem.title for problem in self.problems() if problem.outcome is Outcome.WRONG}
        return wrong | {title for title, swept in self.sweeps.items() if not _vouches(swept)}

    def best(self) -> list[Best]:
        excluded = self.excluded()
        rows = [winner.row for winner in self.winners.values() if winner and winner.title not in excluded]
        by_tokens = grouped(rows, lambda row: row.tokens)
        return [replace(row, scaling=by_tokens[row.tokens][0].seconds / row.seconds) for row in rows]


class Tuner:
    """`trials` holds what was finished, even if `run` is interrupted."""

    def __init__(self, settings: Settings, pool: WorkerPool, sweep: Callable[[KernelSpec], Swept]) -> None:
        self._settings, self._pool, self._sweep = settings, pool, sweep
        self.trials = Trials()

    def run(self, case: Case, token_counts: Sequence[int], seconds: float) -> None:
        for tokens in token_counts:
            self._survey(replace(case, tokens=tokens))
        thread_counts = dict.fromkeys(spec.process.threads.count for spec in self._settings.specs)
        contests = list(product(token_counts, thread_counts))
        rule = Fastest(FINALS_SHARE * seconds / len(contests))
        while undecided := [contest for contest in contests if not self._is_decided(contest)]:
            tokens, threads = undecided[0]
            self.trials.winners[tokens, threads] = self._winner(self.trials.surveys[tokens], threads, rule)

    def _survey(self, case: Case) -> None:
        """A setting that is left out may be the best, so all of them are timed, however long that takes."""
        settings, pool = self._settings, self._pool
        pool.progress.subject = counted(case.tokens, "token")
        jobs = [settings.planner.size(Job(case, spec), timed=True) for spec in settings.specs]
        try:
            survey = measure_to_choose(admitted(jobs, settings, pool), Once(), SURVEY, settings, pool)
        except Interrupted as interruption:
            self.trials.surveys[case.tokens] = interruption.finished
            raise
        self.trials.surveys[case.tokens] = survey

    def _is_decided(self, contest: tuple[int, int]) -> bool:
        """A later contest may show that the winner of an earlier one is wrong."""
        if contest not in self.trials.winners:
            return False
        winner = self.trials.winners[contest]
        return winner is None or winner.title not in self.trials.excluded()

    def _winner(self, survey: Measurement, threads: int, rule: Fastest) -> Winner | None:
        """There is none if every setting with so many threads is excluded."""
        final = self._contenders(survey, threads)
        while final.evidence.fastest_first():
            # The leader is swept first, since a wrong one would waste the time of the final.
            if self._passes_the_sweep(_leader(final)):
                self._pool.progress.subject = counted(final.results[0].job.case.tokens, "token")
                final = measure_to_choose(final, rule, BRIEF, self._settings, self._pool)
                self.trials.finals.append(final)
                if final.evidence.fastest_first() and self._passes_the_sweep(_leader(final)):
                    return Winner(_leader(final).title, _best(survey, final, rule))
            final = self._contenders(final, threads)
        return None

    def _contenders(self, measurement: Measurement, threads: int) -> Measurement:
        excluded = self.trials.excluded()
        specs = {number: measurement.results[number].job.spec for number in measurement.evidence.running}
        return measurement.among(
            number
            for number, spec in specs.items()
            if spec.process.threads.count == threads and spec.title not in excluded
        )

    def _passes_the_sweep(self, spec: KernelSpec) -> bool:
        """A setting may be correct on the timed cases alone."""
        if spec.title not in self.trials.sweeps:
            self.trials.sweeps[spec.title] = self._sweep(spec)
        return spec.title not in self.trials.excluded()


def _vouches(swept: Swept) -> bool:
    """Some of its cases may have been unable to run, which is reported apart."""
    return swept.outcome is Outcome.CORRECT or (swept.outcome is Outcome.UNCHECKED and bool(swept.passed))


def _leader(measurement: Measurement) -> KernelSpec:
    return measurement.results[measurement.evidence.fastest_first()[0]].job.spec


def _best(survey: Measurement, final: Measurement, rule: Fastest) -> Best:
    """The survey links the winners for all thread counts, and the final narrows the interval."""
    first, *others = final.evidence.fastest_first()
    job = final.results[first].job
    seconds, low, high = final.among(survey.evidence.running).seconds(first)
    best = Best(job.case.tokens, job.spec.process.threads.count, job.spec.tunable_values, seconds, (low, high))
    if not others:
        return best
    lead = final.evidence.change(first, others[0], rule.steps.threshold, rule.steps.risk)
    return replace(
        best,
        runner_up=final.results[others[0]].job.spec.tunable_values,
        lead=(lead.ratio, lead.low, lead.high),
        tied=lead.tied,
        unclear=lead.outcome is Outcome.INCONCLUSIVE,
    )
