"""`moeperf tune`: a kernel's fastest setting that is right, for each token count. docs/tune.md has the method."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace

from ..errors import BadInput, KernelFailure, headline
from ..history.evidence import Conclusion
from ..history.sides import kernel_side
from ..kernels.spec import KernelSpec
from ..memory import BUDGETS
from ..models.model import Model
from ..ops import Case
from ..ops.forward import model_notes
from ..plugin.accuracy import accuracy_failures
from ..plugin.settings import Settings
from ..runner.admission import why_not_run
from ..runner.faults import BUILT_IN, read_faults
from ..runner.job import Job
from ..runner.plan import Planner
from ..runner.pool import WorkerPool
from ..runner.race import Lap, Placing, final, race
from ..runner.sweeps import Scope
from ..runner.timing import Limits
from ..text import counted, first_few, grouped, printable, text_table, wrapped
from ..units import show_time

BUDGET = BUDGETS["standard"]
SURVEY = Limits(0.12, 7, disable_gc=True)
# The race of all settings takes what it needs, and the finals get this share of the time.
FINALS_SHARE = 0.4
FINALISTS, WIDTH = 4, 120


@dataclass(frozen=True)
class Best:
    tokens: int
    threads: int
    setting: dict[str, object]
    seconds: float
    interval: tuple[float, float]
    runner_up: dict[str, object] | None
    lead: tuple[float, float, float] | None
    """The runner-up's time over the best one's, and the ends of its interval."""
    tied: bool
    """The lead is not proven."""
    unclear: bool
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
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return 0 if self.best else 1 if self.wrong and not self.not_run else 2


def tune(
    specs: Sequence[KernelSpec], model: Model, weight_format: str, tokens: Sequence[int], pool: WorkerPool
) -> Tuning:
    if specs[0].adapter.interpreted():
        raise BadInput(f"{specs[0].name} runs under an interpreter here, so its times would mean nothing")
    seconds = pool.progress.seconds_left
    planner = Planner(specs, [weight_format], BUDGET, max(spec.process.threads.count for spec in specs))
    cases = [Case(op=specs[0].adapter.operation, model=model, format=weight_format, tokens=count) for count in tokens]
    found, jobs = Tuning(specs[0].name, f"{cases[0].op} {model}, {weight_format}", notes=[*model_notes(model)]), {}
    for spec in specs:
        own = [planner.size(Job(case, spec), timed=True) for case in cases]
        try:
            refusal = next(filter(None, (why_not_run(job, BUDGET, pool) for job in own)), None)
        except KernelFailure as failure:
            raise BadInput(str(failure)) from None
        if refusal:
            found.not_run[spec.title] = refusal.reason
        else:
            jobs[spec] = own
    pool.progress.subject = "racing"
    # A setting that is left out may be the best, so all of them race, however long that takes.
    results = race(jobs, pool, BUDGET, SURVEY, math.inf)
    found.wrong |= {
        spec.title: headline(result) for spec, result in results.items() if isinstance(result, KernelFailure)
    }
    laps = {spec: result for spec, result in results.items() if isinstance(result, list)}
    _Finals(found, jobs, laps, pool, FINALS_SHARE * seconds).decide(tokens)
    return found


@dataclass
class _Finals:
    found: Tuning
    jobs: dict[KernelSpec, list[Job]]
    laps: dict[KernelSpec, list[Lap]]
    pool: WorkerPool
    seconds: float
    """For all the finals together."""
    swept: set[KernelSpec] = field(default_factory=set)

    def decide(self, tokens: Sequence[int]) -> None:
        by_threads = grouped(self.laps, lambda spec: spec.process.threads.count)
        contests = [(place, specs) for place in range(len(tokens)) for specs in by_threads.values()]
        seconds = self.seconds / max(len(contests), 1)
        winners = [self._winner(place, specs, seconds) for place, specs in contests]
        # A later contest may have shown that the winner of an earlier one is wrong.
        for done, ((place, specs), winner) in enumerate(zip(contests, winners, strict=True)):
            if winner and winner[0].title in self.found.wrong:
                winners[done] = self._winner(place, specs, seconds)
        for group in grouped((winner[1] for winner in winners if winner), lambda best: best.tokens).values():
            fewest = min(group, key=lambda best: best.threads)
            self.found.best += [replace(best, scaling=fewest.seconds / best.seconds) for best in group]

    def _winner(self, place: int, specs: list[KernelSpec], seconds: float) -> tuple[KernelSpec, Best] | None:
        while ranked := sorted(
            (s for s in specs if s.title not in self.found.wrong), key=lambda s: self.laps[s][place].seconds
        ):
            lead = self.laps[ranked[0]][place]
            close = [s for s in ranked if not self.laps[s][place].is_behind(lead, 1.1) or s in ranked[:2]][:FINALISTS]
            if not self._passes_the_sweep(ranked[0]):
                continue
            self.pool.progress.subject = "confirming"
            results = final({s: self.jobs[s][place] for s in close}, self.pool, BUDGET, seconds) if close[1:] else {}
            self.found.wrong |= {s.title: headline(r) for s, r in results.items() if isinstance(r, KernelFailure)}
            placings = {spec: result for spec, result in results.items() if isinstance(result, Placing)}
            winner, *others = placings or ranked[:1]
            if len(placings) == len(results) and self._passes_the_sweep(winner):
                return winner, self._best(winner, place, (others[0], placings[others[0]]) if others else None)
        return None

    def _best(self, winner: KernelSpec, place: int, second: tuple[KernelSpec, Placing] | None) -> Best:
        lap = self.laps[winner][place]
        spread, change = math.exp(lap.margin), second and second[1].change
        return Best(
            tokens=self.jobs[winner][place].case.tokens,
            threads=winner.process.threads.count,
            setting=winner.tunable_values,
            seconds=lap.seconds,
            interval=(lap.seconds / spread, lap.seconds * spread),
            runner_up=second[0].tunable_values if second else None,
            lead=(change.ratio, change.low, change.high) if change else None,
            tied=bool(second and second[1].tied),
            unclear=bool(change and change.conclusion is Conclusion.UNCLEAR),
        )

    def _passes_the_sweep(self, spec: KernelSpec) -> bool:
        """A setting may be right on the timed cases alone, so a winner also gets the quick accuracy sweep."""
        if spec not in self.swept:
            self.swept.add(spec)
            self.pool.progress(f"checking {spec.title}")
            if failure := next(_sweep_failures(spec, self.jobs[spec][0].case), None):
                self.found.wrong[spec.title] = failure
        return spec.title not in self.found.wrong


def _sweep_failures(spec: KernelSpec, case: Case) -> Iterator[str]:
    """The sweep runs on its own shapes, and then on a few experts with the widths and activation of this case."""
    settings = Settings(Scope(), [spec], (case.format,), BUDGET, spec.process, faults=read_faults(BUILT_IN))
    top_k, side = min(case.top_k, 2), replace(kernel_side(spec.title), kernel="")
    few = replace(case.model, experts=min(case.model.experts, 2 * top_k), top_k=top_k, name="")
    for models in ((), (few,)):
        with redirect_stdout(io.StringIO()):
            failures = accuracy_failures([spec], side, settings, models)
        yield from (f"{why}, in {test}" for test, why in failures.values())


def tuning_text(found: Tuning) -> Iterator[str]:
    def words(setting: dict[str, object] | None) -> str:
        return printable(" ".join(f"{name}={value}" for name, value in (setting or {}).items())) or "-"

    def line(best: Best) -> list[object]:
        time = f"{show_time(best.seconds)} ±{math.ceil(100 * (best.interval[1] / best.seconds - 1))}%"
        doubt = " unclear" if best.unclear else " tied" * best.tied
        lead = "{:.2f}x ({:.2f} to {:.2f})".format(*best.lead) + doubt if best.lead else "-"
        changes = {name: value for name, value in (best.runner_up or {}).items() if value != best.setting.get(name)}
        return [
            best.tokens,
            best.threads,
            words(best.setting),
            words(changes),
            lead,
            time,
            f"{best.scaling:.2f}x",
        ]

    yield f"{found.kernel} on {found.case}" + ("" if found.best else ": no setting can be chosen")
    if found.best:
        headings = ("tokens", "threads", "best", "runner-up", "lead", "time", "scaling")
        yield text_table([*map(line, found.best)], headings, text_columns=4)
    remarks = [f"Wrong: {title}: {why.removeprefix(f'{title} ')}" for title, why in found.wrong.items()]
    if any(best.unclear for best in found.best):
        remarks.append("An unclear lead may be luck. More --time gives it more heats, and a narrower interval.")
    for reason, titles in grouped(found.not_run, found.not_run.__getitem__).items():
        remarks.append(f"{counted(len(titles), 'setting')} did not run, as {reason}: {first_few(titles)}")
    if remarks := remarks + found.notes:
        yield "\n".join(wrapped(printable(remark), WIDTH) for remark in remarks)
