"""`moeperf list`: the hardware, kernels and formats, and what cannot run here."""

from argparse import ArgumentParser, Namespace

from ..core.report import PASSED
from ..measure.options import EMULATE, KERNEL
from .arguments import add_option, values_of


def add_arguments(parser: ArgumentParser) -> None:
    add_option(parser, KERNEL)
    add_option(parser, EMULATE, "list what runs with this --moe-emulate")


def run(options: Namespace) -> int:
    from .listing import listing

    print(listing(values_of(options)), flush=True)
    return PASSED
