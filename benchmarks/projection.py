"""How near a reduced layer's projected time is to the whole one's, interleaved, with the smallest faithful plan.

It takes three presets and six kernels, at 1, 16 and 256 tokens, with uniform and skewed routing and with 1 and 2
threads. Half the time, another process fills a core. Projections that the suite would refuse are left out.
"""

import argparse
import math
import statistics
from contextlib import closing
from itertools import product

from common import noisy_neighbour

from pytest_moeperf import Case
from pytest_moeperf.core.units import GIB
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.kernels.spec import Threads
from pytest_moeperf.measure.job import Job
from pytest_moeperf.measure.measurement import admitted, measure
from pytest_moeperf.measure.plan import Planner, faithful_plans
from pytest_moeperf.measure.pool import WorkerPool
from pytest_moeperf.measure.settings import Settings
from pytest_moeperf.measure.timing import Limits
from pytest_moeperf.models.presets import PRESETS
from pytest_moeperf.stats.rules import Once

MODELS = ["qwen3-30b-a3b", "deepseek-v2-lite", "gpt-oss-20b"]
KERNELS = ["kt.AMXInt4_KGroup", "kt.AMXInt8", "kt.AMXFP4_KGroup", "kt.AMXFP8PerChannel", "torch.int4", "torch.int8"]


def ratio(pool, spec, case, threads):
    """The scale and the ratio, or why there is none. A whole layer far exceeds the cache, so one copy will do."""
    planner, whole = Planner([spec], (), 64 * GIB, threads), Job(case.planned(layers=1), spec)
    plans = list(faithful_plans(Job(case, spec), threads))
    # At one token the planner does not scale unless it must.
    reduced = planner.with_rotation(plans[0] if case.tokens == 1 else plans[-1], timed=True)
    whole = Job(whole.case.planned(draws=reduced.case.plan.draws), spec)
    settings = Settings([spec], budget=planner.budget)
    start = admitted([planner.with_rotation(whole, True), reduced], settings, pool)
    measured = measure(start, Once(), Limits(0.15, 5, patience=20), settings, pool)
    if reasons := [result.reason for result in measured.results if not result.timing]:
        return reasons[0]
    return reduced.case.plan.scale, reduced.case.plan.scale * measured.evidence.change(0, 1).ratio


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--kernels", nargs="+", default=KERNELS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--quiet", action="store_true", help="add no load")
    options = parser.parse_args()
    errors = []
    with noisy_neighbour(not options.quiet):
        for model, kernel in product(options.models, options.kernels):
            with closing(WorkerPool()) as pool:
                for threads, tokens, routing in product(options.threads, options.tokens, ("uniform", "skewed")):
                    spec = select([kernel])[0].with_process(threads=Threads(threads))
                    case = Case(model=PRESETS[model], format=spec.adapter.formats[0], tokens=tokens, routing=routing)
                    projection = ratio(pool, spec, case, threads)
                    errors += [] if isinstance(projection, str) else [abs(projection[1] - 1)]
                    text = f"skipped: {projection}" if isinstance(projection, str) else "x{} {:.3f}".format(*projection)
                    print(f"{case.label(kernel)}, {threads} thread(s): {text}", flush=True)
    within = [sum(error <= limit for error in errors) for limit in (0.1, 0.2, math.inf)]
    print(
        "within 10%: {}, within 20%: {}, of {}".format(*within),
        f"; the median error is {statistics.median(errors):.1%}",
    )
