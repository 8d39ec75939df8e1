"""`moeperf model`: a model's shape as understood, and its memory plan."""

from argparse import ArgumentParser, Namespace

from ..core.report import PASSED
from ..measure.options import EP, KERNEL, LAYER, MEMORY, TP
from ..models.model import rank_share
from ..models.presets import parse_model
from .arguments import A_MODEL, add_options, values_of


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("spec", help=A_MODEL)
    add_options(parser, LAYER, TP, EP, MEMORY, KERNEL)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: Namespace) -> int:
    values = values_of(options)
    model = rank_share(parse_model(options.spec, layer=values.one(LAYER)), values.one(TP), values.one(EP))
    # A mistake in the model is reported before torch is imported, which takes seconds.
    from .model_plan import described

    print(described(model, values.all(KERNEL), values.one(MEMORY), options.json), flush=True)
    return PASSED
