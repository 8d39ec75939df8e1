"""`moeperf report`: one page about saved runs."""

from argparse import ArgumentParser, Namespace

from ..core.report import PASSED
from ..render.report import write_report
from ..runs.storage import Storage
from .arguments import PICTURE, add_storage, checked, warn
from .outputs import output_file


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", help="numbers, files, folders or git refs (default: every saved run)")
    parser.add_argument("-o", "--output", type=checked(output_file), default="report.html", help=PICTURE)
    parser.add_argument("-k", dest="keyword", default="", help="only the cases whose names contain this")
    add_storage(parser)


def run(options: Namespace) -> int:
    storage = Storage(options.storage, warn)
    named = {saved.path.resolve(): saved for spec in options.runs for saved in storage.find(spec)}
    write_report(list(named.values()) if options.runs else storage.runs, options.output, options.keyword)
    print(options.output)
    return PASSED
