"""Marlin's layout, and the arithmetic that is declared for it."""

import hashlib

import pytest
import torch
from checking import checked, job_for
from hypothesis import given
from hypothesis import strategies as st

from pytest_moeperf import Case, Model
from pytest_moeperf.adapters.shared.marlin import Marlin, partial_sums
from pytest_moeperf.adapters.shared.marlin_layout import align_blocks, align_with_skipped, pack_codes, unpack_codes
from pytest_moeperf.adapters.torch import MarlinLayoutLayer
from pytest_moeperf.adapters.torch.layouts import marlin_gemm
from pytest_moeperf.core.arithmetic import MAX_PARTIAL_SUMS
from pytest_moeperf.kernels.registry import select
from pytest_moeperf.ops.routed_gemm import production_block


def test_marlin_packing_matches_a_sample_from_sglangs_packer():
    k, n = torch.arange(128)[:, None], torch.arange(128)
    codes = ((3 * k**2 + 5 * n**2 + 7 * k * n + k // 3 + n // 5) % 16).byte()
    digest = hashlib.sha256(pack_codes(codes, 4).numpy().tobytes()).hexdigest()
    assert digest == "486f86d15a3fdf0197894b73ac80d4e0b01308133f3a8972a079f341c1845f5c"


@given(bits=st.sampled_from([4, 8]), k=st.integers(1, 5), n=st.integers(1, 3))
def test_unpacking_undoes_packing(bits, k, n):
    codes = torch.randint(1 << bits, (16 * k, 64 * n), generator=torch.Generator().manual_seed(0)).byte()
    assert torch.equal(unpack_codes(pack_codes(codes, bits), bits), codes)


@given(ids=st.lists(st.integers(0, 5), max_size=70), block=st.sampled_from([8, 16, 48]))
def test_alignment_pads_each_busy_expert_to_whole_blocks(ids, block):
    slots, owners = [], []
    for expert in sorted(set(ids)):
        own = [slot for slot, chosen in enumerate(ids) if chosen == expert]
        slots += own + [len(ids)] * (-len(own) % block)
        owners += [expert] * -(-len(own) // block)
    aligned = align_blocks(torch.tensor(ids, dtype=torch.int64), 6, block)
    assert {tensor.dtype for tensor in aligned} == {torch.int32}
    assert (aligned[0][: len(slots)].tolist(), aligned[1][: len(owners)].tolist()) == (slots, owners)
    assert aligned[2].tolist() == [len(slots)]


def test_skipped_slots_get_the_first_blocks():
    slots, owners, length = align_with_skipped(torch.tensor([[1, -1], [-1, -1]]), 2, 2)
    assert (slots[:6].tolist(), owners[:3].tolist(), length.tolist()) == ([1, 2, 3, 4, 0, 4], [-1, -1, 1], [6])


def test_production_takes_the_first_block_that_is_not_filled():
    assert [production_block(tokens, 2, 8) for tokens in (1, 28, 29, 128, 512)] == [8, 8, 16, 48, 64]


@given(k=st.integers(1, 250), n=st.integers(1, 60), blocks=st.integers(1, 9), grid=st.integers(1, 768), data=st.data())
def test_no_column_of_marlins_has_more_parts_than_declared(k, n, blocks, grid, data):
    tile_k, tile_n = data.draw(st.sampled_from([(128, 128), (64, 128), (64, 256)]))
    columns = n * blocks
    each = -(-k * columns // grid)
    most = max(((column + 1) * k - 1) // each - column * k // each + 1 for column in range(columns))
    assert most <= partial_sums(k * tile_k, n * tile_n) or most > MAX_PARTIAL_SUMS


def test_an_sgl_kernel_without_kernels_is_a_missing_library():
    assert "has no compiled Marlin" in select(["sglang.marlin_aot"])[0].adapter().why_missing()


class Split(MarlinLayoutLayer):
    """As on an H100, each of 132 blocks of threads gets an equal run of tiles, and adds its part in bf16."""

    name = "simulated.marlin"
    arithmetic_for = vars(Marlin)["arithmetic_for"]

    def gemm(self):
        def gemm(a, c, *rest):
            tile_k = 128 if rest[12] <= 16 else 64
            tiles = a.shape[1] // tile_k * (c.shape[1] // 128) * (int(rest[10]) // rest[12])
            step, part = -(-tiles // 132) * tile_k, torch.empty_like(c)
            c.zero_()
            for start in range(0, a.shape[1], step):
                masked = torch.zeros_like(a)
                masked[:, start : start + step] = a[:, start : start + step]
                marlin_gemm(masked, part, *rest)
                c += part

        return gemm


@pytest.mark.parametrize("tokens", [1, 12])
def test_marlins_arithmetic_allows_for_the_split_of_a_wide_layer(tokens):
    assert checked(job_for(Split, Case(model=Model(2, 1, 128, 7296), format="int4", tokens=tokens), in_process=True))
