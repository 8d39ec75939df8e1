"""One self-contained page about many saved runs, or a picture of its charts."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import jinja2

from ..core.errors import BadInput, one_of
from ..core.files import replace_file
from ..core.machine import allowed_cpus
from ..core.signals import end_with_parent
from ..core.units import show_error, show_time
from ..runs.count_timeline import CountSeries, count_series_of
from ..runs.saved import Run
from ..runs.timeline import Step, changes, points_of, series_of, steps_of
from ..stats.intervals import THRESHOLD
from .charts import CaseChart, Chart, render, workload_charts
from .comparison import remark
from .count_charts import count_charts
from .counts import NOT_TIMES, changed_counts
from .report_notes import notes_on_case, notes_on_runs, notes_on_steps, summary

# Nobody reads further, and the page stays small.
MOST_CHANGES = 200
# Beyond this a picture is too tall for viewers to open.
MOST_IN_A_PICTURE = 60
# More lines than this under a chart would crowd it out.
MOST_NOTES_IN_A_PICTURE = 12


def kind_of(output: Path) -> str:
    return one_of("kind of output", output.suffix.lower(), (".html", ".htm", ".svg", ".png"))[1:]


def write_report(runs: Sequence[Run], output: Path, keyword: str, threshold: float = THRESHOLD) -> None:
    kind = kind_of(output)
    if not runs:
        raise BadInput("there are no saved runs; save one with --benchmark-autosave, or name the --storage")
    points = points_of(runs)
    series = series_of(points, keyword)
    by_series = steps_of(points, series, threshold)
    steps = changes(points, by_series.values(), keyword)
    count_series = count_series_of(points, keyword)
    if not series and not count_series and not (steps and kind.startswith("htm")):
        raise BadInput(f"no timed case's name contains {keyword!r}" if keyword else "these runs have no timed case")
    workloads = list(workload_charts(series))
    case_notes = [notes_on_case(by_series[case], threshold) for case in series]
    run_notes = notes_on_runs(points, keyword, threshold)
    charts: list[Chart] = [*(CaseChart.of(case, by_series[case]) for case in series), *workloads]
    counted = [chart for case in count_series for chart in count_charts(case)]
    charts += counted
    if kind in ("svg", "png"):
        if len(charts) > MOST_IN_A_PICTURE:
            raise BadInput(f"a picture holds {MOST_IN_A_PICTURE} charts, and there are {len(charts)}; choose with -k")
        notes = [
            [*map(summary, (step for step in steps if step.series is case)), *own]
            for case, own in zip(series, case_notes, strict=True)
        ]
        # What concerns no one chart goes below the last.
        notes += [[] for _ in workloads]
        notes += [[NOT_TIMES] for _ in counted]
        notes[-1] += [*(summary(step) for step in steps if not step.series), *run_notes]
        replace_file(output, render(charts, kind, [*map(_first_notes, notes)]))
        return
    try:
        pool = ProcessPoolExecutor(min(len(allowed_cpus()), 8), get_context("fork"), initializer=end_with_parent)
    except OSError as error:
        raise BadInput(f"drawing the charts needs some room in /dev/shm: {error.strerror}") from error
    with pool:
        pictures = list(pool.map(inline_svg, charts))
    first_counted = len(series) + len(workloads)
    page = render_page(
        "report.html.j2",
        points=points,
        runs=runs,
        series=series,
        case_pictures=pictures[: len(series)],
        workloads=list(zip(workloads, pictures[len(series) : first_counted], strict=True)),
        counted=list(zip(counted, pictures[first_counted:], strict=True)),
        count_changes=_count_changes(count_series)[:MOST_CHANGES],
        not_times=NOT_TIMES,
        steps=steps[:MOST_CHANGES],
        more_steps=len(steps) - MOST_CHANGES,
        tally=Counter(word for step in steps for word in (step.compared.verdict, step.compared.accuracy)),
        machines=list(dict.fromkeys(case.machine for case in series)),
        notes=[*notes_on_steps(by_series.values(), threshold), *run_notes],
        case_notes=case_notes,
        remark=remark,
    )
    replace_file(output, page.encode())


def _count_changes(count_series: Sequence[CountSeries]) -> list[tuple[Step, list[list[str]]]]:
    """Each step in which a count changed, with those counts. The latest come first."""
    steps = sorted((step for case in count_series for step in case.steps()), key=lambda step: -step.after.index)
    return [(step, lines) for step in steps if (lines := changed_counts(step.compared))]


def _first_notes(notes: Sequence[str]) -> list[str]:
    more = len(notes) - MOST_NOTES_IN_A_PICTURE
    return [*notes[:MOST_NOTES_IN_A_PICTURE], f"The HTML report has {more} more."] if more > 0 else list(notes)


def render_page(template: str, **values: object) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters.update(time=show_time, error=show_error)
    return environment.get_template(template).render(**values)


def inline_svg(chart: Chart) -> str:
    """matplotlib has escaped the text in it."""
    picture = render([chart], "svg").decode()
    start, end = picture.index("<metadata>"), picture.index("</metadata>") + len("</metadata>")
    return picture[picture.index("<svg") : start] + picture[end:]
