"""What a server does and a single call does not: many calls, sizes in any order, and memory that others have used."""

from dataclasses import replace
from functools import partial

import pytest

from pytest_moeperf import Model

cases = partial(pytest.mark.moe_cases, sweep="standard")
# A fault in one call of 1,000 escapes this many calls three times in 100.
CALLS = 3500
TINY = Model(4, 2, 128, 128)
soaks = partial(cases, soak=CALLS, threads=3, draws=4, fixed_size=True)


@soaks(op=["layer", "routed_gemm"], model=TINY, tokens=[1, 17], routing="same")
@soaks(model=TINY, tokens=3, routing="skipped", soak=CALLS // 5)
@soaks(op="grouped_gemm", model=Model(2, 1, 128, 128), tokens=[1, 17], capacity=24)
@soaks(op="export", model=Model(2, 2, 128, 128), soak=CALLS // 5)
@soaks(sweep="full", tokens=[1, 48], threads=[2, 8])
@soaks(sweep="full", op="export", model=Model(2, 2, 128, 256), ranks=2)
def test_soak(moe_kernel):
    """Rare races and leaks. Every call is judged."""
    moe_kernel.check()


@cases(op=["layer", "routed_gemm"], model=TINY, tokens=200, soak=24, fixed_size=True)
def test_sizes_in_any_order(moe_kernel, moe_case, moe_batch):
    """All the calls are bound first, as a server captures its graphs. Scratch that grows must not leave them behind."""

    def last(tokens):
        parts = {name: getattr(moe_batch, name)[-tokens:].clone() for name in ("x", "ids", "routing_weights")}
        return replace(moe_batch, **parts, out=moe_batch.out[: len(moe_batch.out) // moe_case.tokens * tokens].clone())

    moe_kernel.check(*(last(max(moe_case.tokens // share, 1)) for share in (200, 40, 6, 1, 11)))


@cases(dirty=True, tokens=[1, 21], routing=["uniform", "skipped"])
@cases(dirty=True, tokens=[1, 21], model=[Model(4, 2, 416, 352), Model(3, 2, 264, 144)])
@cases(dirty=True, op="routed_gemm", tokens=[1, 21], model=[Model(5, 2, 384, 256), Model(5, 2, 416, 40)])
@cases(dirty=True, op="grouped_gemm", tokens=21, model=Model(3, 1, 160, 136), capacity=64, routing="skipped")
@cases(dirty=True, op=["layer", "routed_gemm"], tokens=[1, 21], model=Model(4, 2, 128, 128, ep=3))
@cases(dirty=True, op="export", model=Model(3, 2, 384, 512), ranks=2)
def test_after_nan(moe_kernel):
    """Padding and skipped slots are often multiplied by zero, which does not remove a NaN that was left there."""
    moe_kernel.check()


# With all experts in every token, the first and the last are used. 24 tokens at top 2 fill whole lines of the cache.
EDGES = [Model(2, 2, 384, 256), Model(2, 2, 416, 352), Model(2, 2, 264, 144)]


@cases(fence="end", op=["layer", "routed_gemm"], model=EDGES, tokens=[1, 21, 24], draws=1)
@cases(fence="start", op=["layer", "routed_gemm"], model=EDGES[:2], tokens=[1, 21], draws=1)
@cases(fence=["end", "start"], model=EDGES[0], tokens=24, routing="skipped")
@cases(fence=["end", "start"], op="grouped_gemm", model=Model(3, 1, 160, 136), capacity=24, rows=[(24, 5, 24)])
@cases(fence=["end", "start"], model=Model(2, 2, 128, 128, ep=3), tokens=24)
@cases(fence=["end", "start"], op="export", model=Model(3, 2, 384, 512), ranks=2)
@cases(fence="malloc", op=["layer", "routed_gemm"], model=EDGES[0], tokens=[1, 21], threads=3, draws=1)
def test_reads_out_of_bounds(moe_kernel):
    """A read whose value is dropped changes no result, and crashes a server whose tensor ends with its mapping."""
    moe_kernel.check()


@cases(switch="each", model=Model(4, 3, 128, 128, ep=3), tokens=24)
@cases(switch="each", op=["layer", "routed_gemm", "export", "router", "align"], tokens=[1, 24])
@cases(switch="each", op="grouped_gemm", tokens=[1, 24], capacity=64)
def test_switches(moe_kernel):
    """Each setting that a server may turn on. SGLang pull request 30485 needed one of those and another rank's ids."""
    moe_kernel.check()
