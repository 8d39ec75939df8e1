"""What `assert_moe_close` catches, beside the checks of eight MoE tests of vLLM, SGLang and FlashInfer.

At each shape of each test, a correct layer rounds as that test's kernel does. The faults of the faulty kernels are
planted in it one at a time, and both checks judge the output. A fault is above the noise if it moves some token's
output by more than 3 times that token's error in the correct layer, against float64. Then both judge correct layers,
with the seeds dealt out to the shapes in turn.
"""

import argparse
import math
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, fields, replace
from pathlib import Path
from unittest import mock

import torch
from tabulate import tabulate
from tqdm import tqdm

sys.path.append(str(Path(__file__).absolute().parents[1] / "tests/unit/helpers"))

import faulty_kernels
from stepwise_layer import CORRECT, Steps
from upstream_tests import TESTS
from user_layers import integers

from pytest_moeperf import Case, assert_moe_close
from pytest_moeperf.ops import operation_of

ABOVE_THE_NOISE = 3
# Larger weights take longer to make than to check, so their seeds change only the inputs and the routing.
MOST_WEIGHTS_FOR_ONE_SEED = 10_000_000
FOUR_BITS, WITH_SCALES = ("int4", "nvfp4"), ("int4", "nvfp4", "fp8_block")


def with_quantizer(**changes):
    return Steps(quantizer=lambda quantizer: replace(quantizer, **changes))


def stop_at_empty_expert(ids, experts):
    is_reached = (torch.bincount(ids.flatten(), minlength=experts) > 0).cumprod(0).bool()
    return torch.where(is_reached[ids], ids, -1)


# These are written for int8 activations or for one GEMM's arguments, so they are said again for any layer.
RESTATED = {
    "gain_over_127": Steps(after_quantizing=lambda x: x * (127 / 128)),
    "quantized_per_row": with_quantizer(group=None),
    "quantized_per_batch": with_quantizer(group=None, across_rows=True),
    "quantized_towards_zero": with_quantizer(rounding=torch.trunc),
    "tiny_values_flushed": Steps(before_quantizing=lambda x: torch.where(x.abs() < 1e-6, 0, x)),
    "undeclared_int8": Steps(before_quantizing=lambda x: integers(x, (1, 32), 127)[2]),
    "gate_and_up_swapped": Steps(gate_and_up=lambda gate, up, mix: (up, gate)),
    "routed_never_multiplies": Steps(mix=torch.ones_like),
    "routed_always_multiplies": Steps(gate_and_up=lambda gate, up, mix: (gate * mix, up * mix)),
    "routed_owners_in_int8": Steps(ids=lambda ids, _: ids % 128),
    "routed_fp32_reduce_gain": Steps(matrix=lambda matrix, *_: matrix * 1.02),
    "masked_first_alpha": Steps(global_scales=lambda scales: scales[:1].expand_as(scales)),
    "masked_alpha_in_fp16": Steps(global_scales=lambda scales: scales.half().float()),
    "masked_tile_edge": Steps(rows=lambda rows: rows[:-1] if len(rows) == 129 else rows),
    "masked_stops_at_empty": Steps(ids=stop_at_empty_expert),
    "masked_lowest_code": with_quantizer(codes=lambda codes: torch.where(codes == -6, -4, codes)),
}
# None of these tests has a kernel that sums integers.
INTEGER_SUMS = ["sums_saturate"]


def faults_for(format):
    """Every fault that one call of a layer in this format can have, by name."""
    step_names, faults = [step.name for step in fields(Steps)], {}
    for adapter in faulty_kernels.FAULTY:
        name, steps = adapter.__name__, {step: getattr(adapter, step) for step in step_names if step in vars(adapter)}
        if "codes" in steps and format not in (FOUR_BITS if adapter.formats == ("int4",) else ("fp8_block",)):
            continue
        if name in INTEGER_SUMS or (name == "masked_lowest_code" and format != "nvfp4"):
            continue
        if name in RESTATED or steps:
            faults[name] = RESTATED.get(name) or Steps(**steps)
    return faults


@dataclass(frozen=True)
class Outcome:
    test: str
    place: str
    """The shape, with the fault or the seed."""
    they_reject: bool
    we_reject: bool
    refusal: str
    """Why `assert_moe_close` gave no verdict. That catches no fault, and for a correct layer is a false alarm."""
    shift: float = 0
    """How far a fault moves the token that it moves most, as a multiple of that token's noise."""


def judged(test, place, trial, given_weights, output):
    we_reject, refusal = False, ""
    try:
        layer = trial.layer
        assert_moe_close(output, topk_weights=layer.mix, topk_ids=layer.ids, **given_weights, **trial.arguments)
    except AssertionError:
        we_reject = True
    except ValueError as error:
        refusal = str(error)
    return Outcome(test.name, place, not test.accepts(output, trial.reference), we_reject, refusal)


def weights_of(test, shape):
    w13, first = test.weights((shape.experts, 2 * shape.intermediate, shape.hidden), "w13")
    w2, second = test.weights((shape.experts, shape.hidden, shape.intermediate), "w2")
    return w13, w2, first | second


def label(shape):
    return f"{shape.tokens} x {shape.hidden} x {shape.intermediate}, top {shape.top_k} of {shape.experts}" + (
        ", quantized input" if shape.has_quantized_x else ""
    )


def planted(test, shape, weights):
    """The outcome of each fault that changes the output, with its name."""
    w13, w2, given = weights
    trial = test.trial(shape, w13, w2)
    correct = trial.layer.run(trial.kernel, CORRECT).bfloat16()
    noise = (correct - trial.layer.exact()).norm(dim=1)
    for name, steps in faults_for(test.format).items():
        output = trial.layer.run(trial.kernel, steps).bfloat16()
        if not torch.equal(output, correct):
            shift = ((output.double() - correct).norm(dim=1) / noise).nan_to_num(math.inf).max()
            yield name, replace(judged(test, f"{label(shape)}: {name}", trial, given, output), shift=float(shift))


def unplanted(test, shape, weights, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        is_small = 3 * shape.experts * shape.hidden * shape.intermediate <= MOST_WEIGHTS_FOR_ONE_SEED
        w13, w2, given = weights_of(test, shape) if is_small else weights
        trial = test.trial(shape, w13, w2)
        yield judged(test, f"{label(shape)}: seed {seed}", trial, given, trial.layer.run(trial.kernel).bfloat16())


def catches(outcomes, least_shift):
    outcomes = [outcome for outcome in outcomes if outcome.shift > least_shift]
    return [len(outcomes), sum(own.they_reject for own in outcomes), sum(own.we_reject for own in outcomes)]


def is_false_alarm(outcome):
    return outcome.we_reject or bool(outcome.refusal)


def print_tables(tests, faulty, correct):
    rows = []
    for name, names in [*((test.name, [test.name]) for test in tests), ("all", [test.name for test in tests])]:
        faults, seeds = ([own for own in outcomes if own.test in names] for outcomes in (faulty, correct))
        alarms = [len(seeds), sum(own.they_reject for own in seeds), sum(map(is_false_alarm, seeds))]
        rows.append([name, *catches(faults, ABOVE_THE_NOISE), *catches(faults, 0), *alarms])
    headers = ["Above the noise", "theirs", "ours", "Any change", "theirs", "ours", "Correct layers", "theirs", "ours"]
    print(tabulate(rows, ["Test", *headers], "github"), end="\n\n")
    rows = [[multiple, *catches(faulty, multiple)] for multiple in (0, 0.5, 1, 2, 3, 5, 10)]
    print(tabulate(rows, ["Times the noise", "Faults above it", "theirs", "ours"], "github"), end="\n\n")


def print_exceptions(faulty, correct):
    lists = defaultdict(list)
    for outcome in faulty:
        line = f"{outcome.test}, {outcome.place}, {outcome.shift:.2g} times the noise {outcome.refusal}"
        if not outcome.we_reject and outcome.shift > ABOVE_THE_NOISE:
            lists["We miss, above the noise"].append(line)
        elif not outcome.we_reject and outcome.they_reject:
            lists["Only they catch, within the noise"].append(line)
    for outcome in filter(is_false_alarm, correct):
        lists["Our false alarms"].append(f"{outcome.test}, {outcome.place} {outcome.refusal}")
    for title, lines in lists.items():
        print(f"{title}:", *lines, sep="\n  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="correct layers in all (default: %(default)s)")
    parser.add_argument("--tests", nargs="+", choices=[test.name for test in TESTS], help="the default is all")
    parser.add_argument("--no-faults", action="store_true", help="count only the false alarms")
    options = parser.parse_args()
    tests = [test for test in TESTS if not options.tests or test.name in options.tests]
    shapes = [(test, shape) for test in tests for shape in test.shapes]

    faulty, correct, changes = [], [], Counter()
    for place, (test, shape) in enumerate(tqdm(shapes, unit="shape", disable=None)):
        torch.manual_seed(0)
        weights = weights_of(test, shape)
        for name, outcome in () if options.no_faults else planted(test, shape, weights):
            faulty.append(outcome)
            changes[name] += 1
        correct += unplanted(test, shape, weights, range(1 + place, 1 + options.seeds, len(shapes)))

    print(*(f"{test.name}: {test.source}" for test in tests), sep="\n", end="\n\n")
    print_tables(tests, faulty, correct)
    print_exceptions(faulty, correct)
    if not options.no_faults:
        names = dict.fromkeys(name for test in tests for name in faults_for(test.format))
        others = [adapter.__name__ for adapter in faulty_kernels.FAULTY if adapter.__name__ not in names]
        print(f"\nOf {len(names)} faults planted, {len(changes)} change some output.")
        print("These do not:", ", ".join(name for name in names if name not in changes))
        print(f"These {len(others)} need other inputs, another kernel or a second call:", ", ".join(others))


if __name__ == "__main__":
    # The search for a failure's cause takes seconds, and changes no verdict.
    with mock.patch.object(type(operation_of(Case())), "explain", return_value=None):
        main()
