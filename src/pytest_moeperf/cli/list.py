"""`moeperf list`: the hardware, kernels and formats, and what cannot run here."""

from argparse import ArgumentParser, Namespace

from ..core.outcome import PASSED
from .arguments import add_kernels


def add_arguments(parser: ArgumentParser) -> None:
    add_kernels(parser)


def run(options: Namespace) -> int:
    from .listing import listing

    print(listing(options.kernel), flush=True)
    return PASSED
