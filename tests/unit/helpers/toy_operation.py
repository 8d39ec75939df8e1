"""Another operation, a kernel for it and its tests, in one file outside the package."""

from dataclasses import dataclass

import pytest
import torch

from pytest_moeperf import Kernel, Model
from pytest_moeperf.ops.base import Cost, Operation
from pytest_moeperf.ops.inputs import draw_activations
from pytest_moeperf.ops.rows import RowReference
from pytest_moeperf.ops.verdict import Expected
from pytest_moeperf.ops.weights import GemmWeights, make_matrices


@dataclass(frozen=True)
class SharedBatch:
    x: torch.Tensor
    out: torch.Tensor
    expert: int


class SharedReference(RowReference):
    def compute(self, emulation):
        x, expert = torch.cat([batch.x for batch in self.batches]), self.batches[0].expert
        exact, emulated = emulation.products(x.double(), x.float(), self.weights.matrices, expert)
        size, floor = exact.square().mean(1).sqrt(), emulation.rounding_noise(1, x.shape[1])
        return Expected(exact, emulated, size, floor, torch.full((len(x), 1), expert), [len(b.x) for b in self.batches])


@dataclass(frozen=True)
class SharedExpert(Operation):
    """Every token times the matrix of the last expert."""

    name = "shared_expert"
    reference = SharedReference

    def weights(self, case, progress):
        return GemmWeights(make_matrices(case, "shared", self.matrix_shapes(case)[0], progress))

    def batches(self, case):
        x = draw_activations(case, case.tokens, torch.bfloat16, 0)
        return [SharedBatch(x, x.new_empty(case.tokens, case.intermediate), case.experts - 1)]

    def cost(self, case, batches):
        return Cost(self.expert_bytes(case), 2 * case.tokens * case.hidden * case.intermediate, self.expert_bytes(case))

    def working_bytes(self, case):
        return 100 * case.tokens * case.hidden

    def details(self, case, batches):
        return {"tokens": case.tokens, "expert": case.experts - 1}

    def columns(self, row):
        return {"which": f"expert {row.details['expert']}"}


class Right(Kernel):
    name = "toy.right"
    operation = "shared_expert"
    formats = ("bf16",)

    def load(self, weights):
        self.matrices = weights.matrices.data

    def bind(self, batch):
        return lambda: batch.x @ self.matrices[batch.expert].T


class AlwaysFirst(Right):
    name = "toy.always_first"

    def bind(self, batch):
        return lambda: batch.x @ self.matrices[0].T


@pytest.mark.moe_cases(op="shared_expert", model=[Model(1, 1, 384, 256), Model(4, 1, 384, 256)], tokens=8, layers=1)
def test_speed(moe_kernel, moe_benchmark):
    moe_benchmark(moe_kernel)
