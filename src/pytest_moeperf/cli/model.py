"""`moeperf model`: a model's shape as understood, and its memory plan."""

from argparse import ArgumentParser, Namespace

from ..core.outcome import PASSED
from ..core.units import parse_size
from ..models.model import MAX_RANKS, rank_share
from ..models.presets import parse_model
from .arguments import MODEL, add_kernels, checked, count_from


def add_arguments(parser: ArgumentParser) -> None:
    def add(flag: str, **settings: object) -> None:
        parser.add_argument(flag, flag.replace("--", "--moe-"), **settings)  # type: ignore[arg-type]

    parser.add_argument("spec", help=MODEL)
    add("--layer", type=count_from(0, 1 << 20), metavar="N", help="for a config whose layers differ")
    add("--tp", type=count_from(1, MAX_RANKS), default=1, metavar="N", help="tensor-parallel ranks")
    add("--ep", type=count_from(1, MAX_RANKS), default=1, metavar="N", help="expert-parallel ranks")
    add("--memory", type=checked(parse_size), metavar="SIZE", help="(default: half of this machine's memory)")
    add_kernels(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: Namespace) -> int:
    model = rank_share(parse_model(options.spec, layer=options.layer), options.tp, options.ep)
    # A mistake in the model is reported before torch is imported, which takes seconds.
    from .model_plan import described

    print(described(model, options.kernel, options.memory, options.json), flush=True)
    return PASSED
