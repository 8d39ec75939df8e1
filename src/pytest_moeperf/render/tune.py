"""What `moeperf tune` prints."""

from collections.abc import Mapping

from ..core.report import Report
from ..core.text import WIDTH, counted, first_few, grouped, printable, text_table, wrapped
from ..core.units import show_estimate, show_time
from ..runs.tuning import Best, Tuning

HEADINGS = ("tokens", "threads", "best", "runner-up", "lead", "time", "scaling")
INCONCLUSIVE = "An inconclusive lead may be luck. More --time gives it more repetitions, and a narrower interval."


def tuning_text(report: Report[Tuning]) -> str:
    tuning = report.result
    heading = f"{tuning.kernel} on {tuning.case}"
    if tuning.best:
        paragraphs = [heading, text_table([_table_line(best) for best in tuning.best], HEADINGS, text_columns=4)]
    else:
        paragraphs = [f"{heading}: no setting can be chosen"]
    remarks = [f"Wrong: {title}: {reason}" for title, reason in tuning.wrong.items()]
    if any(best.unclear for best in tuning.best):
        remarks.append(INCONCLUSIVE)
    for reason, titles in grouped(tuning.not_run, tuning.not_run.__getitem__).items():
        remarks.append(f"{counted(len(titles), 'setting')} did not run ({first_few(titles)}): {reason}")
    remarks += report.remarks()
    if remarks:
        paragraphs.append("\n".join(wrapped(printable(remark), WIDTH) for remark in remarks))
    return "\n\n".join(paragraphs)


def _table_line(best: Best) -> list[object]:
    time = show_estimate(best.seconds, best.interval[1], show_time)
    changes = {name: value for name, value in (best.runner_up or {}).items() if value != best.setting.get(name)}
    return [best.tokens, best.threads, _words(best.setting), _words(changes), _lead(best), time, f"{best.scaling:.2f}x"]


def _words(setting: Mapping[str, object]) -> str:
    return printable(" ".join(f"{name}={value}" for name, value in setting.items())) or "-"


def _lead(best: Best) -> str:
    if best.lead is None:
        return "-"
    lead = "{:.2f}x ({:.2f} to {:.2f})".format(*best.lead)
    if best.unclear:
        return f"{lead} inconclusive"
    return f"{lead} tied" if best.tied else lead
