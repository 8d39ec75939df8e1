"""`moeperf pick`: which kernel, format and thread count should run a model here."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path

from ..core import machine
from ..core.errors import BadInput, Interrupted, one_of
from ..core.files import replace_file
from ..core.outcome import Ground, Outcome, exit_status, explained, never_ran
from ..core.units import parse_size, show_size
from ..formats import FORMATS
from ..kernels.registry import names_by_choice
from ..measure.checks import check
from ..measure.job import Job
from ..measure.measurement import Measurement, admitted, measure
from ..measure.pick_cases import all_experts_of, format_error, prompt_share, screen_of
from ..measure.pool import WorkerPool
from ..measure.results import Result, admit, classify
from ..measure.settings import Settings
from ..measure.timing import BRIEF, SURVEY, Limits
from ..models.model import Model
from ..models.presets import parse_model
from ..ops import Case
from ..ops.forward import model_notes
from ..render.pick import pick_page, pick_text
from ..runs.candidates import Candidate, Picked, Standing
from ..stats.evidence import Evidence
from ..stats.intervals import THRESHOLD
from ..stats.rules import Fastest, Once, Rule
from .arguments import (
    INTERRUPTED,
    MAX_TOKENS,
    MODEL,
    add_allowances,
    add_json,
    add_kernels,
    add_percent,
    add_time,
    checked,
    count_from,
    print_result,
)
from .kernels import add_format_and_threads, chosen_kernels, split_choices, with_threads, workers
from .outputs import output_file

# The screen has only to tell far from near, so a few calls will do.
SCREEN = replace(SURVEY, max_time=0.02, min_rounds=3, patience=0)
# On the screen's small layer, a kernel must be this many times slower than a rival to be dropped.
FAR_BEHIND = 1.5
# Each stage may use this share of the time that is left when it starts, which leaves the later ones theirs.
SCREEN_SHARE, DECODE_SHARE, PREFILL_SHARE, FINAL_SHARE = 0.2, 0.4, 0.75, 0.6
# A server also decodes for several users at once, which is where some faults lie.
SMALL_BATCHES = (4, 16)


def add_arguments(parser: ArgumentParser) -> None:
    def page(text: str) -> Path:
        if not text.lower().endswith((".html", ".htm")):
            raise BadInput(f"it takes a file that ends in .html, not {text}")
        return output_file(text)

    add = parser.add_argument
    add("model", help=MODEL)
    add_kernels(parser)
    add_percent(parser, "--max-error", 0.2, "of format and kernel together")
    add("--memory", type=checked(parse_size), metavar="SIZE", help="for the experts (default: what is free here)")
    add("--prompt", type=count_from(1, MAX_TOKENS), default=512, metavar="TOKENS", help="in one call (default: 512)")
    add("-o", "--output", type=checked(page), metavar="FILE.html", help="also plot speed against error")
    add_time(parser, 180)
    add_format_and_threads(parser)
    add_allowances(parser, [Outcome.UNCHECKED])
    add_json(parser)


def run(options: Namespace) -> int:
    specs = [spec for spec in with_threads(chosen_kernels(options.kernel), options) if not spec.is_never_timed]
    formats = tuple(one_of("format", name.strip(), FORMATS) for name in options.format.split(",") if name.strip())
    model, memory = parse_model(options.model), options.memory or machine.available_memory()
    found = Picked(str(model), model.facts.moe_layers or 1, options.prompt, memory, options.max_error)
    found.notes += model_notes(model)
    if not model.facts.moe_layers:
        found.notes.append("The count of layers is not known, so sizes and speeds are those of one layer.")
    with workers(options.time) as pool:
        picker = _Picker(found, model, Settings(specs, formats), pool, must_fit=bool(options.memory))
        picker.run()
    problems = never_ran(names_by_choice(split_choices(options.kernel)), picker.attempts()) | picker.problems
    found.notes += [] if found.interrupted else explained(problems, options.allowed)
    print_result(pick_text(found), "\n\n", asdict(found), options)
    if options.output:
        replace_file(options.output, pick_page(found).encode())
    all_wrong = all(each.verdict is Standing.WRONG for each in found.candidates)
    outcomes = [Outcome.RIGHT] if found.recommended else [Outcome.WRONG] * all_wrong
    return INTERRUPTED if found.interrupted else exit_status([*outcomes, *problems.values()], options.allowed)


class _Picker:
    """Candidates are known by their numbers, which are also those of their jobs in every measurement."""

    def __init__(self, found: Picked, model: Model, settings: Settings, pool: WorkerPool, must_fit: bool) -> None:
        self._found, self._settings, self._pool, self._must_fit = found, settings, pool, must_fit
        self._jobs = list(settings.planner.unsized_jobs(Case(model=model), with_kernel=True))
        if not self._jobs:
            raise BadInput("none of the chosen kernels runs a whole layer in these formats")
        self._candidates = [_candidate(job, found) for job in self._jobs]
        self._format_error = cache(partial(format_error, model))
        self._token_counts = (1, *SMALL_BATCHES, found.prompt_tokens)
        self._measured = dict.fromkeys(("screening", "decode", "prefill"), Measurement([], Evidence(())))
        self._without_hardware: set[int] = set()
        self.problems: dict[str, Outcome] = {}

    def run(self) -> None:
        try:
            self._choose()
        except KeyboardInterrupt:
            self._found.interrupted = True
            for number in set(self._measured["decode"].evidence.fastest_first()) & {*self._with(Standing.UNMEASURED)}:
                self._settle(number, Standing.RIGHT, None)
        self._fill_in(*(self._measured[what].among(self._with(Standing.RIGHT)) for what in ("decode", "prefill")))

    def attempts(self) -> Iterator[tuple[str, str | None]]:
        """For `never_ran`."""
        for number, (job, each) in enumerate(zip(self._jobs, self._candidates, strict=True)):
            if number not in self._without_hardware:
                unrun = each.verdict in (Standing.UNAVAILABLE, Standing.UNMEASURED)
                yield job.spec.name, (each.reason or "its turn did not come") if unrun else None

    def _choose(self) -> None:
        stand_in, prompt = self._settings.planner.smallest_stand_in, self._found.prompt_tokens
        decode = self._admitted(lambda job: stand_in(_with_tokens(job, 1).planned(draws=2)))
        prefill = self._admitted(lambda job: stand_in(Job(prompt_share(_with_tokens(job, prompt).case), job.spec)))
        for number in self._with(Standing.UNMEASURED):
            self._candidates[number].format_error = self._format_error(self._jobs[number].case.format)
            for tokens in self._token_counts:
                expected = classify(_with_tokens(self._jobs[number], tokens), None, self._settings, self._pool)
                if expected.possible_fault:
                    self._settle(number, Standing.WRONG, expected.possible_fault)
        waiting, dropped_by = self._screen()
        while waiting:
            decode = self._survey("decode", decode, waiting, SURVEY, DECODE_SHARE)
            timed = [n for n in decode.evidence.fastest_first() if n in waiting]
            prefill = self._survey("prefill", prefill, sorted(timed, key=self._is_unfit), SURVEY, PREFILL_SHARE)
            for number in set(prefill.evidence.fastest_first()) & set(self._with(Standing.UNMEASURED)):
                self._settle(number, Standing.RIGHT, None)
            decode = self._decide(decode)
            # Those that were dropped only for rivals which then proved wrong come back.
            waiting = [n for n in self._with(Standing.DROPPED) if {*dropped_by[n]} <= {*self._with(Standing.WRONG)}]
            for number in waiting:
                self._settle(number, Standing.UNMEASURED, None)

    def _admitted(self, sized: Callable[[Job], Job]) -> Measurement:
        start = admitted([*map(sized, self._jobs)], self._settings, self._pool)
        self._note(enumerate(start.results))
        return start.among([])

    def _survey(self, what: str, so_far: Measurement, new: Sequence[int], limits: Limits, share: float) -> Measurement:
        """Time these candidates in order, as far as the time allows, against those that have a time already."""
        self._pool.progress.subject, seconds = what, share * self._pool.progress.seconds_left
        numbers = [
            *so_far.evidence.fastest_first(),
            *(n for n in new if so_far.results[n].outcome is Outcome.UNMEASURED),
        ]
        usable = (n for n in numbers if self._candidates[n].verdict in (Standing.RIGHT, Standing.UNMEASURED))
        measured = self._measure(what, so_far.among(usable), Once(seconds), limits)
        for number in {n for n in new if measured.results[n].timing} - {*measured.evidence.running}:
            self._candidates[number].reason = f"it does not fit in {show_size(self._settings.budget)} beside a rival"
        return measured

    def _measure(self, what: str, so_far: Measurement, rule: Rule, limits: Limits) -> Measurement:
        """What it finishes is noted, even if it is then interrupted."""
        self._measured[what] = so_far
        try:
            self._measured[what] = measure(so_far, rule, limits, self._settings, self._pool)
        except Interrupted as interruption:
            self._measured[what] = interruption.finished
            raise
        finally:
            results = ((n, self._measured[what].results[n]) for n in so_far.evidence.running)
            # A kernel may refuse the screen's made-up shape, and still take the model's.
            self._note((n, each) for n, each in results if not (limits is SCREEN and each.refusal))
        return self._measured[what]

    def _screen(self) -> tuple[list[int], dict[int, list[int]]]:
        """Those that are worth measuring, the most promising first, and for the others the rivals that beat them."""
        candidates, planner, times = self._candidates, self._settings.planner, []
        # What cannot be chosen is measured last, if at all. Decode is bound by reading, so size is the best guide.
        order = sorted(self._with(Standing.UNMEASURED), key=lambda n: (self._is_unfit(n), candidates[n].model_bytes))
        for tokens in (1, self._found.prompt_tokens):
            cases = (screen_of(_with_tokens(job, tokens).case) for job in self._jobs)
            jobs = [planner.size(Job(case, job.spec), timed=True) for case, job in zip(cases, self._jobs, strict=True)]
            screened = self._survey(
                "screening", admitted(jobs, self._settings, self._pool), order, SCREEN, SCREEN_SHARE
            )
            times.append({n: screened.seconds(n)[0] for n in screened.evidence.fastest_first()})

        def beats(rival: int, other: int) -> bool:
            far_ahead = all(
                rival in each and other in each and each[other] > FAR_BEHIND * each[rival] for each in times
            )
            alike = candidates[rival].is_as_small_and_exact_as(candidates[other])
            return far_ahead and alike and self._is_unfit(rival) <= self._is_unfit(other)

        right = self._with(Standing.UNMEASURED)
        dropped_by = {n: rivals for n in right if (rivals := [rival for rival in right if beats(rival, n)])}
        for number, (rival, *_) in dropped_by.items():
            rival_name = f"{candidates[rival].kernel} on {candidates[rival].format}"
            self._settle(number, Standing.DROPPED, f"far slower than {rival_name}")
        kept = (n for n in order if candidates[n].verdict is Standing.UNMEASURED)
        return sorted(kept, key=lambda n: (self._is_unfit(n), n not in times[0], times[0].get(n, 0))), dropped_by

    def _decide(self, decode: Measurement) -> Measurement:
        """The close ones are timed again. The leader must also be right with all of the model's experts."""
        self._pool.progress.subject, self._found.recommended = "deciding", None
        while (fit := [n for n in self._with(Standing.RIGHT) if not self._is_unfit(n)]) and not self._found.recommended:
            rule = Fastest(FINAL_SHARE * self._pool.progress.seconds_left)
            decode = self._measure("decode", decode.among(fit), rule, BRIEF)
            for leader in decode.evidence.fastest_first()[:1]:
                results = [self._with_all_experts(leader, tokens) for tokens in self._token_counts]
                ran = [each for each in results if not each.refusal]
                self._note((leader, each) for each in ran)
                if not ran:
                    self._settle(leader, Standing.UNAVAILABLE, f"with all the model's experts, {results[0].reason}")
                if self._candidates[leader].verdict is Standing.RIGHT:
                    self._found.recommended = self._candidates[leader]
        return decode.among(self._with(Standing.RIGHT))

    def _with_all_experts(self, number: int, tokens: int) -> Result:
        """The experts are narrow, unless the kernel refuses those or has a fault on them that the model's lack."""
        whole = _with_tokens(self._jobs[number], tokens).planned(layers=1)
        for job in (Job(all_experts_of(whole.case), whole.spec), whole):
            if (
                expected := admit(job, self._settings, self._pool)
            ).outcome is Outcome.UNMEASURED and not expected.faults:
                return classify(job, check(job, self._pool), self._settings, self._pool)
        return expected

    def _fill_in(self, decode: Measurement, prefill: Measurement) -> None:
        right, candidates, best = self._with(Standing.RIGHT), self._candidates, self._found.recommended

        def beats(rival: int, other: int) -> bool:
            changes = [each.evidence.change(rival, other) for each in (decode, prefill)]
            better = not (
                all(each.tied for each in changes) and candidates[other].is_as_small_and_exact_as(candidates[rival])
            )
            return (
                better
                and candidates[rival].is_as_small_and_exact_as(candidates[other])
                and all(c.ratio >= 1 for c in changes)
            )

        for number in right:
            each = candidates[number]
            each.decode_tokens_per_s, each.decode_interval = self._rate(decode, number)
            if number in prefill.evidence.fastest_first():
                each.prefill_tokens_per_s, each.prefill_interval = self._rate(prefill, number)
            each.unbeaten = not self._found.interrupted and not any(beats(rival, number) for rival in right)
            if best and each is not best and not self._is_unfit(number):
                each.tied = decode.evidence.change(candidates.index(best), number, THRESHOLD).tied
        order = list(Standing)
        self._found.candidates = sorted(
            candidates, key=lambda c: (order.index(c.verdict), -(c.decode_tokens_per_s or 0))
        )

    def _rate(self, measured: Measurement, number: int) -> tuple[float, tuple[float, float]]:
        tokens = measured.results[number].job.case.tokens / self._found.moe_layers
        seconds, low, high = measured.seconds(number)
        return tokens / seconds, (tokens / high, tokens / low)

    def _note(self, results: Iterable[tuple[int, Result]]) -> None:
        for number, result in results:
            if result.outcome in (Outcome.WRONG, Outcome.KNOWN_FAULT):
                self._settle(number, Standing.WRONG, result.reason)
            elif result.outcome in (Outcome.REFUSED, Outcome.BROKEN, Outcome.STOPPED):
                if result.outcome is Outcome.STOPPED:
                    self.problems["The machine stopped a candidate, which may have been the best."] = result.outcome
                if result.refusal and result.refusal.ground is Ground.NO_HARDWARE:
                    self._without_hardware.add(number)
                self._settle(number, Standing.UNAVAILABLE, result.reason)
            elif result.timing and (each := self._candidates[number]).verdict is not Standing.WRONG:
                each.kernel_error = max(each.kernel_error or 0, result.timing.row.rel_error)

    def _settle(self, number: int, verdict: Standing, reason: str | None) -> None:
        each = self._candidates[number]
        each.verdict, each.reason = verdict, reason
        each.kernel_error = None if verdict is Standing.WRONG else each.kernel_error

    def _with(self, *verdicts: Standing) -> list[int]:
        return [number for number, each in enumerate(self._candidates) if each.verdict in verdicts]

    def _is_unfit(self, number: int) -> bool:
        """It is too inexact or too large. Size does not count if nothing fits, and no memory was named."""
        each, most = self._candidates[number], self._found.max_error
        usable = (self._candidates[n] for n in self._with(Standing.RIGHT, Standing.DROPPED, Standing.UNMEASURED))
        size_counts = self._must_fit or any(other.fits and other.error <= most for other in usable)
        return each.error > most or (size_counts and not each.fits)


def _candidate(job: Job, found: Picked) -> Candidate:
    """The threads have a column of their own, so they are left out of its name."""
    title, size = (
        replace(job.spec, setting=tuple(job.spec.tunable_values.items())).title,
        job.weight_bytes * found.moe_layers,
    )
    return Candidate(title, job.case.format, job.spec.process.threads.count, size, size <= found.memory_bytes)


def _with_tokens(job: Job, tokens: int) -> Job:
    return Job(replace(job.case, tokens=tokens), job.spec).planned(draws=1)
