"""A whole layer against the reference. Each test varies one thing, so that its name points at the fault."""

from dataclasses import replace

import pytest

from pytest_moeperf import Model

cases = pytest.mark.moe_cases
DECODE_AND_PREFILL = [1, 48]
CUT = [Model(4, 2, 256, 192), Model(4, 2, 320, 128)]


@cases(tokens=[1, 2, "decode_limit", "first_prefill", 65])
@cases(sweep="standard", tokens=[0, 9, 10, 31, 32, 33, 64])
@cases(sweep="full", tokens=[*range(3, 35), 63, 127, 128, 129, 255, 256, 257, 512, 1025])
def test_token_counts(moe_kernel):
    """Around the sizes of tiles, and where kernels change their method."""
    moe_kernel.check()


@cases(routing="skewed", tokens=48)
@cases(routing=["same", "skipped", "repeated"], tokens=DECODE_AND_PREFILL)
@cases(sweep="standard", routing="overloaded", tokens=260)
@cases(sweep="standard", routing="same", model=Model(4, 2, 128, 128), tokens=[31, 32, 33, 65, 97, 129])
@cases(sweep="full", routing=["skewed", "same", "overloaded", "skipped", "repeated"], tokens=[2, 16, 33, 130])
def test_routing(moe_kernel):
    """Idle experts, crowded ones, ids to skip, and one expert twice in a token."""
    moe_kernel.check()


@cases(mixing=["signed", "uneven"], tokens=24)
@cases(sweep="standard", mixing=["signed", "uneven"], tokens=1)
def test_routing_weights(moe_kernel):
    """A kernel must not normalise, clamp or drop them."""
    moe_kernel.check()


@cases(activations=["magnitudes", "large", "outliers"], tokens=24)
@cases(sweep="standard", activations="very_large", tokens=[1, 24])
@cases(sweep="standard", activations="sparse", tokens=96)
@cases(sweep="standard", activations="nan", tokens=24)
@cases(sweep="standard", activations=["magnitudes", "large", "outliers"], tokens=1)
@cases(sweep="full", activations=["small", "magnitudes", "sparse", "nan"], tokens=[1, 7])
def test_activations(moe_kernel):
    """From zero to past the overflow of exp and fp16, with outlier channels, and so sparse that one weight counts."""
    moe_kernel.check()


@cases(weights=["signed_scales", "zero_scales", "wide_scales"], tokens=48)
@cases(sweep="standard", weights=["signed_scales", "zero_scales", "wide_scales"], tokens=1)
@cases(sweep="standard", group=[32, 64, 128], tokens=DECODE_AND_PREFILL)
def test_scales(moe_kernel):
    moe_kernel.check()


@cases(weights="extreme_codes", activations="flat", tokens=DECODE_AND_PREFILL)
@cases(weights=["code_bands", "subnormal_codes"], tokens=DECODE_AND_PREFILL)
def test_codes(moe_kernel):
    """All synthetic weights use every code. These fill narrow accumulators, and give small codes a say."""
    moe_kernel.check()


@cases(sweep="standard", format="mixed", model=Model(4, 2, 512, 256), tokens=[1, 24])
@cases(sweep="standard", format=["q4_k+q4_k+q6_k", "q3_k+q3_k+q4_k", "q4_0+q4_0+q8_0"], tokens=DECODE_AND_PREFILL)
def test_mixed_formats(moe_kernel):
    """Gate, up and down each have a format of their own, as in most GGUF files."""
    moe_kernel.check()


@cases(expert_map=True, tokens=24)
@cases(sweep="standard", expert_map=True, tokens=1)
def test_expert_map(moe_kernel):
    moe_kernel.check()


@cases(sweep="standard", model=[Model(4, 3, 128, 128, ep=3), Model(2, 4, 128, 128, ep=4)], tokens=[1, 24])
@cases(sweep="standard", model=Model(8, 4, 128, 128, ep=64), tokens=160)  # ids from 256
@cases(sweep="standard", model=Model(4, 2, 128, 128, ep=2), tokens=24, expert_map=True)
def test_expert_parallelism(moe_kernel):
    """The ids are those of the whole model, most of them another rank's, and this rank is not the first."""
    moe_kernel.check()


@cases(sweep="standard", format="fp8_block", model=CUT, tokens=[1, 24])
def test_slices_that_cut_a_block(moe_kernel):
    """A width of 1536 on 8 tensor-parallel ranks is a block and a half of FP8 scales."""
    moe_kernel.check()


@cases(model=Model(4, 2, 256, 352), tokens=[1, 24])  # Gemma 4's experts on two ranks
@cases(sweep="standard", model=Model(4, 2, 416, 128), tokens=[1, 24])
@cases(sweep="standard", model=Model(3, 2, 264, 144), tokens=[1, 24])
@cases(sweep="standard", model=Model(2, 2, 7168, 128), tokens=[1, 12])  # DeepSeek-V3's hidden width
@cases(sweep="standard", model=Model(2, 1, 128, 7296), tokens=[1, 6, 12])  # past the usual block of K
@cases(sweep="standard", model=Model(270, 10, 128, 128), tokens=[1, 112])  # past a byte's count, and past top 8
@cases(sweep="full", model=Model(4, 2, 272, 520), tokens=[1, 24])
@cases(sweep="full", model=Model(4, 4, 2880, 2880), tokens=[1, 24])  # gpt-oss
@cases(sweep="full", model=Model(8, 6, 2048, 1408), tokens=[1, 24])  # DeepSeek-V2-Lite
@cases(sweep="full", model=Model(4, 2, 7168, 2048), tokens=[1, 24])  # DeepSeek-V3 and Kimi-K2
@cases(sweep="full", model=Model(2, 2, 1024, 14336), tokens=[1, 4, 24])  # Mixtral's intermediate width
@cases(sweep="standard", model=Model(3, 2, 128, 128), tokens=8)  # an odd count of experts with an even top_k
def test_shapes(moe_kernel):
    """Ragged widths, real ones, and many experts."""
    moe_kernel.check()


@cases(tokens=40)
def test_calls_in_sequence(moe_kernel, moe_batch):
    """Nothing may linger from a larger call, or from the same call made before."""

    def part(rows):
        return replace(moe_batch, **{name: tensor[rows].clone() for name, tensor in vars(moe_batch).items()})

    moe_kernel.check(moe_batch, part(slice(-1, None)), part(slice(-7, None)), moe_batch, moe_batch)


@cases(sweep="standard", tokens=1, draws=40)
def test_many_calls(moe_kernel):
    moe_kernel.check()


@cases(neighbour=True, tokens=24)
def test_beside_another_instance(moe_kernel):
    """Models have many layers, and they must not share weights or results."""
    moe_kernel.check()


@cases(sweep="standard", sub_pools=2, tokens=DECODE_AND_PREFILL)
@cases(sweep="standard", sub_pools=2, weights="random", tokens=24)
@cases(sweep="full", sub_pools=[2, 3, 4], weights=["drawn", "random", "ramp_scale"], tokens=[1, 65])
def test_sub_pools(moe_kernel):
    """On a server each socket has a pool of threads, which gets a slice of every expert."""
    moe_kernel.check()
