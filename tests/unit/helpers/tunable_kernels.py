"""A kernel with settings, of which some are slow on purpose, and some fast and wrong."""

import time
from dataclasses import replace

import torch

from pytest_moeperf import Arithmetic
from pytest_moeperf.adapters.torch.layer import Expert, Int4


class Tunable(Int4):
    name = "mine.tunable"
    tunables = {"pause": (0, 20), "skips": ("nothing", "work", "signs")}  # noqa: RUF012
    pause, skips = 20, "nothing"

    def bind(self, batch):
        right = super().bind(batch)

        def call():
            if self.skips == "work":
                return batch.out.zero_()
            # This one is right on every timed case, and never pauses.
            if self.skips == "signs":
                right()
                return batch.out.neg_() if (batch.routing_weights < 0).any() else None
            time.sleep((self.pause + 4) / 1000)
            return right()

        return call


class Limited(Int4):
    """It is right only on layers up to a size, and `pick` screens on smaller ones."""

    name = "mine.limited"
    tunables = {"by": ("experts", "width")}  # noqa: RUF012
    by = "experts"

    def load(self, weights):
        super().load(weights)
        self.too_large = weights.experts > 32 if self.by == "experts" else weights.intermediate > 256

    def bind(self, batch):
        return batch.out.zero_ if self.too_large else super().bind(batch)


class Decoding(Expert):
    name, formats, mixed_formats = "mine.decoding", ("q4_0",), ("q3_k", "q4_k")
    arithmetic, served = Arithmetic(weights="bf16"), False

    def load(self, weights):
        def decoded(matrices):
            data = torch.stack([matrices.decode(expert, torch.bfloat16) for expert in range(weights.experts)])
            return replace(matrices, data=data)

        super().load(replace(weights, **{name: decoded(getattr(weights, name)) for name in ("gate", "up", "down")}))
