"""`moeperf tune`: a kernel's fastest setting that is right, for each count of tokens and threads."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, product

from ..core.errors import BadInput, Interrupted
from ..core.outcome import Outcome, could_not_run, exit_status, explained
from ..core.text import WIDTH, counted, first_few, grouped, printable, text_table, wrapped
from ..core.units import show_time
from ..kernels.tunables import parse_choices, with_settings
from ..measure.job import Job
from ..measure.measurement import Measurement, admitted, measure
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..measure.sweeps import Scope
from ..measure.timing import BRIEF, SURVEY
from ..models.presets import EXAMPLE, parse_model
from ..ops import Case
from ..ops.forward import model_notes
from ..runner.accuracy import few_experts, quick_sweep, summed_up
from ..runner.process import PytestRunner
from ..stats.rules import Fastest, Once
from .arguments import INTERRUPTED, MAX_TOKENS, MODEL, add_allowances, add_json, add_time, count_from, print_result
from .kernels import add_format_and_threads, one_format, one_kernel, with_threads, without_advice, workers

# Timing every setting once, and the accuracy sweeps, usually take the rest of the time.
FINALS_SHARE = 0.4


@dataclass(frozen=True)
class Best:
    tokens: int
    threads: int
    setting: dict[str, object]
    seconds: float
    interval: tuple[float, float]
    runner_up: dict[str, object] | None = None
    lead: tuple[float, float, float] | None = None
    """The runner-up's time over the best one's, and the ends of its interval."""
    tied: bool = False
    """The lead is not proven."""
    unclear: bool = False
    """It is not proven to be small either, so more time might settle it."""
    scaling: float = 1
    """Its speed over that of the best setting with the fewest threads."""


@dataclass
class Tuning:
    kernel: str
    case: str
    best: list[Best] = field(default_factory=list)
    wrong: dict[str, str] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False
    notes: list[str] = field(default_factory=list)


def add_arguments(parser: ArgumentParser) -> None:
    def counts(text: str) -> list[int]:
        return sorted({count_from(1, MAX_TOKENS)(part.strip()) for part in text.split(",")})

    add = parser.add_argument
    add("kernel", help="a name or module:Class")
    add("--param", action="append", default=[], metavar="NAME=VALUES", help="repeatable (default: all that it has)")
    add("--tokens", type=counts, default=[1, 64], metavar="COUNTS", help="(default: 1,64)")
    add("--model", default=EXAMPLE, help=f"{MODEL} (default: {EXAMPLE})")
    add_time(parser, 90)
    add_format_and_threads(parser)
    add_allowances(parser, [Outcome.UNCHECKED])
    add_json(parser)


def run(options: Namespace) -> int:
    spec, model = one_kernel(options.kernel), parse_model(options.model)
    choices = parse_choices(options.param or [name for name in spec.adapter.tunables if name not in dict(spec.setting)])
    if len(specs := with_threads(with_settings([spec], choices), options)) < 2:
        raise BadInput(f"{spec.name} has nothing to tune; declare `tunables` in its adapter, or give several --threads")
    if spec.is_never_timed:
        raise BadInput(f"{spec.name} is for a GPU and runs on the CPU here, so its times would mean nothing")
    case = Case(op=spec.adapter.operation, model=model, format=one_format(spec, options))
    found = Tuning(spec.name, f"{case.op} {model}, {case.format}", notes=[*model_notes(model)])
    with closing(PytestRunner()) as runner, workers(options.time) as pool:
        tuner = _Tuner(found, Settings(specs, (case.format,), Scope(models=(model,))), pool)
        tuner.runner = runner
        tuner.run(case, options.tokens, options.time)
    problems = could_not_run([*tuner.unchecked_cases.values()]) | tuner.problems
    found.notes += explained(problems, options.allowed)
    print_result(tuning_text(found), "\n\n", asdict(found), options)
    # A wrong setting is what `tune` is there to find, so it counts only if there is no other.
    outcomes = [Outcome.RIGHT] if found.best else [] if found.not_run else [Outcome.WRONG] * len(found.wrong)
    return INTERRUPTED if found.interrupted else exit_status([*outcomes, *problems.values()], options.allowed)


class _Tuner:
    runner: PytestRunner

    def __init__(self, found: Tuning, settings: Settings, pool: WorkerPool) -> None:
        self._found, self._planner, self._pool = found, settings.planner, pool
        self._settings = settings
        self._surveys: list[Measurement] = []
        self._winners: dict[int, tuple[str, Best | None]] = {}
        self._swept: set[str] = set()
        self._unswept: set[str] = set()
        self.unchecked_cases: dict[str, str] = {}
        self.problems: dict[str, Outcome] = {}

    def run(self, case: Case, tokens: Sequence[int], seconds: float) -> None:
        try:
            self._survey(case, tokens)
            self._decide(seconds)
        except KeyboardInterrupt:
            self._found.interrupted = True
            self._found.notes += ["The command was interrupted.", *filter(None, map(self._so_far, self._surveys))]
        winners = (best for title, best in self._winners.values() if best and not self._is_out(title))
        for group in grouped(winners, lambda best: best.tokens).values():
            self._found.best += [replace(best, scaling=group[0].seconds / best.seconds) for best in group]
        if self._found.best and (missed := {*tokens} - {best.tokens for best in self._found.best}):
            self.problems[f"No setting was chosen for {counted(min(missed), 'token')}."] = Outcome.UNCHECKED

    def _survey(self, case: Case, tokens: Sequence[int]) -> None:
        """A setting that is left out may be the best, so all of them are timed, however long that takes."""
        settings, pool = self._settings, self._pool
        for count in tokens:
            jobs = [self._planner.size(Job(replace(case, tokens=count), spec), timed=True) for spec in settings.specs]
            pool.progress.subject = counted(count, "token")
            if (scale := jobs[0].case.plan.scale) > 1:
                self._found.notes.append(
                    f"At {pool.progress.subject}, times are projected from 1/{scale} of the layer."
                )
            try:
                self._surveys.append(
                    self._noted(measure(admitted(jobs, settings, pool), Once(), SURVEY, settings, pool))
                )
            except Interrupted as interruption:
                self._surveys.append(self._noted(interruption.finished))
                raise

    def _decide(self, seconds: float) -> None:
        counts = dict.fromkeys(spec.process.threads.count for spec in self._settings.specs)
        contests, winners = list(product(self._surveys, counts)), self._winners
        rule = Fastest(FINALS_SHARE * seconds / len(contests))
        # A later contest may show that the winner of an earlier one is wrong.
        while undecided := [n for n in range(len(contests)) if n not in winners or self._is_out(winners[n][0])]:
            survey, threads = contests[undecided[0]]
            winners[undecided[0]] = self._winner(survey, threads, rule)

    def _so_far(self, survey: Measurement) -> str | None:
        jobs = {number: survey.results[number].job for number in survey.evidence.fastest_first()}
        times = [
            f"{job.spec.title} {show_time(survey.seconds(n)[0])}"
            for n, job in jobs.items()
            if not self._is_out(job.spec.title)
        ]
        subject = counted(survey.results[0].job.case.tokens, "token")
        return f"Timed once at {subject}, without the accuracy sweep: {first_few(times, 8)}." if times else None

    def _noted(self, measured: Measurement) -> Measurement:
        for each in measured.results:
            title = each.job.spec.title
            if each.outcome is Outcome.BROKEN:
                raise BadInput(each.reason)
            if each.outcome is Outcome.STOPPED:
                self._not_judged(title, each.reason, each.outcome)
            elif each.outcome is Outcome.UNCHECKED:
                self._found.not_run.setdefault(title, without_advice(each.reason))
                self.unchecked_cases[each.job.label] = without_advice(each.reason)
            elif each.refusal:
                self._found.not_run.setdefault(title, without_advice(each.reason))
            elif reason := each.reason or each.possible_fault:
                self._found.wrong.setdefault(title, reason)
        return measured

    def _not_judged(self, title: str, reason: str, outcome: Outcome) -> None:
        self._found.not_run[title] = reason
        self.problems[f"{title} was not judged, and may have been the best."] = outcome

    def _is_out(self, title: str) -> bool:
        return title in self._found.wrong or title in self._unswept

    def _winner(self, survey: Measurement, threads: int, rule: Fastest) -> tuple[str, Best | None]:
        """The title of the best setting with so many threads, and its row. There is none if all are wrong."""
        specs, final = self._settings.specs, survey

        def contenders(measured: Measurement) -> Measurement:
            own = (n for n in measured.evidence.running if specs[n].process.threads.count == threads)
            return measured.among(n for n in own if not self._is_out(specs[n].title))

        while order := contenders(final).evidence.fastest_first():
            if self._passes_the_sweep(final.results[order[0]].job):
                final = self._noted(measure(contenders(final), rule, BRIEF, self._settings, self._pool))
                order = final.evidence.fastest_first()
                if order and self._passes_the_sweep(final.results[order[0]].job):
                    return specs[order[0]].title, _best(survey, final, order, rule)
        return "", None

    def _passes_the_sweep(self, job: Job) -> bool:
        """A setting may be right on the timed cases alone. It is swept on the usual shapes, and at these widths."""
        if (title := job.spec.title) not in self._swept:
            shapes = ((), (few_experts(job.case.model),))
            found = summed_up(
                [*chain(*(quick_sweep(job.spec, self._settings, self.runner, self._pool, e) for e in shapes))]
            )
            self._swept.add(title)
            if found.outcome in (Outcome.WRONG, Outcome.BROKEN):
                self._found.wrong[title] = f"{found.reason}, in {found.test}"
            elif found.unchecked and found.passed:
                self.unchecked_cases |= {name: without_advice(reason) for name, reason in found.unchecked.items()}
            elif found.outcome is not Outcome.RIGHT:
                self._unswept.add(title)
                self._not_judged(title, f"the accuracy sweep could not check it: {found.reason}", found.outcome)
        return not self._is_out(title)


def _best(survey: Measurement, final: Measurement, order: Sequence[int], rule: Fastest) -> Best:
    """The survey links the winners for all thread counts, and the finals narrow the interval."""
    job, (seconds, *interval) = final.results[order[0]].job, final.among(survey.evidence.running).seconds(order[0])
    best = Best(
        job.case.tokens, job.spec.process.threads.count, job.spec.tunable_values, seconds, (interval[0], interval[1])
    )
    if len(order) == 1:
        return best
    lead = final.evidence.change(order[0], order[1], rule.steps.threshold, rule.steps.risk)
    runner_up, unclear = final.results[order[1]].job.spec.tunable_values, lead.outcome is Outcome.UNCLEAR
    return replace(best, runner_up=runner_up, lead=(lead.ratio, lead.low, lead.high), tied=lead.tied, unclear=unclear)


def tuning_text(found: Tuning) -> Iterator[str]:
    def words(setting: dict[str, object] | None) -> str:
        return printable(" ".join(f"{name}={value}" for name, value in (setting or {}).items())) or "-"

    def line(best: Best) -> list[object]:
        time = f"{show_time(best.seconds)} ±{math.ceil(100 * (best.interval[1] / best.seconds - 1))}%"
        doubt = " unclear" if best.unclear else " tied" * best.tied
        lead = "{:.2f}x ({:.2f} to {:.2f})".format(*best.lead) + doubt if best.lead else "-"
        changes = {name: value for name, value in (best.runner_up or {}).items() if value != best.setting.get(name)}
        return [best.tokens, best.threads, words(best.setting), words(changes), lead, time, f"{best.scaling:.2f}x"]

    yield f"{found.kernel} on {found.case}" + ("" if found.best else ": no setting can be chosen")
    if found.best:
        headings = ("tokens", "threads", "best", "runner-up", "lead", "time", "scaling")
        yield text_table([*map(line, found.best)], headings, text_columns=4)
    remarks = [f"Wrong: {title}: {why}" for title, why in found.wrong.items()]
    if any(best.unclear for best in found.best):
        remarks.append("An unclear lead may be luck. More --time gives it more repetitions, and a narrower interval.")
    for reason, titles in grouped(found.not_run, found.not_run.__getitem__).items():
        remarks.append(f"{counted(len(titles), 'setting')} did not run, as {reason}: {first_few(titles)}")
    if remarks := remarks + found.notes:
        yield "\n".join(wrapped(printable(remark), WIDTH) for remark in remarks)
