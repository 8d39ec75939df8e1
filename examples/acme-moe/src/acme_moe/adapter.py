import torch

import acme_moe
from pytest_moeperf import Arithmetic, Call, Case, Kernel, LayerBatch, LayerWeights, Memory


class AcmeInt4(Kernel):
    name = "acme.int4"
    formats = ("int4",)
    arithmetic = Arithmetic(intermediates="fp32")
    requires = "acme_moe"

    @classmethod
    def memory(cls, case: Case, weight_bytes: int) -> Memory:
        return Memory(copy=8 * weight_bytes, scratch=4 * weight_bytes, keeps_source=False)

    def load(self, weights: LayerWeights) -> None:
        self.matrices = []
        for part in (weights.gate, weights.up, weights.down):
            assert part.scales is not None
            self.matrices.append(acme_moe.decode_int4(part.data.numpy(), part.scales.float().numpy()))

    def bind(self, batch: LayerBatch) -> Call:
        def call() -> None:
            out = acme_moe.layer(
                batch.x.float().numpy(), batch.ids.numpy(), batch.routing_weights.numpy(), self.matrices
            )
            batch.out.copy_(torch.from_numpy(out))

        return call
