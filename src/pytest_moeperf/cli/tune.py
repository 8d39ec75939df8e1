"""`moeperf tune`: a kernel's fastest correct setting, for each count of tokens and threads."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from ..core.errors import BadInput
from ..core.outcome import Outcome
from ..core.report import Finding, Report, could_not_run
from ..core.text import counted, first_few
from ..core.units import show_time
from ..kernels.spec import KernelSpec
from ..measure.configure import settings_from
from ..measure.options import FORMAT, KERNEL, MEMORY, MODEL, PARAM, TOKENS, Values
from ..measure.pool import WorkerPool
from ..measure.settings import Settings
from ..models.presets import EXAMPLE
from ..ops import Case
from ..ops.forward import model_notes
from ..render.tune import tuning_text
from ..runner.accuracy import FAILURES, Swept, few_experts, quick_sweep, summed_up
from ..runner.process import PytestRunner
from ..runs.tuning import Tuning
from .arguments import A_MODEL, add_allowances, add_json, add_option, add_time, values_of
from .kernels import add_timing_options, one_kernel, refuse_several, workers
from .outputs import deliver
from .tuner import Trials, Tuner

USUAL_TOKENS = ("1", "64")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("kernel", help="a name, module:Class, or module:NAME for a result of as_kernel")
    add_option(parser, PARAM, "the values to try, such as block=16,64; repeatable (default: all that it declares)")
    add_option(parser, TOKENS, f"token counts (default: {','.join(USUAL_TOKENS)})")
    add_option(parser, MODEL, f"{A_MODEL} (default: {EXAMPLE})")
    add_option(parser, FORMAT, "of the weights (default: the kernel's first)")
    add_time(parser, 90)
    add_timing_options(parser)
    add_option(parser, MEMORY)
    add_allowances(parser, [Outcome.UNCHECKED])
    add_json(parser)


def run(options: Namespace) -> int:
    values = values_of(options).with_default(TOKENS, *USUAL_TOKENS)
    token_counts = sorted(set(values.all(TOKENS)))
    settings = _settings(options.kernel, values)
    kernel, model = settings.specs[0], settings.scope.models[0]
    case = Case(op=kernel.adapter.operation, model=model, format=settings.formats[0])
    interrupted = False
    with closing(PytestRunner()) as runner, workers(options.time) as pool:
        tuner = Tuner(settings, pool, lambda spec: accuracy_sweep(spec, settings, runner, pool))
        try:
            tuner.run(case, token_counts, options.time)
        except KeyboardInterrupt:
            interrupted = True

    trials = tuner.trials
    tuning = _tuning(kernel.name, case, trials)
    notes = [*model_notes(model), *_projections(trials)]
    if interrupted:
        notes += _times_so_far(trials)
    report = Report(tuning, list(_findings(tuning, trials, token_counts)), notes, options.allowed, interrupted)
    return deliver(report, tuning_text(report), options)


def accuracy_sweep(spec: KernelSpec, settings: Settings, runner: PytestRunner, pool: WorkerPool) -> Swept:
    """On the sweep's own shapes, and then at the model's widths."""
    tests = quick_sweep(spec, settings, runner, pool)
    if summed_up(tests).outcome not in FAILURES:
        tests += quick_sweep(spec, settings, runner, pool, (few_experts(settings.scope.models[0]),))
    return summed_up(tests)


def _settings(choice: str, values: Values) -> Settings:
    """Their kernels are the settings to try, and they have one model and one format."""
    refuse_several(values, MODEL, FORMAT)
    kernel = one_kernel(choice)
    unset = [name for name in kernel.adapter.tunables if name not in dict(kernel.setting)]
    values = values.with_default(KERNEL, *KERNEL.split([choice])).with_default(PARAM, *unset)
    settings = settings_from(values.with_default(MODEL, EXAMPLE).with_default(FORMAT, kernel.adapter.formats[0]))
    specs = [spec for spec in settings.specs if spec.adapter.operation == kernel.adapter.operation]
    if len(specs) < 2:
        raise BadInput(
            f"{kernel.name} has nothing to tune; declare `tunables` in its adapter, or give several --threads"
        )
    if specs[0].is_never_timed:
        raise BadInput(f"{kernel.name} is for a GPU and runs on the CPU here, so its times would mean nothing")
    return replace(settings, specs=specs)


def _tuning(kernel: str, case: Case, trials: Trials) -> Tuning:
    wrong: dict[str, str] = {}
    not_run: dict[str, str] = {}
    for problem in trials.problems():
        reasons = wrong if problem.outcome is Outcome.WRONG else not_run
        reasons.setdefault(problem.title, problem.reason)
    return Tuning(kernel, f"{case.op} {case.model}, {case.format}", trials.best(), wrong, not_run)


def _findings(tuning: Tuning, trials: Trials, token_counts: Sequence[int]) -> Iterator[Finding]:
    if tuning.best:
        yield Finding(Outcome.CORRECT)
    elif tuning.wrong and not tuning.not_run:
        # A wrong setting is what `tune` is there to find, so it counts only if there is no other.
        yield Finding(Outcome.WRONG)
    yield from could_not_run(trials.unchecked_cases())
    for outcome in (Outcome.STOPPED, Outcome.BROKEN):
        titles = list(dict.fromkeys(problem.title for problem in trials.problems() if problem.outcome is outcome))
        if titles:
            yield Finding(outcome, f"{first_few(titles)} could not be judged, and may have been the best.")
    missed = set(token_counts) - {best.tokens for best in tuning.best}
    if tuning.best and missed:
        yield Finding(Outcome.UNCHECKED, f"No setting was chosen for {counted(min(missed), 'token')}.")


def _projections(trials: Trials) -> Iterator[str]:
    for tokens, survey in trials.surveys.items():
        scale = survey.results[0].job.case.plan.scale
        if scale > 1:
            yield f"At {counted(tokens, 'token')}, times are projected from 1/{scale} of the layer."


def _times_so_far(trials: Trials) -> Iterator[str]:
    excluded = trials.excluded()
    for tokens, survey in trials.surveys.items():
        seconds = {survey.results[number].job.spec.title: time for number, (time, _, _) in survey.all_seconds().items()}
        times = [f"{title} {show_time(time)}" for title, time in seconds.items() if title not in excluded]
        if times:
            yield f"Timed once at {counted(tokens, 'token')}, without the accuracy sweep: {first_few(times, 8)}."
