import torch

import acme_moe
from pytest_moeperf import Arithmetic, Kernel, Memory


class AcmeInt4(Kernel):
    name = "acme.int4"
    formats = ("int4",)
    arithmetic = Arithmetic(intermediates="fp32")
    requires = "acme_moe"

    @classmethod
    def memory(cls, case, weight_bytes):
        return Memory(copy=8 * weight_bytes, scratch=4 * weight_bytes, keeps_source=False)

    def load(self, weights):
        parts = (weights.gate, weights.up, weights.down)
        self.matrices = [acme_moe.decode_int4(part.data.numpy(), part.scales.float().numpy()) for part in parts]

    def bind(self, batch):
        def call():
            out = acme_moe.layer(
                batch.x.float().numpy(), batch.ids.numpy(), batch.routing_weights.numpy(), self.matrices
            )
            batch.out.copy_(torch.from_numpy(out))

        return call
