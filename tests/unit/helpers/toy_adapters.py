"""Adapters for toy_library, each in another style."""

import torch
from toy_library import fused_moe

from pytest_moeperf import Kernel, as_kernel, bind_dense, gate_and_up

Function = as_kernel(fused_moe, input_dtypes={"ids": torch.int32})


class Returns(Kernel):
    """It imported its function beforehand, and computes with the result."""

    name = "toy.returns"
    formats = ("bf16",)
    requires = "toy_library"
    features = ("skipped_ids", "strided_inputs", "unaligned_inputs")
    skipped_id = "negative"

    def load(self, weights):
        self.w13, self.w2 = gate_and_up(weights).data, weights.down.data

    def bind(self, batch):
        return lambda: fused_moe(batch.x, self.w13, self.w2, batch.ids, batch.routing_weights * 2) / 2


class Fills(Returns):
    """The library packs the weights, and writes to an address."""

    name = "toy.fills"

    def load(self, weights):
        import toy_library

        w13, w2 = toy_library.pack(weights.gate.data, weights.up.data, weights.down.data)
        self.layer = toy_library.Layer(w13, w2.contiguous())

    def bind(self, batch):
        return bind_dense(batch, self._forward)

    def _forward(self, batch):
        scratch = torch.empty_like(batch.out)

        def call():
            self.layer.forward(batch.x, batch.ids, batch.routing_weights, out=self.target(batch, scratch).data_ptr())
            batch.out.copy_(self.target(batch, scratch))

        return call

    def target(self, batch, scratch):
        return batch.out


class Stages(Fills):
    """The library writes to scratch, from which the adapter copies."""

    name = "toy.stages"

    def target(self, batch, scratch):
        return scratch


class ThroughNumpy(Returns):
    """A script could not follow this, and would keep the faulty result as data."""

    name = "toy.numpy"

    def bind(self, batch):
        import numpy as np

        call = super().bind(batch)
        return lambda: torch.from_numpy(np.copy(call().float().numpy())).bfloat16()
