"""`moeperf compare`: two saved runs, case by case."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from ..core.outcome import Outcome
from ..core.report import Report
from ..core.text import printable
from ..render.advice import for_a_pull_request, with_advice
from ..render.comparison import FORMATS
from ..runs.comparison import Comparison, compare_runs
from ..runs.findings import judged, stopped_in
from ..runs.storage import Storage
from ..stats.intervals import THRESHOLD
from .arguments import SAVED_RUN, add_allowances, add_json, add_percent, add_storage, warn
from .outputs import deliver, document_of


def add_arguments(parser: ArgumentParser) -> None:
    for name in ("base", "new"):
        parser.add_argument(name, help=SAVED_RUN)
    add_percent(parser, "--threshold", THRESHOLD, "the change that counts")
    add_output_format(parser)
    add_allowances(parser, (Outcome.LOST, Outcome.INCONCLUSIVE, Outcome.LESS_ACCURATE))
    add_json(parser)
    add_storage(parser)
    parser.add_argument("--allow-other-hardware", action="store_true", help="compare runs from different machines")


def add_output_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=[*FORMATS, "json"], default="terminal", help="of the standard output")


def run(options: Namespace) -> int:
    storage = Storage(options.storage, warn)
    base, new = storage.baseline(options.base), storage.find(options.new)
    override = None if options.allow_other_hardware else "--allow-other-hardware"
    comparison = compare_runs(base, new, options.threshold, override, storage.latest())
    findings = stopped_in(max(new, key=lambda run: run.saved).status)
    return deliver_comparison(Report(comparison, findings, comparison.notes, options.allowed), options)


def deliver_comparison(report: Report[Comparison], options: Namespace) -> int:
    comparison = report.result
    report = judged(report, comparison.cases, comparison.unmatched, comparison.threshold)
    if options.format == "json":
        return deliver(report, json.dumps(document_of(report), indent=2), options)
    shown = replace(comparison, notes=report.remarks())
    if options.format == "markdown":
        for line in with_advice(shown):
            print(printable(line), file=sys.stderr)
        shown = for_a_pull_request(shown)
    return deliver(report, FORMATS[options.format](shown), options)
