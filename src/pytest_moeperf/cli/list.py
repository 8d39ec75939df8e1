"""`moeperf list`: the hardware, kernels and formats, and what cannot run here."""

from argparse import ArgumentParser, Namespace

from ..core.outcome import PASSED
from .arguments import add_kernels
from .remembered import remembered


def add_arguments(parser: ArgumentParser) -> None:
    add_kernels(parser)


def run(options: Namespace) -> int:
    def answer() -> tuple[str, bool]:
        from .listing import listing

        return listing(options.kernel)

    print(remembered("list", options.kernel, answer), flush=True)
    return PASSED
