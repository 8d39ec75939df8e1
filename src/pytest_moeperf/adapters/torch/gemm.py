"""The routed and the masked GEMM through torch's own grouped GEMMs: the baselines."""

import torch
from torch import Tensor

from pytest_moeperf import Arithmetic, Call, Case, GemmWeights, GroupedBatch, Memory, Needs, RoutedBatch

from .common import ANY_LAYOUT, OnlyTorch, why_not_grouped


class _Bf16(OnlyTorch):
    name = "torch.grouped_mm"
    formats = ("bf16",)
    baseline = "bf16"

    def unsupported(self, case: Case) -> str | None:
        return why_not_grouped(case, self.device)

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        is_masked = case.op == "grouped_gemm"
        rows = case.experts * min(2 * case.tokens, case.capacity) if is_masked else case.tokens * case.top_k
        return Memory(scratch=12 * rows * (case.hidden + case.intermediate))

    def load(self, weights: GemmWeights) -> None:
        self.matrices = weights.matrices.data.to(self.device).mT

    def matmul(self, rows: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(rows, self.matrices, ends)


class _Fp8(_Bf16):
    """Activations are quantized to e4m3, with a scale per row, inside the timed call."""

    name = "torch.cuda.scaled_grouped_mm"
    formats = ("fp8_channel",)
    baseline = ""
    arithmetic = Arithmetic(activations="fp8")
    hardware = Needs("cuda")

    def unsupported(self, case: Case) -> str | None:
        if torch.cuda.get_device_capability() != (9, 0):
            return "torch has row-wise FP8 grouped GEMMs only on Hopper"
        return why_not_grouped(case, self.device, 16)

    def load(self, weights: GemmWeights) -> None:
        super().load(weights)
        assert weights.matrices.scales is not None
        self.scales = weights.matrices.scales.to(self.device).squeeze(2)

    def matmul(self, rows: Tensor, ends: Tensor) -> Tensor:
        scales = rows.abs().amax(1).float().clamp(min=1e-30) / 448
        codes = (rows / scales[:, None]).clamp_(-448, 448).to(torch.float8_e4m3fn)
        return torch._scaled_grouped_mm(codes, self.matrices, scales, self.scales, ends, out_dtype=torch.bfloat16)


class Routed(_Bf16):
    """The slots are sorted outside the timed call, as Marlin's are."""

    operation = "routed_gemm"
    features = (*ANY_LAYOUT, "skipped_ids", "expert_parallel")

    def bind(self, batch: RoutedBatch) -> Call:
        served = batch.served.nonzero()[:, 0]
        by_expert, order = batch.ids.flatten()[served].sort()
        slots, experts = served[order], torch.arange(len(self.matrices), device=self.device) + batch.experts.start
        ends = torch.searchsorted(by_expert, experts, right=True, out_int32=True)
        tokens, mix = slots // batch.ids.shape[1], batch.routing_weights.reshape(-1, 1)[slots].to(batch.out.dtype)

        def call() -> None:
            if len(slots):
                output = self.matmul(batch.x.index_select(0, tokens), ends)
                batch.out[slots] = output * mix if batch.multiply else output

        return call


class Masked(_Bf16):
    """torch takes packed rows, so the call gathers the valid ones and scatters their outputs."""

    operation = "grouped_gemm"

    def bind(self, batch: GroupedBatch) -> Call:
        valid = torch.arange(batch.x.shape[1], device=self.device) < batch.masked_m[:, None]
        groups, rows = valid.nonzero(as_tuple=True)
        ends, alpha = batch.masked_m.cumsum(0, dtype=torch.int32), batch.alpha[groups, None]

        def call() -> None:
            if len(rows):
                batch.out[groups, rows] = (self.matmul(batch.x[groups, rows], ends) * alpha).bfloat16()

        return call


class RoutedFp8(_Fp8, Routed):
    pass


class MaskedFp8(_Fp8, Masked):
    pass
