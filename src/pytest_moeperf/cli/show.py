"""`moeperf show`: the tables of a saved run."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ..core.outcome import Outcome
from ..core.report import Finding, Report
from ..core.text import printable, table_width
from ..render.counts import count_tables
from ..render.speed_table import speed_tables
from ..runs.storage import Storage
from .arguments import SAVED_RUN, add_json, add_storage, warn
from .outputs import write_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("saved", metavar="run", help=SAVED_RUN)
    parser.add_argument("-v", dest="verbose", action="store_true", help="show every column")
    add_json(parser)
    add_storage(parser)


def run(options: Namespace) -> int:
    runs, lines = Storage(options.storage, warn).find(options.saved), []
    for saved in runs:
        lines.append(printable(f"{saved.path}{'' if saved.status.complete else ' (incomplete)'}"))
        lines += speed_tables([result.row for result in saved.results], table_width(), options.verbose)
        lines += count_tables(saved.status.counted, table_width(), options.verbose)
        lines += [printable(f"wrong: {failure.message}") for failure in saved.status.failed]
    rows = [{**result.row.to_saved(), "seconds": result.row.seconds} for saved in runs for result in saved.results]
    failed = [{"case": failure.name, "message": failure.message} for saved in runs for failure in saved.status.failed]
    counted = [asdict(benchmark) for saved in runs for benchmark in saved.status.counted]
    findings = [Finding(Outcome.CORRECT) for _ in rows + counted] + [Finding(Outcome.WRONG) for _ in failed]
    report = Report({"rows": rows, "failed": failed} | ({"counted": counted} if counted else {}), findings)
    print(*lines, sep="\n", flush=True)
    write_json(report.result, options.json)
    return report.exit_status
