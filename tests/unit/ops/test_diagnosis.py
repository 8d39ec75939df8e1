"""What the report says of a wrong result."""

from dataclasses import replace

import faulty_kernels
import numpy as np
import planted_bugs
import pytest
import torch
from faulty_kernels import SoundInt8, SoundMasked, quantize_groups
from one_kernel import CASE, diagnosed

from pytest_moeperf import Case, Model
from pytest_moeperf.formats import FORMATS
from pytest_moeperf.formats.matrices import Matrices
from pytest_moeperf.ops.diagnosis.misreadings import misreadings
from pytest_moeperf.ops.diagnosis.parts import Stack


def test_probes_keep_to_one_token_where_the_bug_does():
    class InDecode(planted_bugs.stale_scale):
        def compute(self, batch):
            assert len(batch.x) == 1
            return super().compute(batch)

    globals()["InDecode"] = InDecode
    assert diagnosed(InDecode, replace(CASE, tokens=1)) == "down, inputs 320 to 351, scales"


SMALL = replace(CASE, model=Model(4, 2, 96, 64))
ROUTED = Case(op="routed_gemm", model=Model(5, 2, 128, 128), format="int4", tokens=21, multiply=True, draws=1, layers=1)
GROUPED = Case(op="grouped_gemm", model=Model(3, 1, 64, 32), format="nvfp4", tokens=1, capacity=320, draws=1, layers=1)


def adapter(name, base, **steps):
    globals()[name] = type(name, (base,), {"__module__": __name__, **steps})
    return globals()[name]


def negating_minus_128(self, x, name, place):
    """As `_mm256_sign_epi8` does, it moves the sign of each activation to the weight, which is a code times 16."""
    matrices, x = getattr(self.weights, name), quantize_groups(x)
    weights = (matrices.format.values(matrices.data[place]) * 16).to(torch.int8)
    signed = torch.where(x[:, None] < 0, -weights, weights)
    return (x.abs()[:, None] * signed * matrices.scales[place].float().repeat_interleave(32, 1)).sum(2) / 16


def masked(name, **changes):
    def tamper(batch):
        return replace(batch, **{field: change(getattr(batch, field)) for field, change in changes.items()})

    return adapter(name, SoundMasked, tamper=staticmethod(tamper))


def first_call_only(self, batch, output):
    batch.out.copy_(output * (1 if vars(type(self)).get("has_run") else 2))
    type(self).has_run = True


@pytest.mark.parametrize(
    ("kernel", "case", "cause"),
    [
        (
            adapter("lowest_code", SoundInt8, project=negating_minus_128),
            SMALL,
            "gate, up and down: the lowest code, -8, times a negative activation has the wrong sign",
        ),
        (faulty_kernels.skipped_ids_clamped, replace(SMALL, routing="skipped"), "an id past the last expert runs as"),
        (faulty_kernels.exp_overflows, replace(SMALL, activations="large"), "exp overflows where gate is over 88.7"),
        (faulty_kernels.shares_weights, replace(SMALL, neighbour=True), "the weights are those of another layer"),
        (adapter("first_call", SoundInt8, finish=first_call_only), SMALL, "the same calls are correct when made again"),
        (faulty_kernels.routed_never_multiplies, ROUTED, "routing weights are ignored"),
        (masked("no_alpha", alpha=torch.ones_like), GROUPED, "alpha is left out"),
        (
            masked("whole_tiles", masked_m=lambda rows: rows // 16 * 16),
            GROUPED,
            "as a call with 203 tokens shows, an expert's rows past its last whole tile of 16 are left out",
        ),
        (
            masked("first_scale", x_scales=lambda scales: scales[..., :1].expand_as(scales).contiguous()),
            GROUPED,
            "x: the scales of the first group serve the whole row",
        ),
        (
            masked("rotated", x=lambda x: x.unflatten(2, (-1, 8)).roll(1, 3).flatten(2)),
            replace(GROUPED, tokens=140),
            "weights, inputs are mixed up: 2 for 0, 3 for 1",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_operation_gets_causes(kernel, case, cause):
    assert diagnosed(kernel, case).startswith(cause)


class Noisy(SoundInt8):
    def finish(self, batch, output):
        batch.out.copy_(output * (1 + 0.2 * (1000 * batch.x.float()).sin()))


def test_nothing_is_said_of_what_nothing_explains():
    assert diagnosed(Noisy, SMALL) is None


@pytest.mark.parametrize("name", FORMATS)
def test_the_parts_of_a_matrix_give_it_back_and_can_be_misread_in_every_way(name):
    stored = Matrices.allocate(FORMATS[name], 1, 8, 256)
    stored.store(0, slice(0, 8), FORMATS[name].draw(8, 256, 0.1, "zero_scales", np.random.default_rng(0)))
    stack = Stack(stored)
    torch.testing.assert_close(stack.parts(0).matrix(), stored.decode(0))
    assert {misread(stack, 0).matrix().shape for _, misread in misreadings(stack)} == {(8, 256)}
